"""The default store: history in this process, within bounds.

A context is either held by a live run, and then safe, or idle. Only idle contexts count toward
the bounds. A network may serve several threads, so a lock guards the tables.
"""

import heapq
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import islice

from ..core import checks
from ..core.envelope import StoredEvent
from ..core.errors import ContextExpiredError
from ..core.hosting import checkpoint
from .interface import ANY, OWN_NAMESPACES, PAGE_EVENTS, AnyHead, EventPage, Store, StoreKey, check_batch, check_read
from .memory_absent import AbsentContexts
from .memory_log import MemoryLog
from .memory_runs import MemoryRuns
from .run_info import PAGE_RUNS, RunPage, RunQuery, RunSummary, read_run_cursor, run_cursor


class _Context(MemoryLog):
    """A log and its standing in the store. It is also the `ContextHold` of each of its runs."""

    __slots__ = ("holds", "issued", "key", "named", "records", "store")

    def __init__(self, store: "MemoryStore", key: StoreKey, issued: bool) -> None:
        super().__init__()
        self.store = store
        self.key = key
        #: Whether the store made its id.
        self.issued = issued
        self.holds = 1
        self.named = False
        #: Made when it is first needed.
        self.records: MemoryRuns | None = None

    def clear(self) -> None:
        super().clear()
        self.records = None

    def recorded(self) -> MemoryRuns:
        self.records = self.records or MemoryRuns()
        return self.records

    @property
    def append_nowait(self) -> Callable[[StoredEvent], None]:
        return self.events.append

    def has_run(self, run_id: str) -> bool:
        with self.store._lock:
            return bool(self.run(run_id))

    def release(self) -> None:
        self.store._release(self)


