"""Processes that die or freeze, on the SQL store in memory."""

from contextlib import asynccontextmanager

import trio

from m4trix_trio.testing.disk import Disk, DiskAccess, new_disk

__all__ = ["Disk", "Process", "crash", "new_disk"]


class Process(DiskAccess):
    """One process's way to the disk. It dies at its half-call `dies_at`: each call has a before and an after."""

    def __init__(self, disk, dies_at=None, on_commit=None):
        super().__init__(disk, on_commit, polls=True)
        self.dies_at = dies_at
        self.scope = trio.CancelScope()
        self.half_calls, self.dead, self.cut_off = 0, False, False

    def kill(self):
        self.dead = True
        self.scope.cancel()

    def call(self, work):
        self._half_call()
        result = super().call(work)
        self._half_call()
        return result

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
