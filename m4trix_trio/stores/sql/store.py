"""The `Store` interface over a SQL database."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial

import trio

from ...core import checks
from ...core.envelope import StoredEvent, new_id, now_ms
from ...core.errors import ArgumentError
from ...core.hosting import require_trio
from ...core.principal import Principal
from ...core.scheduling import ungrouped
from ..interface import ANY, OWN_NAMESPACES, PAGE_EVENTS, AnyHead, EventPage, Store, StoreKey, check_batch, check_read
from ..ledger import same_as_ledger
from ..run_info import PAGE_RUNS, RunPage, RunQuery, read_run_cursor
from .claims import SqlLedger
from .database import Database
from .deleting import IS_IN_USE, delete_contexts, delete_next
from .events import SqlLog, list_keys
from .forking import fork_context
from .listing import list_runs
from .threads import DatabaseThreads
from .writes import Append


class SqlStore(Store):
    """What `open_sqlite_store` and `open_postgres_store` give."""

    def __init__(self, threads: DatabaseThreads, is_read_only: bool = False) -> None:
        self._threads = threads
        self.ledger = SqlLedger(threads, is_read_only)

    @same_as_ledger
    async def append(
        self,
        key: StoreKey,
        events: Sequence[StoredEvent],
        *,
        expected_head: str | AnyHead | None = ANY,
        new_run: bool = False,
    ) -> str:
        check_batch(events)
        cursor: str = await self._threads.write(Append(key, events, expected_head, new_run))
        return cursor

    async def read_run(self, key: StoreKey, run_id: str) -> list[StoredEvent]:
        return await self._threads.read(lambda db: SqlLog.of(db, key).run(run_id))

    async def read_run_page(
        self, key: StoreKey, run_id: str, *, after: str | None = None, limit: int = PAGE_EVENTS, backward: bool = False
    ) -> list[StoredEvent] | None:
        return await self._threads.read(lambda db: SqlLog.of(db, key).run_page(run_id, after, limit, backward))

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
        return await self._threads.read(lambda db: SqlLog.of(db, key).page(limit, before, after, names))

    async def list_contexts(self, namespace: str | None = None) -> list[StoreKey]:
        return await self._threads.read(lambda db: list_keys(db, namespace))

    async def list_runs(self, query: RunQuery, *, before: str | None = None, limit: int = PAGE_RUNS) -> RunPage:
        place = read_run_cursor(before, limit)
        return await self._threads.read(lambda db: list_runs(db, query, place, limit))

    async def fork_context(self, key: StoreKey, before: str | None = None) -> StoreKey | None:
        fork = StoreKey(key.namespace, new_id())
        return fork if await self._threads.write(lambda db: fork_context(db, key, before, fork)) else None

    async def delete_context(self, key: StoreKey) -> None:
        await self._threads.write(lambda db: delete_contexts(db, "namespace = ? AND context_id = ?", key))
        await self._threads.erase_deleted()

    async def delete_contexts(self, *, older_than: float | None = None, principal: Principal | None = None) -> int:
        """Delete the contexts with no event in the last `older_than` seconds, or a principal's. Return how many.

        A context with an unfinished run, or with a child of one, is never old. Given both, it deletes those that are
        both. It goes a few hundred at a time, so that runs go on meanwhile.
        """
        if older_than is None and principal is None:
            raise ArgumentError("Say which contexts to delete, with older_than=, principal= or both.")
        conditions: dict[str, object] = {f"substr(namespace, 1, {len(OWN_NAMESPACES)}) <> ?": OWN_NAMESPACES}
        if older_than is not None:
            age = checks.amount("older_than", older_than, zero=True)
            conditions[f"written <= ? AND NOT {IS_IN_USE}"] = int(max(now_ms() - age * 1000, -1))
        if principal is not None:
            conditions["namespace = ?"] = StoreKey.namespace_of(principal)
        delete = partial(delete_next, condition=" AND ".join(conditions), parameters=list(conditions.values()))
        deleted = after = 0
        while batch := await self._threads.write(partial(delete, after=after)):
            deleted, after = deleted + batch[0], batch[1]
        await self._threads.erase_deleted()
        return deleted


@asynccontextmanager
async def open_sql_store(connect: Callable[[], Database]) -> AsyncIterator[SqlStore]:
    require_trio()
    threads = DatabaseThreads(database := await trio.to_thread.run_sync(connect))
    with ungrouped:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(threads.serve, name="m4trix store")
            try:
                yield SqlStore(threads, database.is_read_only)
            finally:
                threads.close()
