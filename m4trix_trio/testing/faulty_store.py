"""A store that misbehaves on purpose."""

import random
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar, cast

import trio

from ..core import checks
from ..core.envelope import StoredEvent
from ..core.errors import M4trixError
from ..stores import ANY, AnyHead, ContextHold, EventPage, MemoryStore, Store, StoreKey
from ..stores.interface import PAGE_EVENTS, checked_store, optional_method
from ..stores.ledger import Ledger, same_as_ledger
from ..stores.run_info import PAGE_RUNS, RunPage, RunQuery, RunSummary
from ..stores.run_pages import read_run_page

T = TypeVar("T")


class InjectedFault(M4trixError, ConnectionError):
    """A failure that a `FaultyStore` made up."""


class FaultyStore(Store):
    """Wraps a store, by default a new `MemoryStore`, with latency, failures and lost acknowledgements.

    Every call takes `latency` seconds, or a random time within a `(least, most)` pair. An append fails before
    it writes with the chance `failure_rate`, and otherwise after it has written with the chance `lost_ack_rate`.
    A read fails with the chance `read_failure_rate`. The rates can be changed at any time. Without a `seed`,
    chance comes from the `random` module, which `explore` seeds for each schedule.
    """

    def __init__(
        self,
        inner: Store | None = None,
        *,
        latency: float | tuple[float, float] = 0,
        failure_rate: float = 0,
        lost_ack_rate: float = 0,
        read_failure_rate: float = 0,
        seed: int | None = None,
    ) -> None:
        self.inner = MemoryStore() if inner is None else checked_store(inner)
        bounds = latency if isinstance(latency, tuple) and len(latency) == 2 else (latency, latency)
        self._least, self._most = sorted(checks.amount("latency", bound, zero=True) for bound in bounds)
        self.failure_rate = _rate("failure_rate", failure_rate)
        self.lost_ack_rate = _rate("lost_ack_rate", lost_ack_rate)
        self.read_failure_rate = _rate("read_failure_rate", read_failure_rate)
        self._chance = random.random if seed is None else random.Random(seed).random
        #: How many faults have been injected.
        self.faults = 0
        if (ledger := getattr(self.inner, "ledger", None)) is not None:
            self.ledger = cast("Ledger", _FaultyLedger(self, ledger))

    @same_as_ledger
    async def append(
        self,
        key: StoreKey,
        events: Sequence[StoredEvent],
        *,
        expected_head: str | AnyHead | None = ANY,
        new_run: bool = False,
    ) -> str:
        return await self._write(self.inner.append, key, events, expected_head=expected_head, new_run=new_run)

    async def read_run(self, key: StoreKey, run_id: str) -> list[StoredEvent]:
        await self._before_read()
        return await self.inner.read_run(key, run_id)

    async def read_run_page(
        self, key: StoreKey, run_id: str, *, after: str | None = None, limit: int = PAGE_EVENTS, backward: bool = False
    ) -> list[StoredEvent] | None:
        await self._before_read()
        return await read_run_page(self.inner, key, run_id, after=after, limit=limit, backward=backward)

    async def read_context(
        self,
        key: StoreKey,
        *,
        limit: int | None = None,
        before: str | None = None,
        after: str | None = None,
        names: Sequence[str] | None = None,
    ) -> EventPage:
        await self._before_read()
        return await self.inner.read_context(key, limit=limit, before=before, after=after, names=names)

    async def delete_context(self, key: StoreKey) -> None:
        await self._delay()
        await self.inner.delete_context(key)

    async def list_contexts(self, namespace: str | None = None) -> list[StoreKey]:
        await self._before_read()
        return await self.inner.list_contexts(namespace)

    async def list_runs(self, query: RunQuery, *, before: str | None = None, limit: int = PAGE_RUNS) -> RunPage:
        await self._before_read()
        page: RunPage = await optional_method(self.inner, "list_runs")(query, before=before, limit=limit)
        return page

    def note_run(self, key: StoreKey, run_id: str, summary: RunSummary) -> None:
        optional_method(self.inner, "note_run")(key, run_id, summary)

    async def fork_context(self, key: StoreKey, before: str | None = None) -> StoreKey | None:
        fork: StoreKey | None = await self._write(optional_method(self.inner, "fork_context"), key, before)
        return fork

    def hold(self, key: StoreKey, *, named: bool) -> ContextHold | None:
        return self.inner.hold(key, named=named) if hasattr(self.inner, "hold") else None

    def hold_new(self, namespace: str) -> tuple[StoreKey, ContextHold | None]:
        return self.inner.hold_new(namespace) if hasattr(self.inner, "hold_new") else super().hold_new(namespace)

    async def _write(self, call: Callable[..., Awaitable[T]], *arguments: object, **options: object) -> T:
        await self._delay()
        self._perhaps(self.failure_rate, "The append failed, and wrote nothing.")
        result = await call(*arguments, **options)
        self._perhaps(self.lost_ack_rate, "The append was written, but its acknowledgement was lost.")
        return result

    async def _before_read(self) -> None:
        await self._delay()
        self._perhaps(self.read_failure_rate, "The read failed.")

    async def _delay(self) -> None:
        spread = 0 if self._least == self._most else (self._most - self._least) * self._chance()
        await trio.sleep(self._least + spread)

    def _perhaps(self, rate: float, message: str) -> None:
        if rate and self._chance() < rate:
            self.faults += 1
            raise InjectedFault(message)


class _FaultyLedger:
    """Each of its calls fails as an append does."""

    def __init__(self, store: FaultyStore, inner: Ledger) -> None:
        self._store = store
        self._inner = inner
        self.is_read_only, self.poll_seconds = inner.is_read_only, inner.poll_seconds
        self.report_changes = inner.report_changes

    def __getattr__(self, name: str) -> object:
        return partial(self._store._write, getattr(self._inner, name))


def _rate(name: str, rate: float) -> float:
    if isinstance(rate, int | float) and 0 <= rate <= 1:
        return rate
    raise checks.refuse(name, "a chance from 0 to 1", rate)
