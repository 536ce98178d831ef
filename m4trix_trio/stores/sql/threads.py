"""Using a blocking database from Trio, with the appends of the runs that are ready sharing commits.

One task starts the commits, each in a worker thread, in the order that `WriteQueue` gives. It is shielded: a
cancelled plane still has run ends to store. A write whose caller has given up before its turn is never made.
Every piece of work can be repeated, so one that loses its connection is tried again.

A flood must not slow the short runs beside it. Once a bulk append is stored, its caller delivers it and prepares the
next, which takes the loop and the interpreter's lock. So if a short append waited behind it, that caller gives way for
one commit. Only its return is put off: no write changes its place.
"""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import trio
from trio.lowlevel import checkpoint_if_cancelled

from ...core.errors import StoreError
from ...core.hosting import require_trio
from ...core.scheduling import Alarm
from .database import Connection, Database, DisconnectedError, StillWanted
from .gil_sharing import GilSharing
from .write_queue import Call, WriteQueue
from .writes import Append, append_all

T = TypeVar("T")
_Block = Callable[[StillWanted], AbstractContextManager[Connection]]

READERS = 4
#: The caller of a bulk append gives way for at most this long, since the next commit may wait for a lock.
GIVE_WAY_SECONDS = 0.005
#: A short append's events get from their commit to their handler in this many turns of the scheduler.
DELIVERY_TURNS = 4
#: How long one call goes on trying to reach the database.
RECONNECT_SECONDS = 5


def _erase(db: Connection) -> None:
    """In the queue of writes, this stands for a call of `Database.erase_deleted`, which takes no transaction."""


class DatabaseThreads:
    """The threads in which one store uses its database: a writer, some readers, and one for leases."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._readers = trio.CapacityLimiter(READERS)
        #: For leases, so that they wait for no reader.
        self._urgent = trio.CapacityLimiter(1)
        self._writes = WriteQueue(database.commits_at_once)
        self._more = Alarm()
        self._giving_way = trio.lowlevel.ParkingLot()
        self._closed = False
        self._gil_sharing = GilSharing.shared()

    async def read(self, work: Callable[[Connection], T], *, urgent: bool = False) -> T:
        require_trio()
        return await self._run_in_thread(self._database.reading, work, self._urgent if urgent else self._readers)

    async def write(self, work: Append | Callable[[Connection], Any], *, urgent: bool = False) -> Any:
        """An append joins a group. Any other work has a transaction of its own, and if `urgent` waits for no group."""
        require_trio()
        if urgent and self._database.commits_at_once > 1 and callable(work):
            return await self._run_in_thread(self._database.writing, work, self._urgent)
        await checkpoint_if_cancelled()
        self._check_open()
        self._writes.add(call := Call(work), first=urgent)
        self._more.ring()
        try:
            await call.done.wait()
        finally:
            call.wanted = False
        if isinstance(call.result, Exception):
            raise call.result
        if call.is_bulk and self._writes.has_short_append:
            await self._give_way()
        return call.result

    async def _give_way(self) -> None:
        """Shielded, because the caller's write is stored, and must not look cancelled."""
        with trio.CancelScope(relative_deadline=GIVE_WAY_SECONDS, shield=True):
            await self._giving_way.park()
            for _ in range(DELIVERY_TURNS):
                await trio.lowlevel.checkpoint()

    async def erase_deleted(self) -> None:
        await self.write(_erase)

    def close(self) -> None:
        self._closed = True
        self._more.ring()

    @trio.lowlevel.enable_ki_protection
    async def serve(self) -> None:
        """Commit writes until it is closed, and then close the database."""
        token = trio.lowlevel.current_trio_token()
        with trio.CancelScope(shield=True):
            while not (self._closed and self._writes.is_empty):
                while group := self._writes.begin():
                    # `to_thread.run_sync` would need a task for each commit, and wake the callers a turn later.
                    self._gil_sharing.begin_call()
                    report = partial(token.run_sync_soon, partial(self._on_committed, group))
                    trio.lowlevel.start_thread_soon(partial(self._commit, group), report)
                await self._more.wait()
            for slots in self._readers, self._urgent:  # none may be at work when the connections close
                for _ in range(int(slots.total_tokens)):
                    await slots.acquire_on_behalf_of(object())
            await trio.to_thread.run_sync(self._database.close, limiter=trio.CapacityLimiter(1))
            for slots in self._readers, self._urgent:
                slots.total_tokens += 1  # so that a late call learns that the store is closed

    def _on_committed(self, group: list[Call], result: Any) -> None:
        result.unwrap()
        self._gil_sharing.end_call()
        self._writes.end(group)
        for call in group:
            call.done.ring()
        if self._giving_way:
            self._giving_way.unpark_all()
        if self._closed or not self._writes.is_empty:
            self._more.ring()

    async def _run_in_thread(self, block: _Block, work: Callable[[Connection], T], limiter: trio.CapacityLimiter) -> T:
        def perform() -> T:
            self._check_open()
            return self._perform(block, work, [call])

        call = Call(work)
        self._gil_sharing.begin_call()
        try:
            return await trio.to_thread.run_sync(perform, limiter=limiter, abandon_on_cancel=True)
        finally:
            self._gil_sharing.end_call()
            call.wanted = False

    def _commit(self, group: list[Call]) -> None:
        def work(db: Connection) -> list[Any]:
            first = group[0].work
            return append_all(db, [call.work for call in group]) if type(first) is Append else [first(db)]

        if not (group := [call for call in group if call.wanted]):
            return
        try:
            if group[0].work is _erase:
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

    def _perform(self, block: _Block, work: Callable[[Connection], T], calls: list[Call]) -> T:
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
