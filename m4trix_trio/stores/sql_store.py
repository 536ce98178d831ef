"""A store on a SQL database, which commits the writes of all runs that are ready together.

One task writes, in a worker thread, so writes land in the order that they were asked for. It is shielded: a
cancelled plane still has run ends to store. A write whose caller has given up before its turn is never made.
"""

from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager, asynccontextmanager
from typing import Any, Protocol, TypeVar

import trio

from ..core.envelope import StoredEvent
from ..core.errors import ArgumentError, DuplicateRunError, FencedError, StoreError
from ..core.scheduling import Alarm, ungrouped
from .interface import ANY, AnyHead, EventPage, Store, StoreKey, check_batch, check_read
from .sql_log import Connection, SqlLog, list_keys

T = TypeVar("T")

READERS = 4
MAX_GROUP_WRITES = 256


class Database(Protocol):
    """Blocking access, from worker threads. Each block is a transaction, and every failure a `StoreError`."""

    def reading(self) -> AbstractContextManager[Connection]: ...

    def writing(self, wanted: Callable[[], bool]) -> AbstractContextManager[Connection]:
        """It waits for other writers for as long as `wanted` says so."""

    def erase_deleted(self) -> None:
        """Remove the copies of deleted rows that a log still holds."""

    def close(self) -> None: ...


class _Write:
    __slots__ = ("done", "error", "result", "wanted", "work")

    def __init__(self, work: Callable[[Connection], Any]) -> None:
        self.work = work
        self.done = Alarm()
        self.wanted = True
        self.result: Any = None
        self.error: Exception | None = None


class SqlStore(Store):
    def __init__(self, database: Database) -> None:
        self._database = database
        self._readers = trio.CapacityLimiter(READERS)
        self._writes: deque[_Write] = deque()
        self._more = Alarm()
        self._closed = False

    async def append(
        self,
        key: StoreKey,
        events: Sequence[StoredEvent],
        *,
        expected_head: str | AnyHead | None = ANY,
        new_run: bool = False,
    ) -> str:
        check_batch(events)
        return await self._write(lambda db: SqlLog(db, key).append(key, events, expected_head, new_run))

    async def read_run(self, key: StoreKey, run_id: str) -> list[StoredEvent]:
        return await self._read(lambda db: SqlLog(db, key).run(run_id))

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
        return await self._read(lambda db: SqlLog(db, key).page(limit, before, after, names))

    async def delete_context(self, key: StoreKey) -> None:
        await self._write(lambda db: SqlLog(db, key).delete())
        await trio.to_thread.run_sync(self._database.erase_deleted, limiter=self._readers)

    async def list_contexts(self, namespace: str | None = None) -> list[StoreKey]:
        return await self._read(lambda db: list_keys(db, namespace))

    async def _read(self, work: Callable[[Connection], T]) -> T:
        def read() -> T:
            self._check_open()
            with self._database.reading() as db:
                return work(db)

        return await trio.to_thread.run_sync(read, limiter=self._readers)

    async def _write(self, work: Callable[[Connection], T]) -> T:
        await trio.lowlevel.checkpoint_if_cancelled()
        self._check_open()
        self._writes.append(write := _Write(work))
        self._more.ring()
        try:
            await write.done.wait()
        finally:
            write.wanted = False
        if write.error is not None:
            raise write.error
        result: T = write.result
        return result

    def _check_open(self) -> None:
        if self._closed:
            raise StoreError("The store is closed. Use it inside its `async with` block, with the plane inside that.")

    @trio.lowlevel.enable_ki_protection
    async def _commit_groups(self) -> None:
        limiter = trio.CapacityLimiter(1)  # its own, so that busy tools cannot starve it
        with trio.CancelScope(shield=True):
            while self._writes or not self._closed:
                if not self._writes:
                    await self._more.wait()
                    continue
                group = [self._writes.popleft() for _ in range(min(len(self._writes), MAX_GROUP_WRITES))]
                await trio.to_thread.run_sync(self._commit, group, limiter=limiter)
                for write in group:
                    write.done.ring()
            for _ in range(READERS):  # no read may be under way when the connections close
                await self._readers.acquire_on_behalf_of(object())
            await trio.to_thread.run_sync(self._database.close, limiter=limiter)
            self._readers.total_tokens += 1  # so that a late read learns that the store is closed

    def _commit(self, group: list[_Write]) -> None:
        if not (group := [write for write in group if write.wanted]):
            return
        try:
            with self._database.writing(lambda: not self._closed and any(write.wanted for write in group)) as db:
                for write in group:
                    try:
                        write.result, write.error = write.work(db), None
                    except (FencedError, DuplicateRunError, ArgumentError) as refusal:
                        write.error = refusal
        except Exception as error:
            if len(group) == 1:
                group[0].error = error
            else:  # one write, perhaps too large for the disk, must not fail the others
                for write in group:
                    self._commit([write])


@asynccontextmanager
async def open_sql_store(connect: Callable[[], Database]) -> AsyncIterator[Store]:
    store = SqlStore(await trio.to_thread.run_sync(connect))
    with ungrouped:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(store._commit_groups, name="m4trix store")
            try:
                yield store
            finally:
                store._closed = True
                store._more.ring()
