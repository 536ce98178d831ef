"""A recovering plane's dealings with the ledger: its lease, the runs that it takes, and what it still owes.

The lease only says when another plane may take a run. It is the run's fence that keeps a stale owner from writing.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

import msgspec
import trio

from ...core.envelope import StoredEvent, new_id
from ...core.errors import ContextExpiredError, FencedError
from ...core.lifecycle import RunCancelled
from ...core.scheduling import Alarm
from ...stores import StoreKey
from ...stores.interface import timed_out
from ...stores.ledger import Claim, Entry, Ledger
from ...wiring.setup import Binding
from ..holder import HeldRun
from . import records
from .journal import Journal
from .taken import TakenRun
from .takeover import Takeover
from .worker import ObservedRecordedWorker, RecordedWorker

if TYPE_CHECKING:
    from ..live import LiveRun
    from ..services import Services

T = TypeVar("T")

BEATS_PER_LEASE = 5


class Keeper:
    def __init__(self, services: Services, ledger: Ledger, lease: float, nursery: trio.Nursery) -> None:
        self.services = services
        self.ledger = ledger
        self.network = services.options.name or ""
        self.plane = services.hub.id
        self.salt = new_id()
        self.hearings = records.describe_wiring(services.routes.own)
        self.wiring = msgspec.Raw(records.encode(self.hearings))
        self.written_limits = lru_cache(maxsize=64)(records.write_limits)
        self.takeover = Takeover(self, nursery)
        self._lease = lease
        self._nursery = nursery
        self._chores = trio.CancelScope(shield=True)
        self._sweep = Alarm()
        self._ends: dict[Claim, tuple[StoreKey, StoredEvent]] = {}
        self._releases: set[Claim] = set()
        #: Until then it takes nothing: whatever kept it from the store may have kept the others too.
        self._wary_until = 0.0
        self._complaints: set[str] = set()

    async def begin(self) -> None:
        """Take a lease, and the runs that are abandoned already."""
        await self.bounded(self.ledger.renew(self.plane, self.network, self._lease))
        self._nursery.start_soon(self._do_chores, name="m4trix recovery")
        await self._try("take over runs", self.takeover.sweep)

    async def close(self) -> None:
        """Every run has left the plane. What is not released now is taken when the lease runs out."""
        if not self._chores.cancel_called:
            self._chores.cancel()
            with trio.move_on_after(self.services.options.store_timeout, shield=True):
                await self._try("store the ends of runs", self.pay)
                await self._try(
                    "hand over its runs", lambda: self.bounded(self.ledger.release(self.plane, self.network, None))
                )

    def enrol(self, run: HeldRun, family: str | None = None) -> None:
        run.journal = Journal(self, (run.token, 0), family or run.token, records.write_claims(run.principal))

    def hire(self, run: LiveRun, binding: Binding) -> RecordedWorker:
        return (RecordedWorker if run.trace is None else ObservedRecordedWorker)(run, binding)

    def hurry(self) -> None:
        self._sweep.ring()

    def owe_end(self, claim: Claim, key: StoreKey, event: StoredEvent) -> None:
        """A run whose caller has been told its end must not come back to life."""
        self._ends[claim] = key, event

    def owe_release(self, claim: Claim) -> None:
        self._releases.add(claim)

    def cancel_orphan(self, orphan: TakenRun) -> None:
        """Nobody will wait for this child again."""
        for run in orphan.family():
            payload = run.ending(self.services.routes) or RunCancelled("caller-cancelled")
            route, draft = self.services.lifecycle(msgspec.structs.replace(payload, usage=run.progress.whole_usage))
            self.owe_end(run.record.claim, run.record.key, run.end_event(route.name, draft[1], route.channels))
        self.hurry()

    async def bounded(self, call: Awaitable[T], times: float = 1) -> T:
        with trio.move_on_after(times * (timeout := self.services.options.store_timeout)):
            return await call
        raise timed_out(timeout)

    async def _do_chores(self) -> None:
        with self._chores:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._keep_lease)
                while True:
                    with trio.move_on_after(self._lease / BEATS_PER_LEASE):
                        await self._sweep.wait()
                    await self._try("store the ends of runs", self.pay)
                    if trio.current_time() >= self._wary_until:
                        await self._try("take over runs", self.takeover.sweep)

    async def _keep_lease(self) -> None:
        async def renew() -> None:
            # It counts as having failed until the store has answered.
            self._wary_until, was = float("inf"), self._wary_until
            try:
                held = await self.bounded(self.ledger.renew(self.plane, self.network, self._lease))
            finally:
                self._wary_until = trio.current_time() + self._lease
            if held:
                self._wary_until = was
            if trio.current_time() < self._wary_until:
                await self._drop_lost_runs()

        while True:
            await trio.sleep(self._lease / BEATS_PER_LEASE)
            await self._try("renew its lease", renew)

    async def _drop_lost_runs(self) -> None:
        """Its lease ran out, so stop whatever has been taken, rather than learn that at its next write."""
        recorded = [
            run for run in self.services.registry.live_runs() if run.journal and run.writer and run.writer.began
        ]
        owned = await self.bounded(self.ledger.owned(self.plane, self.network))
        for run in recorded:
            if run.journal is not None and run.journal.claim not in owned and run.rules.ending is None:
                run.lose()

    async def pay(self) -> None:
        async def pay(claim: Claim, key: StoreKey, event: StoredEvent) -> None:
            try:
                await self.ledger.append(key, [event], Entry(claim, None))
            except (FencedError, ContextExpiredError):  # history knows better how it ends
                self.services.registry.remembered.pop((key, event.stamp.run_id), None)
            self._ends.pop(claim, None)

        async def pay_some() -> None:
            async with trio.open_nursery() as nursery:
                for claim, (key, event) in islice(self._ends.items(), 256):
                    nursery.start_soon(pay, claim, key, event)

        while self._ends:
            await self.bounded(pay_some())
        if releases := set(self._releases):
            await self.bounded(self.ledger.release(self.plane, self.network, releases))
            self._releases -= releases

    async def _try(self, what: str, chore: Callable[[], Awaitable[object]]) -> None:
        """A chore that goes on failing is logged once."""
        try:
            await chore()
            self._complaints.discard(what)
        except Exception as error:
            if what not in self._complaints:
                self.services.options.log.error(f"The plane could not {what} for now.", error)
            self._complaints.add(what)
