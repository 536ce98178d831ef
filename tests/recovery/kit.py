"""The SQL store on a virtual clock, and processes that die or freeze."""

import sqlite3
from contextlib import asynccontextmanager, closing, contextmanager
from unittest import mock

import trio

from m4trix_trio.runtime.recovery import records
from m4trix_trio.stores import SqlStore
from m4trix_trio.stores.sql import schema, sqlite
from m4trix_trio.stores.sql.writes import Append, append_all


class Disk(sqlite._Connection):
    """A database in memory, whose clock is Trio's."""

    def now(self):
        return round(trio.current_time() * 1000)

    def apply(self, work):
        return append_all(self, [work])[0] if isinstance(work, Append) else work(self)

    def unfinished(self):
        return self.execute("SELECT count(*) FROM claims")[0][0]


@contextmanager
def new_disk():
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as raw:
        for statement in schema.migrations_from(0, sqlite._TYPES):
            raw.execute(statement)
        with mock.patch.object(records, "time", trio.current_time):
            yield Disk(raw)


class Process:
    """One process's way to the disk. It dies at its half-call `dies_at`: each call has a before and an after."""

    def __init__(self, disk, dies_at=None, on_commit=None):
        self.disk, self.dies_at, self.on_commit = disk, dies_at, on_commit
        self.store = SqlStore(self)
        self.scope = trio.CancelScope()
        self.half_calls, self.dead, self.cut_off = 0, False, False

    def kill(self):
        self.dead = True
        self.scope.cancel()

    async def write(self, work, urgent=False):
        await trio.sleep(0.001)
        self._half_call()
        if isinstance(result := self.disk.apply(work), Exception):
            raise result
        if self.on_commit:
            self.on_commit(work, result)
        self._half_call()
        return result

    read = write

    async def erase_deleted(self):
        pass

    def _half_call(self):
        if self.half_calls == self.dies_at:
            self.kill()
        self.half_calls += 1
        if self.dead or self.cut_off:
            raise ConnectionError("out of reach")

    @asynccontextmanager
    async def running(self, network, recover=True, **options):
        async with network.run(store=self.store, recover=recover, **options) as plane:
            yield plane


async def crash(disk, network, payload=None, after=1, **options):
    """Run a process, perhaps start a run in it, and kill it. Return the run's ids."""
    process, ids = Process(disk), {"run_id": "run", "context_id": "chat"}
    with process.scope:
        async with process.running(network) as plane:
            if payload is not None:
                await plane.start(payload, **ids, **options)
            await trio.sleep(after)
            process.kill()
    return ids
