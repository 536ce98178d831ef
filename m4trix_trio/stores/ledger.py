"""What planes ask of a store in order to share its runs. None of it is history.

Each unfinished run has a claim, which says who owns it and where it stands in its context's line. Each plane that
writes has a lease. A claim is known by its run's token, with which the ids of the run's events begin. A run that no
agent started forms a family with all its descendants, named by its own token. A family has one owner, and moves whole.
"""

from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any, Protocol, TypeVar

import msgspec

from ..core.envelope import StoredEvent
from ..core.errors import FencedError, M4trixError
from ..core.scheduling import Wakeup
from .interface import ANY, AnyHead, EventPage, StoreKey
from .questions import Answer, QuestionStore, StoredQuestion
from .run_info import RunSummary

F = TypeVar("F", bound=Callable[..., Any])

#: A run's token and its fencing token, which rises each time that the run is taken.
Claim = tuple[str, int]
#: A run's context and its id.
RunKey = tuple[StoreKey, str]
#: The owner of a run that is free to be taken.
NOBODY = ""


class ClaimLostError(FencedError):
    """The writer no longer owns the run."""


class CancelledInStoreError(M4trixError):
    """The write would end a run whose cancellation was stored first. Its text is the reason."""


class Opening(msgspec.Struct, frozen=True, gc=False):
    """What makes a claim. A child is refused unless its parent's claim still holds."""

    network: str
    family: str
    owner: str
    parent: Claim | None
    is_recoverable: bool
    #: What is fixed when the run starts.
    start: bytes
    #: Any but "parallel" puts the run at the end of its context's line.
    on_busy: str = "parallel"
    parent_key: StoreKey | None = None


class Rest(msgspec.Struct, frozen=True, gc=False):
    """A run has begun to wait, or has woken."""

    #: From when it needs an owner, in milliseconds since the epoch. 0 is now, and None is never unless it is answered.
    due: int | None
    holds_turn: bool


class Entry(msgspec.Struct, frozen=True, gc=False):
    """What a write says of its run. With no `progress`, the run is over and its claim goes."""

    claim: Claim
    run_id: str
    progress: bytes | None
    opening: Opening | None = None
    #: The run's row, if that is new or has changed.
    summary: RunSummary | None = None
    #: Whether the run has its ending. From then on it cannot be cancelled.
    is_decided: bool = False
    #: Whether to refuse the write if a cancellation is stored.
    unless_cancelled: bool = False
    #: For its effect log: each record's position and JSON.
    effects: Sequence[tuple[int, bytes]] = ()
    asked: Sequence[StoredQuestion] = ()
    #: The ids of its questions that have closed, and whether all have.
    closed: Sequence[str] = ()
    closes_all: bool = False
    rest: Rest | None = None


class Log(msgspec.Struct, frozen=True, gc=False):
    """All that a run needs in order to go on: the JSON of its events and effects in order, and its new answers."""

    events: list[bytes | str]
    effects: list[tuple[int, bytes | str]]
    answers: list[Answer]


class Record(msgspec.Struct, frozen=True, gc=False):
    """A claim that has just been taken."""

    claim: Claim
    family: str
    key: StoreKey
    run_id: str
    network: str
    is_recoverable: bool
    #: How often it was taken from an owner that had not let it go.
    deaths: int
    #: The reason, if a cancellation is stored.
    cancel: str | None
    start: bytes | str
    progress: bytes | str
    #: False for a run that was only standing in line.
    has_events: bool


class Standing(msgspec.Struct, frozen=True, gc=False):
    """A claim as anyone may see it."""

    key: StoreKey
    token: str
    family: str
    run_id: str
    network: str
    owner: str
    is_recoverable: bool
    is_cancelled: bool
    #: False for a run that is only standing in line.
    has_events: bool
    #: False while it waits, and needs no owner until its deadline or an answer comes.
    is_due: bool
    #: The seconds left of its owner's lease. 0 if it has no living owner.
    lease_left: float
    #: Whether a recovering plane of its network has a lease.
    can_be_taken: bool


class Glance(msgspec.Struct, frozen=True, gc=False):
    """What someone who follows an unfinished run from outside needs to know of it."""

    #: Its owner, if that has a lease, and otherwise `NOBODY`.
    owner: str
    #: Whether it has no living owner and should have one. A run that is not due yet needs none.
    is_orphan: bool
    #: None for a run that is only standing in line.
    last_event_id: str | None


class ContextGlance(msgspec.Struct, frozen=True, gc=False):
    """What someone who follows a whole context needs to know of it."""

    #: Together, these change whenever its history does.
    generation: str = ""
    size: int = 0
    #: The id and the owner of each run that has started, is unfinished and has an owner.
    owned_runs: frozenset[tuple[str, str]] = frozenset()


