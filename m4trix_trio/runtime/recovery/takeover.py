"""A recovering plane's lease, and taking the runs of planes that are gone, a page of families at a time.

The lease only says when another plane may take a run. It is the run's fencing token that keeps a stale owner from
writing.
"""

import math
from collections.abc import Awaitable, Callable

import trio

from ...core.errors import RunUnavailableError
from ...core.scheduling import Pacer
from ...stores.ledger import Record
from ..run.environment import RunEnvironment, RunSpec
from ..run_table import RunTable
from .log import RecoveryLog, restore
from .owner import Owner
from .stored import IncompatibleRunError, StoredRun, check_wiring

RENEWALS_PER_LEASE = 5
FAMILIES_AT_ONCE = 200
#: Reading histories may take this many times `store_timeout`.
READ_TIMEOUTS = 30


class Recoverer:
    def __init__(
        self, env: RunEnvironment, table: RunTable, nursery: trio.Nursery, network: str, plane_id: str, lease: float
    ) -> None:
        self._env, self._table, self._nursery, self._lease = env, table, nursery, lease
        self._owner = Owner(env, table, network, plane_id)
        self._ledger, self._ids = self._owner.ledger, (plane_id, network)
        self._background = trio.CancelScope(shield=True)
        self._taking = trio.Lock()
        #: Until then it takes nothing: whatever kept it from the store may have kept the others too.
        self._no_takeover_until = 0.0
        #: The jobs whose last try failed, and was logged.
        self._failing: set[str] = set()
        #: Families that it has asked for, and may own without running them.
        self._unsure: set[str] = set()
        #: Why each family does not fit this network.
        self._refused: dict[str, str] = {}
        self._compatible_wirings = {bytes(self._owner.encoded_wiring)}

    async def start(self) -> None:
        """Take a lease, and the runs that are abandoned already."""
        await self._owner.in_time(self._ledger.renew(*self._ids, self._lease))
        self._nursery.start_soon(self._work_in_background, name="m4trix recovery")
        await self._try("take over runs", self._take_abandoned_runs)

    async def close(self) -> None:
        """Every run has left the plane. What is not released now is taken when the lease runs out."""
        if not self._background.cancel_called:
            self._background.cancel()
            with trio.move_on_after(self._env.store_timeout, shield=True):
                await self._try("store the ends of runs", self._owner.write_pending)
                await self._try(
                    "hand over its runs", lambda: self._owner.in_time(self._ledger.release(*self._ids, None))
                )

    def new_log(self, spec: RunSpec) -> RecoveryLog:
        return RecoveryLog(self._owner, spec)

    async def seconds_until_takeover(self, token: str) -> float | None:
        if self._table.is_closing or not (found := await self._ledger.prospect(self._owner.network, token)):
            return None
        family, seconds = found
        if not seconds:
            if family in self._refused:
                raise RunUnavailableError(self._refused[family])
            self._owner.has_work.ring()
        return seconds

    async def _work_in_background(self) -> None:
        with self._background:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._keep_lease)
                while True:
                    with trio.move_on_after(self._lease / RENEWALS_PER_LEASE):
                        await self._owner.has_work.wait()
                    await self._try("store the ends of runs", self._owner.write_pending)
                    if trio.current_time() >= self._no_takeover_until:
                        await self._try("take over runs", self._take_abandoned_runs)

    async def _try(self, what: str, job: Callable[[], Awaitable[object]]) -> None:
        """A job that goes on failing is logged once."""
        try:
            await job()
            self._failing.discard(what)
        except Exception as error:
            if what not in self._failing:
                self._env.log.error(f"The plane could not {what} for now.", error)
            self._failing.add(what)

    # The lease

    async def _keep_lease(self) -> None:
        while True:
            await trio.sleep(self._lease / RENEWALS_PER_LEASE)
            await self._try("renew its lease", self._renew)

    async def _renew(self) -> None:
        before, self._no_takeover_until = self._no_takeover_until, math.inf  # it has failed until the store answers
        try:
            had_not_lapsed = await self._owner.in_time(self._ledger.renew(*self._ids, self._lease))
        finally:
            self._no_takeover_until = trio.current_time() + self._lease
        if had_not_lapsed:
            self._no_takeover_until = before
        if trio.current_time() < self._no_takeover_until:
            await self._stop_lost_runs()

    async def _stop_lost_runs(self) -> None:
        """The lease ran out, so stop whatever has been taken, rather than learn that at its next write."""
        recorded = [run for run in self._table.live_runs() if run.recovery and run.recovery.has_stored]
        owned = await self._owner.in_time(self._ledger.owned(*self._ids))
        for run in recorded:
            if run.state.is_open and isinstance(log := run.recovery, RecoveryLog) and log.claim not in owned:
                log.lose_family()

    # Taking runs

    async def _take_abandoned_runs(self) -> None:
        async with self._taking:
            found = [] if self._table.is_closing else await self._owner.in_time(self._ledger.abandoned(*self._ids))
            families = list(dict.fromkeys([*self._unsure, *(each for each in found if each not in self._refused)]))
            for first in range(0, len(families), FAMILIES_AT_ONCE):
                if not self._table.is_closing:
                    await self._take(families[first : first + FAMILIES_AT_ONCE])

    async def _take(self, page: list[str]) -> None:
        self._unsure.update(page)
        records = await self._owner.in_time(self._ledger.take(self._owner.id, page))
        tokens = [record.claim[0] for record in records]
        histories = await self._owner.in_time(self._ledger.histories(tokens), READ_TIMEOUTS) if tokens else {}
        self._unsure.difference_update(page)
        families: dict[str, list[Record]] = {}
        for record in records:
            if histories[record.claim[0]]:  # or else its context has just been deleted
                families.setdefault(record.family, []).append(record)
        pacer = Pacer(self._env.pacing_clock)
        for family, members in families.items():
            try:
                root = self._read_family(family, members, histories)
            except Exception as error:
                self._refuse(family, members, error)
            else:
                if root is not None:
                    await self._resume(root)
            if pacer.due():
                await pacer.pause()
        await self._owner.write_pending()

    def _read_family(
        self, family: str, members: list[Record], histories: dict[str, list[bytes | str]]
    ) -> StoredRun | None:
        """Return the run that no agent started, if it is unfinished. Its descendants hang from it."""
        runs = {record.claim[0]: StoredRun(record, histories[record.claim[0]]) for record in members}
        orphans = []
        for run in runs.values():
            if run.start.parent in runs:
                runs[run.start.parent].children[run.record.key, run.record.run_id] = run
            elif run.start.parent is not None:
                orphans.append(run)
        for run in runs[family].family() if family in runs else ():
            if (wiring := bytes(run.start.wiring)) not in self._compatible_wirings:
                check_wiring(run.start.wiring, self._owner.wiring)
                self._compatible_wirings.add(wiring)
            run.find_remaining_work(self._env.routes)
        for orphan in orphans:
            self._owner.cancel_orphan(orphan)
        return runs.get(family)

    def _refuse(self, family: str, members: list[Record], error: Exception) -> None:
        root = next((record for record in members if record.claim[0] == family), members[0])
        why = error if isinstance(error, IncompatibleRunError) else "its record or its history cannot be read"
        self._refused[family] = message = (
            f"Run {root.run_id!r} of context {root.key.context_id!r} cannot be recovered here: {why}. "
            "It stays as it is. Run a plane with the wiring that started it, or delete its context."
        )
        self._env.log.error(message, error)
        self._owner.release_later(root.claim)

    async def _resume(self, stored: StoredRun) -> None:
        # A run of that id may be a stale copy of this one, or a start that is about to learn that its id is used.
        place = stored.record.key, stored.record.run_id
        while other := self._table.find_live(*place) or self._table.find_waiting(*place):
            if other.spec.token == stored.record.claim[0]:
                other.on_takeover()
            await trio.sleep(0.05)
        if not self._table.is_closing:
            self._table.add(run := restore(self._owner, stored))
            run.start_in(self._nursery)
