"""This plane as the owner of runs in the store, and the writes that it must make for runs that it no longer runs."""

from collections.abc import Awaitable, Callable
from functools import lru_cache, partial
from itertools import islice
from typing import NamedTuple, TypeVar

import msgspec
import trio

from ...core.envelope import StoredEvent, new_id
from ...core.errors import ContextExpiredError, FencedError
from ...core.lifecycle import RunCancelled, RunEnd
from ...core.scheduling import Wakeup, ungrouped
from ...stores import StoreKey
from ...stores.interface import timed_out
from ...stores.ledger import CancelledInStoreError, Claim, Entry, Ledger
from ...stores.run_pages import read_run_page
from ..run.environment import RunEnvironment
from ..run.summary import summary_of_end
from ..run_table import RunTable
from . import records
from .stored import TakenRun

T = TypeVar("T")


class PendingEnd(NamedTuple):
    key: StoreKey
    entry: Entry
    #: None for a run that leaves no trace.
    event: StoredEvent | None
    #: Whether the run's first write may have failed. The store is never given an end alone.
    is_unsure: bool = False
    #: Whether this network's subscribers are to get the event.
    is_ours: bool = True
    #: Makes the end that replaces this one, if its entry gives way to a cancellation that is stored meanwhile.
    instead: Callable[[RunCancelled], "PendingEnd"] | None = None


class Owner:
    def __init__(self, env: RunEnvironment, table: RunTable, ledger: Ledger, network: str, plane_id: str) -> None:
        self.env = env
        self.table = table
        self.ledger = ledger
        self.network = network
        self.id = plane_id
        self.salt = new_id()
        self.wiring = records.describe_wiring(env.routes.own)
        self.encoded_wiring = msgspec.Raw(records.encode(self.wiring))
        self.encode_limits = lru_cache(maxsize=64)(records.write_limits)
        self.channels = next(iter(env.routes.lifecycle.values())).channels
        #: Set when there are writes to make or runs to take, and when a turn may have come or a run been cancelled.
        self.has_work, self.has_news = Wakeup(), Wakeup()
        self.has_handed_over = False
        #: Whether any run of this plane has asked a question. Until then it does not look for answers.
        self.has_questions = False
        self._ends: dict[Claim, PendingEnd] = {}
        self._releases: set[Claim] = set()
        #: The jobs whose last try failed, and was logged.
        self._failing: set[str] = set()

    @property
    def unended(self) -> list[str]:
        """The tokens of the runs whose ends it has yet to store."""
        return [token for token, _ in self._ends]

    def end_later(self, end: PendingEnd) -> None:
        """A run whose caller has been told its end must not come back to life."""
        self._ends[end.entry.claim] = end

    def release_later(self, claim: Claim) -> None:
        if not self.has_handed_over:
            self._releases.add(claim)
            self.has_work.set()

    def note_question(self) -> None:
        self.has_questions = True

    def note_hand_over(self) -> None:
        """The plane is letting go of all its runs at once."""
        self.has_handed_over = True
        self._releases.clear()

    def end_taken(self, taken: TakenRun, unless_decided: RunEnd) -> None:
        """End a run that this plane has taken and will not go on with, and all its descendants."""
        for run in taken.family():
            self.end_later(self._end_of(run, run.end_as_part_of(taken, unless_decided)))
        self.has_work.set()

    def _end_of(self, run: TakenRun, unless_decided: RunEnd) -> PendingEnd:
        record, event, summary, yields = run.record, None, None, False
        if record.has_events:
            end = run.decided_end(self.env.routes) or unless_decided
            yields = end is unless_decided and not isinstance(end, RunCancelled)
            end = msgspec.structs.replace(end, usage=run.usage)
            route, draft = self.env.prepare_lifecycle(end)
            event = run.end_event(route.name, draft[1], run.channels or route.channels)
            summary = summary_of_end(end, None, run.progress.own_usage, run.cause(end))
        entry = Entry(
            record.claim,
            record.run_id,
            None,
            summary=summary,
            unless_cancelled=yields,
            closes_all=run.progress.has_asked,
        )
        return PendingEnd(
            record.key, entry, event, is_ours=record.network == self.network, instead=partial(self._end_of, run)
        )

    async def write_pending(self) -> None:
        async def write_some_ends() -> None:
            with ungrouped:
                async with trio.open_nursery() as nursery:
                    for end in islice(self._ends.values(), 256):
                        nursery.start_soon(self._write_end, end)

        while self._ends:
            await self.in_time(write_some_ends())
        if releases := set(self._releases):
            await self.in_time(self.ledger.release(self.id, releases))
            self._releases -= releases

    async def _write_end(self, end: PendingEnd) -> None:
        key, entry, event = end.key, end.entry, end.event
        if end.is_unsure and not await read_run_page(self.env.store, key, entry.run_id, limit=1):
            entry, event = Entry(entry.claim, entry.run_id, None), None
        try:
            await self.ledger.append(key, [] if event is None else [event], entry)
        except CancelledInStoreError as reason:
            assert end.instead is not None
            self.table.forget(key, entry.run_id)
            self.end_later(end.instead(RunCancelled(str(reason))))
            return
        except (FencedError, ContextExpiredError):  # history knows better how it ends
            if event is not None:
                self.table.forget(key, entry.run_id)
            event = None
        if self._ends.pop(entry.claim, None) and event is not None and end.is_ours:
            envelope = self.env.routes.decode(event)
            self.env.subscribers.broadcast(self.env.routes.lifecycle[type(envelope.payload)], envelope, None)
        self.has_news.set()

    async def in_time(self, call: Awaitable[T], timeouts: float = 1) -> T:
        """Await a call of the store for at most this many times `store_timeout`."""
        with trio.move_on_after(timeouts * self.env.store_timeout):
            return await call
        raise timed_out(self.env.store_timeout)

    async def attempt(self, what: str, job: Callable[[], Awaitable[object]]) -> None:
        """Do a job that will be tried again. One that goes on failing is logged once."""
        try:
            await job()
            self._failing.discard(what)
        except Exception as error:
            if what not in self._failing:
                self.env.log.error(f"The plane could not {what} for now.", error)
            self._failing.add(what)