class Ledger(QuestionStore, Protocol):
    """A store's `ledger`. Every call can be repeated."""

    is_read_only: bool

    @property
    def poll_seconds(self) -> float:
        """How soon a plane should look again for what other planes have stored for it."""

    def report_changes(self, listener: Wakeup) -> None:
        """Set the listener after each write, if the store can know of all. It may then ask for rarer polls."""

    def append(
        self, key: StoreKey, events: Sequence[StoredEvent], entry: Entry, expected_head: str | AnyHead | None = ANY
    ) -> Awaitable[str]:
        """Write the events, if any, and the entry in one transaction, as `Store.append` would.

        Raises `ClaimLostError` if the claim is stale, and `CancelledInStoreError`.
        """

    async def join_line(self, key: StoreKey, entry: Entry) -> bool:
        """Make the claim of a run that has no event yet, and return whether it has its context's turn.

        "reject" raises `ContextBusyError` instead of waiting, and "interrupt" cancels all who are ahead.
        """

    async def rejoin_line(self, key: StoreKey, claim: Claim) -> bool:
        """The same, for a run that gave up its turn."""

    async def answers(self, plane: str) -> list[tuple[StoreKey, str, str, Answer]]:
        """The key, run id and token of each of the plane's runs that has a new answer, with that answer."""

    async def firsts_in_line(self, keys: Collection[StoreKey]) -> dict[StoreKey, Standing]:
        """The run that has each context's turn, if any has."""

    async def standing(self, key: StoreKey, run_id: str) -> Standing | None:
        """None unless the run is unfinished."""

    async def glance(self, runs: Collection[RunKey]) -> dict[RunKey, Glance]:
        """One look at many runs. Those that are not unfinished are left out."""

    async def glance_at_contexts(self, keys: Collection[StoreKey]) -> dict[StoreKey, ContextGlance]:
        """One look at many contexts. Those that the store does not have are left out."""

    async def note_clients(self, runs: Collection[RunKey]) -> None:
        """Store that a client is reading each of these runs now."""

    async def had_client(self, token: str, seconds: float) -> bool:
        """Whether `note_clients` has named the run within this time."""

    async def cancel(self, key: StoreKey, run_id: str, reason: str) -> Standing | None:
        """Store a cancellation, unless the run has its ending already."""

    async def cancellations(self, plane: str) -> list[tuple[StoreKey, str, str, str]]:
        """The key, run id, token and reason of each of the plane's runs that is to be cancelled."""

    async def renew(self, plane: str, network: str, seconds: float, recovers: bool) -> bool:
        """Make the plane's lease last this long from now. Return False if it had run out."""

    async def release_dead(self, plane: str, network: str, recoverable_too: bool) -> None:
        """Free the network's runs whose owner is another plane with no lease. That counts as a death."""

    async def available(self, plane: str, network: str, recoverable_too: bool, limit: int, now: int) -> list[str]:
        """Some families that have no owner and are due, and that this plane has not refused."""

    async def take(self, plane: str, families: Collection[str]) -> list[Record]:
        """Raise the fencing tokens of those that have no owner or are the plane's own, and return their runs."""

    async def logs(self, tokens: Collection[str]) -> dict[str, Log]: ...

    async def page_as_of(
        self,
        key: StoreKey,
        cursor: str,
        limit: int | None,
        before: str | None,
        after: str | None,
        names: Sequence[str] | None,
    ) -> EventPage:
        """`Store.read_context`, as if the context ended at the cursor."""

    async def run_as_of(self, key: StoreKey, cursor: str, run_id: str) -> list[StoredEvent]: ...

    async def owned(self, plane: str, network: str) -> set[Claim]: ...

    async def release(self, plane: str, families: Collection[Claim]) -> None:
        """Let go of the families of these roots."""

    async def refuse(self, plane: str, family: str, reason: str) -> None:
        """Let go of a family that this plane cannot run, and note why in its rows."""

    async def hand_over(self, plane: str, network: str, keep: Collection[str]) -> None:
        """Let go of all the plane's recoverable families but these, in a few statements."""

    async def leave(self, plane: str, network: str) -> None:
        """Let go of all the plane's runs, and of its lease."""


def same_as_ledger(append: F) -> F:
    """Marks a store's `append` as one that does nothing that its ledger's `append` does not."""
    append.is_same_as_ledger = True  # type: ignore[attr-defined]
    return append


def usable_ledger(store: object, *, recover: bool) -> Ledger | None:
    """Unless the user asks for recovery, a subclass's or a wrapper's own `append` is never bypassed."""
    ledger: Ledger | None = getattr(store, "ledger", None)
    is_same = getattr(getattr(store, "append", None), "is_same_as_ledger", False)
    return ledger if recover or is_same else None