class MemoryStore(Store):
    """Keeps history until the process exits, or until a bound drops it.

    A context is dropped `ttl` seconds after its last event, or when more than `max_contexts` have no
    live run: first those whose id no caller gave, and of those the least recently used. Starting a run
    in a dropped context, or reading it with no cursor, raises `ContextExpiredError` until `delete_context`.
    """

    def __init__(
        self, *, ttl: float = 1800, max_contexts: float = 1000, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._ttl = checks.amount("ttl", ttl)
        self._max_contexts = checks.count("max_contexts", max_contexts)
        self._clock = checks.function("clock", clock)
        self._lock = threading.RLock()
        self._contexts: dict[StoreKey, _Context] = {}
        #: When each idle context expires, soonest first.
        self._expiry: OrderedDict[_Context, float] = OrderedDict()
        #: The idle contexts, least recently used first: the unnamed, then the named.
        self._by_use: tuple[OrderedDict[_Context, None], ...] = (OrderedDict(), OrderedDict())
        self._absent = AbsentContexts()

    def hold_new(self, namespace: str) -> tuple[StoreKey, _Context]:
        key = self._absent.issue(namespace)
        with self._lock:
            context = self._contexts[key] = _Context(self, key, True)
        return key, context

    def hold(self, key: StoreKey, *, named: bool) -> _Context | None:
        with self._lock:
            try:
                return self._hold(key, named)
            except ContextExpiredError:
                if named:
                    raise
                return None  # a reader came too late, and there is nothing left to keep

    def _hold(self, key: StoreKey, named: bool) -> _Context:
        if named:
            self._expire()
        if (context := self._contexts.get(key)) is None:
            self._refuse_if_dropped(key, issued := self._absent.was_issued(key))
            self._absent.remove(key)
            context = self._contexts[key] = _Context(self, key, issued)
            if named and key[0].startswith(OWN_NAMESPACES):
                context.holds += 1  # this hold is never released
        else:
            if not context.holds:
                self._wake(context)
            context.holds += 1
        context.named |= named
        return context

    def _refuse_if_dropped(self, absent: StoreKey, issued: bool) -> None:
        if self._absent.has_lost_history(absent, issued=issued):
            raise ContextExpiredError(
                f"The in-memory store dropped context {absent.context_id!r} at ttl={self._ttl} or max_contexts="
                f"{self._max_contexts}, so its history is lost. Raise those bounds, keep history on "
                "disk with open_sqlite_store, or call store.delete_context to start the context over."
            )

    async def append(
        self,
        key: StoreKey,
        events: Sequence[StoredEvent],
        *,
        expected_head: str | AnyHead | None = ANY,
        new_run: bool = False,
    ) -> str:
        check_batch(events)
        await checkpoint()
        with self._lock:
            # Without a hold, nothing says that the id was generated.
            context = self._hold(key, named=not (key in self._contexts and self._contexts[key].holds))
            try:
                return context.append(key, events, expected_head, new_run)
            finally:
                context.release()

    async def read_run(self, key: StoreKey, run_id: str) -> list[StoredEvent]:
        await checkpoint()
        with self._lock:
            return list(self._log(key).run(run_id))

    async def read_run_page(
        self, key: StoreKey, run_id: str, *, after: str | None = None, limit: int = PAGE_EVENTS, backward: bool = False
    ) -> list[StoredEvent] | None:
        await checkpoint()
        with self._lock:
            return self._log(key).run_page(run_id, after, limit, backward)

    async def read_context(
        self,
        key: StoreKey,
        *,
        limit: int | None = None,
        before: str | None = None,
        after: str | None = None,
        names: Sequence[str] | None = None,
    ) -> EventPage:
        check_read(limit, before, after)
        await checkpoint()
        with self._lock:
            page = self._log(key).page(limit, before, after, names)
            if not page.reset and key not in self._contexts:  # `reset` tells the holder of a cursor of the loss
                self._refuse_if_dropped(key, self._absent.was_issued(key))
            return page

    async def delete_context(self, key: StoreKey) -> None:
        await checkpoint()
        with self._lock:
            if (context := self._contexts.get(key)) is None:
                self._absent.remove(key)
                self._absent.add(key, issued=self._absent.was_issued(key), lost_history=False)
            else:
                context.clear()
                if not context.holds:
                    self._drop(context)

    async def list_contexts(self, namespace: str | None = None) -> list[StoreKey]:
        await checkpoint()
        with self._lock:
            self._expire()
            return [key for key, context in self._contexts.items() if context.events and namespace in (None, key[0])]

    async def list_runs(self, query: RunQuery, *, before: str | None = None, limit: int = PAGE_RUNS) -> RunPage:
        place = read_run_cursor(before, limit)
        await checkpoint()
        with self._lock:
            self._expire()
            of_each_context = [
                context.recorded().newest_first(key, context.runs, query, place)
                for key, context in self._contexts.items()
                if query.namespace in (None, key.namespace) and query.context_id in (None, key.context_id)
            ]
            found = list(islice(heapq.merge(*of_each_context, reverse=True), limit + 1))
        cursor = run_cursor(*found[limit - 1][0]) if len(found) > limit else None
        return RunPage([info for _, info in found[:limit]], cursor)

    def note_run(self, key: StoreKey, run_id: str, summary: RunSummary) -> None:
        with self._lock:
            if (context := self._contexts.get(key)) is not None:
                context.recorded().summaries[run_id] = summary

    async def fork_context(self, key: StoreKey, before: str | None = None) -> StoreKey | None:
        await checkpoint()
        with self._lock:
            source = self._log(key)
            if not (source.size if before is None else source.has_run(before)):
                return None
            _, fork = self.hold_new(key.namespace)
            try:
                source.copy_into(fork, fork.key.context_id, before)
                fork.named, fork.records = True, MemoryRuns(copied=len(fork.runs))
            finally:
                fork.release()
            return fork.key

    def _log(self, key: StoreKey) -> MemoryLog:
        self._expire()
        context = self._contexts.get(key)
        if context and not context.holds:
            self._by_use[context.named].move_to_end(context)
        return context or MemoryLog()

    def _release(self, context: _Context) -> None:
        with self._lock:
            context.holds -= 1
            if context.holds:
                return
            if not context.events:
                self._remove(context)
                return
            self._expire()
            self._expiry[context] = self._clock() + self._ttl
            self._by_use[context.named][context] = None
            if len(self._expiry) > self._max_contexts:
                self._drop(next(iter(self._by_use[0] or self._by_use[1])))

    def _expire(self) -> None:
        now = self._clock()
        while self._expiry and self._expiry[oldest := next(iter(self._expiry))] <= now:
            self._drop(oldest)

    def _wake(self, context: _Context) -> None:
        del self._expiry[context], self._by_use[context.named][context]

    def _drop(self, context: _Context) -> None:
        self._wake(context)
        self._remove(context)

    def _remove(self, context: _Context) -> None:
        del self._contexts[context.key]
        self._absent.add(context.key, issued=context.issued, lost_history=bool(context.events))


_OWN_APPEND = MemoryStore.append


def never_waits(store: Store) -> bool:
    """Whether a run may append through its hold. A subclass's or a wrapper's own `append` is never bypassed."""
    return getattr(store.append, "__func__", None) is _OWN_APPEND
