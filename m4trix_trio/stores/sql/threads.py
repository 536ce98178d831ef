"""Using a blocking database from Trio, with the appends of all runs that are ready in one commit.

One task writes, in a worker thread, so writes land in the order that they were asked for. It is shielded: a
cancelled plane still has run ends to store. A write whose caller has given up before its turn is never made.
Every piece of work can be repeated, so one that loses its connection is tried again.

A flood must not slow the short runs beside it. Once a bulk append is stored, its caller delivers it and prepares the
next, which takes the loop and the interpreter's lock. So if a short append waited behind it, that caller gives way for
one commit. Only its return is put off: no write changes its place.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import trio

from ...core.errors import StoreError
from ...core.hosting import require_trio
from ...core.scheduling import Alarm
from .database import Connection, Database, DisconnectedError, StillWanted
from .writes import Append, append_all

T = TypeVar("T")
_Block = Callable[[StillWanted], AbstractContextManager[Connection]]

READERS = 4
MAX_GROUP_WRITES = 256
#: An append of more events than this is bulk.
SHORT_EVENTS = 32
#: The caller of a bulk append gives way for at most this long, since the next commit may wait for a lock.
GIVE_WAY_SECONDS = 0.005
#: A short append's events get from their commit to their handler in this many turns of the scheduler.
DELIVERY_TURNS = 4
#: How long one call goes on trying to reach the database.
RECONNECT_SECONDS = 5
#: The loop runs this long, and then pauses for at most as long, and only while other threads use the time.
TURN_SECONDS = 0.001
_STEP_SECONDS = 0.00005
#: In the writer's queue, a call of `Database.erase_deleted`.
_ERASE = object()


class _Call:
    __slots__ = ("done", "result", "wanted", "work")

    def __init__(self, work: Any) -> None:
        self.work = work
        self.done = Alarm()
        self.wanted = True
        self.result: Any = None


class DatabaseThreads:
    """The threads in which one store uses its database: a writer, some readers, and one for leases."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._readers = trio.CapacityLimiter(READERS)
        #: For leases, so that they wait for no reader.
        self._urgent = trio.CapacityLimiter(1)
        self._writes: deque[_Call] = deque()
        self._more = Alarm()
        self._is_short_next = False
        self._giving_way = trio.lowlevel.ParkingLot()
        self._closed = False
        self._gil_sharing = GilSharing.shared()

    async def read(self, work: Callable[[Connection], T], *, urgent: bool = False) -> T:
        require_trio()
        return await self._run_in_thread(self._database.reading, work, self._urgent if urgent else self._readers)

    async def write(self, work: Append | Callable[[Connection], Any], *, urgent: bool = False) -> Any:
        """An append joins a group. Any other work has a transaction of its own, and if `urgent` waits for no group."""
        require_trio()
        if urgent and self._database.writes_in_parallel and callable(work):
            return await self._run_in_thread(self._database.writing, work, self._urgent)
        result = await self._queue(work, urgent)
        if self._is_short_next and type(work) is Append and len(work.events) > SHORT_EVENTS:
            await self._give_way()
        return result

    async def _give_way(self) -> None:
        """Shielded, because the caller's write is stored, and must not look cancelled."""
        with trio.CancelScope(relative_deadline=GIVE_WAY_SECONDS, shield=True):
            await self._giving_way.park()
            for _ in range(DELIVERY_TURNS):
                await trio.lowlevel.checkpoint()

    async def erase_deleted(self) -> None:
        await self._queue(_ERASE, urgent=False)

    async def _queue(self, work: object, urgent: bool) -> Any:
        await trio.lowlevel.checkpoint_if_cancelled()
        self._check_open()
        (self._writes.appendleft if urgent else self._writes.append)(call := _Call(work))
        self._more.ring()
        try:
            await call.done.wait()
        finally:
            call.wanted = False
        if isinstance(call.result, Exception):
            raise call.result
        return call.result

    def close(self) -> None:
        self._closed = True
        self._more.ring()

    @trio.lowlevel.enable_ki_protection
    async def serve(self) -> None:
        """Commit writes until it is closed, and then close the database."""
        limiter, writes = trio.CapacityLimiter(1), self._writes  # its own limiter, so that busy tools cannot starve it
        with trio.CancelScope(shield=True):
            while writes or not self._closed:
                if not writes:
                    await self._more.wait()
                    continue
                group = [writes.popleft()]
                while (
                    writes and type(group[0].work) is type(writes[0].work) is Append and len(group) < MAX_GROUP_WRITES
                ):
                    group.append(writes.popleft())
                with self._gil_sharing.waiting_for_thread():
                    await trio.to_thread.run_sync(self._commit, group, limiter=limiter)
                for call in group:
                    call.done.ring()
                following = writes[0].work if writes else None
                self._is_short_next = type(following) is Append and len(following.events) <= SHORT_EVENTS
                if self._giving_way:
                    self._giving_way.unpark_all()
            for slots in self._readers, self._urgent:  # none may be at work when the connections close
                for _ in range(int(slots.total_tokens)):
                    await slots.acquire_on_behalf_of(object())
            await trio.to_thread.run_sync(self._database.close, limiter=limiter)
            for slots in self._readers, self._urgent:
                slots.total_tokens += 1  # so that a late call learns that the store is closed

    async def _run_in_thread(self, block: _Block, work: Callable[[Connection], T], limiter: trio.CapacityLimiter) -> T:
        def perform() -> T:
            self._check_open()
            return self._perform(block, work, [call])

        call = _Call(work)
        try:
            with self._gil_sharing.waiting_for_thread():
                return await trio.to_thread.run_sync(perform, limiter=limiter, abandon_on_cancel=True)
        finally:
            call.wanted = False

    def _commit(self, group: list[_Call]) -> None:
        def work(db: Connection) -> list[Any]:
            first = group[0].work
            return append_all(db, [call.work for call in group]) if type(first) is Append else [first(db)]

        if not (group := [call for call in group if call.wanted]):
            return
        try:
            if group[0].work is _ERASE:
                self._database.erase_deleted()
                return
            results = self._perform(self._database.writing, work, group)
        except Exception as error:
            if len(group) > 1 and not isinstance(error, DisconnectedError):
                for call in group:  # one write, perhaps too large for the disk, must not fail the others
                    self._commit([call])
                return
            results = [error] * len(group)
        for call, result in zip(group, results, strict=True):
            call.result = result

    def _perform(self, block: _Block, work: Callable[[Connection], T], calls: list[_Call]) -> T:
        def wanted() -> bool:
            return not self._closed and any(call.wanted for call in calls)

        pause, deadline = 0.0, None
        while True:
            try:
                with block(wanted) as db:
                    return work(db)
            except DisconnectedError:
                deadline = deadline or time.monotonic() + RECONNECT_SECONDS
                if not wanted() or time.monotonic() > deadline:
                    raise
            time.sleep(pause)
            pause = min(2 * pause + 0.01, 0.2)

    def _check_open(self) -> None:
        if self._closed:
            raise StoreError("The store is closed. Use it inside its `async with` block, with the plane inside that.")


