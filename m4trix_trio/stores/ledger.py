"""What recovery asks of a store: a record of each unfinished run, and a lease for each plane. None of it is history.

A run is known here by its token, with which its events' ids begin. A run that no agent started is a family with all
its descendants, named by its own token. A family has one owner, and is taken whole.
"""

from collections.abc import Collection, Sequence
from typing import Protocol

import msgspec

from ..core.envelope import StoredEvent
from .interface import StoreKey

#: A run's token and its fence, which rises each time that the run is taken.
Claim = tuple[str, int]


class Opening(msgspec.Struct, frozen=True, gc=False):
    """What a run's first write adds. A child is refused unless its parent's claim still holds."""

    network: str
    family: str
    owner: str
    parent: Claim | None
    charter: bytes


class Entry(msgspec.Struct, frozen=True, gc=False):
    """What a write says of its run. With no `progress`, the run has ended and its record goes."""

    claim: Claim
    progress: bytes | None
    opening: Opening | None = None


class Record(msgspec.Struct, frozen=True, gc=False):
    claim: Claim
    family: str
    key: StoreKey
    run_id: str
    #: How often it was taken from an owner that had not let it go.
    deaths: int
    charter: bytes | str
    progress: bytes | str


class Ledger(Protocol):
    """A store's `ledger`. Every call can be repeated."""

    async def append(self, key: StoreKey, events: Sequence[StoredEvent], entry: Entry) -> None:
        """Write the events, if any, and the entry in one transaction. Raise `FencedError` if the claim is stale."""

    async def renew(self, plane: str, network: str, seconds: float) -> bool:
        """Make the plane's lease last this long from now. Return False if it had run out."""

    async def abandoned(self, plane: str, network: str) -> list[str]:
        """The families of the network that have no owner, or another whose lease has run out."""

    async def take(self, plane: str, families: Collection[str]) -> list[Record]:
        """Raise the fences of those that are still abandoned, or are the plane's own, and return their runs."""

    async def histories(self, tokens: Collection[str]) -> dict[str, list[bytes | str]]:
        """The JSON of each run's events, in order."""

    async def owned(self, plane: str, network: str) -> set[Claim]: ...

    async def release(self, plane: str, network: str, families: Collection[Claim] | None) -> None:
        """Let go of the families of these claims, or with None of all, and of the lease too."""

    async def prospect(self, network: str, token: str) -> tuple[str, float] | None:
        """An unfinished run's family, and the seconds left of its owner's lease."""
