"""This plane as the owner of runs in the store, and the writes that it must make for runs that it no longer runs."""

from collections.abc import Awaitable
from functools import lru_cache
from itertools import islice
from typing import TypeVar

import msgspec
import trio

from ...core.envelope import StoredEvent, new_id
from ...core.errors import ContextExpiredError, FencedError
from ...core.lifecycle import RunCancelled
from ...core.scheduling import Alarm
from ...stores import StoreKey
from ...stores.interface import timed_out
from ...stores.ledger import Claim, Entry
from ..run.environment import RunEnvironment
from ..run_table import RunTable
from . import records
from .stored import StoredRun

T = TypeVar("T")


class Owner:
    def __init__(self, env: RunEnvironment, table: RunTable, network: str, plane_id: str) -> None:
        assert env.store.ledger is not None
        self.env = env
        self.ledger = env.store.ledger
        self.network = network
        self.id = plane_id
        self.salt = new_id()
        self.wiring = records.describe_wiring(env.routes.own)
        self.encoded_wiring = msgspec.Raw(records.encode(self.wiring))
        self.encode_limits = lru_cache(maxsize=64)(records.write_limits)
        #: Rung when the plane's background task should not wait for its next round.
        self.has_work = Alarm()
        self._table = table
        self._ends: dict[Claim, tuple[StoreKey, StoredEvent]] = {}
        self._releases: set[Claim] = set()

    def end_later(self, claim: Claim, key: StoreKey, event: StoredEvent) -> None:
        """A run whose caller has been told its end must not come back to life."""
        self._ends[claim] = key, event

    def release_later(self, claim: Claim) -> None:
        self._releases.add(claim)

    def cancel_orphan(self, orphan: StoredRun) -> None:
        """Nobody will wait for this child again."""
        for run in orphan.family():
            payload = run.ending(self.env.routes) or RunCancelled("caller-cancelled")
            route, draft = self.env.prepare_lifecycle(msgspec.structs.replace(payload, usage=run.progress.whole_usage))
            self.end_later(run.record.claim, run.record.key, run.end_event(route.name, draft[1], route.channels))
        self.has_work.ring()

    async def write_pending(self) -> None:
        async def write_end(claim: Claim, key: StoreKey, event: StoredEvent) -> None:
            try:
                await self.ledger.append(key, [event], Entry(claim, None))
            except (FencedError, ContextExpiredError):  # history knows better how it ends
                self._table.forget(key, event.stamp.run_id)
            self._ends.pop(claim, None)

        async def write_some_ends() -> None:
            async with trio.open_nursery() as nursery:
                for claim, (key, event) in islice(self._ends.items(), 256):
                    nursery.start_soon(write_end, claim, key, event)

        while self._ends:
            await self.in_time(write_some_ends())
        if releases := set(self._releases):
            await self.in_time(self.ledger.release(self.id, self.network, releases))
            self._releases -= releases

    async def in_time(self, call: Awaitable[T], timeouts: float = 1) -> T:
        """Await a call of the store for at most this many times `store_timeout`."""
        with trio.move_on_after(timeouts * self.env.store_timeout):
            return await call
        raise timed_out(self.env.store_timeout)
