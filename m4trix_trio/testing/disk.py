"""The SQL store in memory, on Trio's clock and with no thread, so that it works under a virtual clock."""

import math
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, cast
from unittest import mock
from weakref import WeakSet

import trio

from ..core.scheduling import Wakeup
from ..runtime.recovery import records
from ..stores import SqlStore
from ..stores.ledger import NOBODY
from ..stores.sql import schema, sqlite
from ..stores.sql.claims import POLL_SECONDS, SqlLedger
from ..stores.sql.threads import DatabaseThreads
from ..stores.sql.writes import Append, append_all

CALL_SECONDS = 0.001
#: Longer than any scenario, so it is never renewed.
ENDLESS_LEASE = 1e10


class Disk(sqlite._Connection):
    def __init__(self, raw: sqlite3.Connection) -> None:
        super().__init__(raw)
        self.listeners: WeakSet[Wakeup] = WeakSet()
        self.changed_at = -math.inf

    def now(self) -> int:
        return round(trio.current_time() * 1000)

    def apply(self, work: Any) -> Any:
        before = self._raw.total_changes
        result = append_all(self, [work])[0] if isinstance(work, Append) else work(self)
        if self._raw.total_changes != before:
            self.changed_at = trio.current_time()
            for listener in self.listeners:
                listener.set()
        return result

    def unfinished(self) -> int:
        return int(self.execute("SELECT count(*) FROM claims")[0][0])


@contextmanager
def new_disk() -> Iterator[Disk]:
    """Meanwhile, stored deadlines are on Trio's clock too."""
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as raw:
        for statement in schema.migrations_from(0, sqlite._TYPES):
            raw.execute(statement)
        with mock.patch.object(records, "time", trio.current_time):
            yield Disk(raw)


class DiskAccess:
    """Stands in for a store's worker threads. Unless it `polls` as real stores do, idle days cost nothing."""

    def __init__(self, disk: Disk, on_commit: Callable[[Any, Any], object] | None = None, *, polls: bool) -> None:
        """`on_commit` is given each call's work and its result, before the caller is."""
        self.disk, self.on_commit = disk, on_commit
        self.store = SqlStore(threads := cast(DatabaseThreads, self))
        if not polls:
            self.store.ledger = _QuietLedger(threads, disk)

    async def write(self, work: Any, urgent: bool = False) -> Any:
        await trio.sleep(CALL_SECONDS)
        return self.call(work)

    read = write

    def call(self, work: Any) -> Any:
        if isinstance(result := self.disk.apply(work), Exception):
            raise result
        if self.on_commit is not None:
            self.on_commit(work, result)
        return result

    async def erase_deleted(self) -> None:
        """There is no log to keep copies."""


class _QuietLedger(SqlLedger):
    """A plane looks at it after each change, and when the next unloaded run is due."""

    def __init__(self, threads: DatabaseThreads, disk: Disk) -> None:
        super().__init__(threads, False)
        self._disk = disk

    def report_changes(self, listener: Wakeup) -> None:
        self._disk.listeners.add(listener)

    @property
    def poll_seconds(self) -> float:  # type: ignore[override]
        now = trio.current_time()
        recently = now - POLL_SECONDS  # a look that was under way then may have missed it
        query = "SELECT min(due) FROM claims WHERE owner = ? AND due > ?"
        [(due,)] = self._disk.execute(query, NOBODY, recently * 1000)
        until_due = math.inf if due is None else max(due / 1000 - now, CALL_SECONDS)
        return min(until_due, POLL_SECONDS if self._disk.changed_at > recently else math.inf)