_SHARED = trio.lowlevel.RunVar["GilSharing"]("gil_sharing")


class GilSharing(trio.abc.Instrument):
    """Pauses a busy Trio loop now and then, so that a store's threads get the interpreter's lock.

    CPython takes the lock from a thread only once that thread has held it for 5 ms on end. A busy loop releases it at
    every poll and takes it straight back, so that never happens. A thread that needs it for each row hardly advances.
    """

    def __init__(self) -> None:
        self._calls = 0
        self._due = 0.0
        self._is_installed = False

    @classmethod
    def shared(cls) -> "GilSharing":
        """One for each loop. With two, each would count the other's pause as time that the loop had run."""
        _SHARED.set(gil_sharing := _SHARED.get(cls()))
        return gil_sharing

    @contextmanager
    def waiting_for_thread(self) -> Iterator[None]:
        """The loop pauses only while some task is in this block, waiting for a thread."""
        self._calls += 1
        if self._calls == 1:
            self._due = time.perf_counter() + TURN_SECONDS
        if not self._is_installed:
            self._is_installed = True
            trio.lowlevel.add_instrument(self)
        try:
            yield
        finally:
            self._calls -= 1

    def before_io_wait(self, timeout: float) -> None:
        """It outstays the last call until the loop sleeps or its turn is over, since installing it again is slow."""
        if not self._calls and (timeout or time.perf_counter() >= self._due):
            self._is_installed = False
            trio.lowlevel.remove_instrument(self)
        if not self._calls or timeout or (now := time.perf_counter()) < self._due:
            return
        others = _others_seconds()
        while time.perf_counter() < now + TURN_SECONDS:
            time.sleep(_STEP_SECONDS)
            before, others = others, _others_seconds()
            if others - before < _STEP_SECONDS / 2:
                break
        self._due = time.perf_counter() + TURN_SECONDS


def _others_seconds() -> float:
    return time.process_time() - time.thread_time()
