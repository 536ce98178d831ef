"""One look in a SQL store for all who follow a context, or a run that this plane does not have.

However many wait, each round asks the store one question of each kind. With nobody waiting, it asks none.
"""

import math
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import trio

from ..core.scheduling import Wakeup, ungrouped
from ..observe.log import Log
from ..stores.interface import StoreKey, timed_out
from ..stores.ledger import ContextGlance, Glance, Ledger, RunKey

T = TypeVar("T")

#: How often the store is told which runs have a client here, and how old such a note may be while the client stays.
NOTE_SECONDS, NOTE_LASTS_SECONDS = 1.0, 3.0
#: After a slow look, the pause is this many times as long as the look was, up to `NOTE_SECONDS`.
PAUSE_PER_LOOK = 4


class Watch:
    """What one task has been told of one run."""

    def __init__(self, run: RunKey, is_client: bool) -> None:
        self.run, self.is_client = run, is_client
        self.has_looked = False
        #: After the first look, None means that the store has no such unfinished run.
        self.glance: Glance | None = None
        self.news = Wakeup()

    def show(self, glance: Glance | None) -> None:
        if not self.has_looked or glance != self.glance:
            self.has_looked, self.glance = True, glance
            self.news.set()


class ContextWatch:
    """What one task has been told of one context."""

    def __init__(self, news: Wakeup) -> None:
        #: None until the first look.
        self.glance: ContextGlance | None = None
        self._news = news

    def show(self, glance: ContextGlance) -> None:
        if glance != self.glance:
            self.glance = glance
            self._news.set()


class Lookout:
    def __init__(self, ledger: Ledger, timeout: float, log: Log, is_closing: Callable[[], bool]) -> None:
        self._ledger, self._timeout, self._log, self._is_closing = ledger, timeout, log, is_closing
        self._watches: dict[RunKey, dict[Watch, None]] = {}
        self._on_restored: dict[RunKey, list[Callable[[], None]]] = {}
        self._context_watches: dict[ContextWatch, StoreKey] = {}
        self._has_watches, self._has_changed = Wakeup(), Wakeup()
        ledger.report_changes(self._has_changed)
        self._next_note = -math.inf
        self._is_failing = False
        self._life = trio.CancelScope(shield=True)
        self._nursery: trio.Nursery | None = None

    async def serve(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """It is shielded, and runs until `close`."""
        with self._life, ungrouped:
            async with trio.open_nursery() as self._nursery:
                task_status.started()
                while True:
                    while not self._watches and not self._context_watches:
                        await self._has_watches.wait()
                    began = trio.current_time()
                    await self._look()
                    slow_pause = min(PAUSE_PER_LOOK * (trio.current_time() - began), NOTE_SECONDS)
                    await self._has_changed.wait(max(self._ledger.poll_seconds, slow_pause))

    def close(self) -> None:
        self._life.cancel()
        self._nursery = None
        for run in self._watches:
            self._wake(run)

    def start_soon(self, job: Callable[[], Awaitable[None]], name: str) -> None:
        """Run a job that raises nothing, until the plane closes. After that it is not started."""
        if self._nursery is not None:
            self._nursery.start_soon(job, name=name)

    @contextmanager
    def watching(self, run: RunKey, *, is_client: bool) -> Iterator[Watch]:
        """The watch has news when the run changes in the store, when it comes here, and when the plane is closing."""
        self._watches.setdefault(run, {})[watch := Watch(run, is_client)] = None
        self._has_watches.set()
        try:
            yield watch
        finally:
            del self._watches[run][watch]
            if not self._watches[run]:
                del self._watches[run]

    @contextmanager
    def watching_context(self, key: StoreKey, news: Wakeup) -> Iterator[ContextWatch]:
        """`news` is set when the context's history changes, or the owners of its runs."""
        self._context_watches[watch := ContextWatch(news)] = key
        self._has_watches.set()
        self._has_changed.set()
        try:
            yield watch
        finally:
            del self._context_watches[watch]

    @contextmanager
    def calling_when_restored(self, run: RunKey, callback: Callable[[], None]) -> Iterator[None]:
        """Call this whenever the run comes to this plane, before it goes on. It costs no look in the store."""
        self._on_restored.setdefault(run, []).append(callback)
        try:
            yield
        finally:
            self._on_restored[run].remove(callback)
            if not self._on_restored[run]:
                del self._on_restored[run]

    def note_restored(self, run: RunKey) -> None:
        for callback in self._on_restored.get(run, ()):
            callback()
        self._wake(run)

    def _wake(self, run: RunKey) -> None:
        for watch in self._watches.get(run, ()):
            watch.news.set()

    async def glance(self, runs: Collection[RunKey]) -> dict[RunKey, Glance]:
        return await self.in_time(self._ledger.glance(runs))

    async def has_client_elsewhere(self, token: str, window: float) -> bool:
        """Whether a client has read the run through the store within `window`. Not if the store cannot say."""
        with suppress(Exception):
            return await self.in_time(self._ledger.had_client(token, window + NOTE_LASTS_SECONDS))
        return False

    async def in_time(self, call: Awaitable[T]) -> T:
        with trio.move_on_after(self._timeout):
            return await call
        raise timed_out(self._timeout)

    async def _look(self) -> None:
        if self._is_closing():
            for run in self._watches:
                self._wake(run)
            return
        # A watch that begins during the look waits for the next, since this one may be older than what it knows.
        watches = [watch for each in self._watches.values() for watch in each]
        try:
            glances = await self.glance(list(self._watches)) if watches else {}
            for watch in watches:
                watch.show(glances.get(watch.run))
            await self._look_at_contexts()
            await self._note_clients({each.run for each in watches if each.is_client and _has_owner(each)})
            self._is_failing = False
        except Exception as error:
            if not self._is_failing:
                self._log.error("The plane could not look at the runs that its readers follow for now.", error)
            self._is_failing = True

    async def _look_at_contexts(self) -> None:
        if watches := dict(self._context_watches):
            glances = await self.in_time(self._ledger.glance_at_contexts(set(watches.values())))
            for watch, key in watches.items():
                watch.show(glances.get(key) or ContextGlance())

    async def _note_clients(self, runs: Collection[RunKey]) -> None:
        """The plane that started a run cancels it once it has no client, and cannot see those who read the store."""
        if runs and not self._ledger.is_read_only and trio.current_time() >= self._next_note:
            self._next_note = trio.current_time() + NOTE_SECONDS
            await self.in_time(self._ledger.note_clients(runs))


def _has_owner(watch: Watch) -> bool:
    return watch.glance is not None and bool(watch.glance.owner)
