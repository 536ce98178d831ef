"""Taking the runs that have no owner, a page of families at a time: to go on with them, or else to end them (G26)."""

from collections.abc import Collection, Sequence

import trio

from ...core.batches import Batched
from ...core.lifecycle import RunCancelled
from ...core.scheduling import Pacer, ungrouped
from ...stores.ledger import NOBODY, Log, Record, Standing
from ..run import endings
from .lease import Lease
from .log import restore
from .owner import Owner
from .probation import Probation
from .records import wall_clock
from .stored import IncompatibleRunError, StoredRun, TakenRun, check_wiring

FAMILIES_AT_ONCE = 200
#: Reading histories may take this many times `store_timeout`.
READ_TIMEOUTS = 30


class Takeover:
    def __init__(self, owner: Owner, lease: Lease, nursery: trio.Nursery, recovers: bool) -> None:
        self.probation = Probation()
        #: Why each family does not fit this network.
        self.refused: dict[str, str] = {}
        self._owner, self._lease, self._nursery, self._recovers = owner, lease, nursery, recovers
        self._ledger, self._table = owner.ledger, owner.table
        self._taking = trio.StrictFIFOLock()
        self._take_needed = Batched(self._take_all_needed)
        #: Families that it has asked for, and may own without running them.
        self._unsure: set[str] = set()
        self._compatible_wirings = {bytes(owner.encoded_wiring)}

    def would_take(self, standing: Standing) -> bool:
        """Whether this plane would go on with a run, or end it, once it has no living owner."""
        can_recover = self._recovers and standing.network == self._owner.network and standing.family not in self.refused
        return can_recover or not standing.is_recoverable or standing.is_cancelled or not standing.has_events

    async def release_dead(self) -> None:
        if self._lease.may_take_runs:
            await self._owner.in_time(self._ledger.release_dead(self._owner.id, self._owner.network, self._recovers))

    async def take_available(self) -> None:
        owner = self._owner
        while not self._table.is_closing:
            async with self._taking:
                page = await owner.in_time(
                    self._ledger.available(
                        owner.id, owner.network, self._recovers, FAMILIES_AT_ONCE, round(wall_clock() * 1000)
                    )
                )
                if not (page := [*self._unsure, *page]) or not await self._take(page):
                    return

    async def take_if_abandoned(self, standing: Standing) -> bool:
        """Someone needs this run to go on or to end. Return whether it was taken."""
        owner = self._owner
        if standing.lease_left or standing.owner == owner.id or not self.would_take(standing):
            return False
        if standing.owner != NOBODY:
            if not self._lease.may_take_runs:
                return False
            await owner.in_time(self._ledger.release_dead(owner.id, standing.network, standing.is_recoverable))
        return await self._take_needed(standing)

    async def _take_all_needed(self, needed: Sequence[Standing]) -> list[bool]:
        """The background task may have taken some meanwhile, and taking those again would fence this very plane."""
        free: set[str] = set()

        async def look_again(each: Standing) -> None:
            now = await self._owner.in_time(self._ledger.standing(each.key, each.run_id))
            if now is not None and now.owner == NOBODY:
                free.add(each.family)

        async with self._taking:
            with ungrouped:
                async with trio.open_nursery() as nursery:
                    for each in needed:
                        nursery.start_soon(look_again, each)
            missed = free - await self._take(free) if free else free
        return [each.family not in missed for each in needed]

    async def _take(self, page: Collection[str]) -> set[str]:
        """Return the families that were taken."""
        owner = self._owner
        self._unsure.update(page)
        records = await owner.in_time(self._ledger.take(owner.id, set(page)))
        wanted = [each.claim[0] for each in records if self._can_recover(each) and each.cancel is None]
        logs = await owner.in_time(self._ledger.logs(wanted), READ_TIMEOUTS) if wanted else {}
        families: dict[str, list[Record]] = {}
        for record in records:
            families.setdefault(record.family, []).append(record)
        roots = {family: self._end_what_cannot_go_on(family, members) for family, members in families.items()}
        await owner.write_pending()  # a parent that goes on may ask for the outcome of a child that was just ended
        pacer = Pacer(owner.env.pacing_clock)
        for family, root in roots.items():
            if root is not None:
                await self._go_on(root, logs)
            self._unsure.discard(family)
            if pacer.due():
                await pacer.pause()
        self._unsure.difference_update(page)
        await owner.write_pending()
        return set(families)

    def _can_recover(self, record: Record) -> bool:
        return self._recovers and record.is_recoverable and record.network == self._owner.network

    def _end_what_cannot_go_on(self, family: str, members: list[Record]) -> TakenRun | None:
        """Return the family's root, with its descendants hanging from it, unless that has to end too."""
        runs = {record.claim[0]: TakenRun(record) for record in members}
        to_end, root = [], None
        for token, run in runs.items():
            record = run.record
            if record.cancel is not None:
                to_end.append((run, RunCancelled(record.cancel)))
            elif run.start.parent in runs:
                runs[run.start.parent].adopt(run)
            elif not record.is_recoverable or not record.has_events:
                to_end.append((run, endings.abandoned().payload))  # type: ignore[arg-type]
            elif token != family:
                to_end.append((run, RunCancelled("caller-cancelled")))
            else:
                root = run
        for run, end in to_end:
            self._owner.end_taken(run, end)
        return root

    async def _go_on(self, root: TakenRun, logs: dict[str, Log]) -> None:
        owner, record = self._owner, root.record
        if not self._can_recover(record) or not logs[record.claim[0]].events:  # its context may have just been deleted
            owner.release_later(record.claim)
            return
        try:
            stored = self._read(root, logs)
        except Exception as error:
            await self._refuse(record, error)
            return
        # A run of that id may be a stale copy of this one, or a start that is about to learn that its id is used.
        place = record.key, record.run_id
        while other := self._table.find_live(*place) or self._table.find_waiting(*place):
            if other.spec.token == record.claim[0]:
                other.on_takeover(None)
            await trio.sleep(0.05)
        if not self._table.is_closing:
            self._table.add(run := restore(owner, self.probation, stored))
            run.start_in(self._nursery)

    def _read(self, root: TakenRun, logs: dict[str, Log]) -> StoredRun:
        stored: dict[TakenRun, StoredRun] = {}
        for run in reversed(list(root.family())):  # children first
            if (log := logs[run.record.claim[0]]).events:
                if (wiring := bytes(run.start.wiring)) not in self._compatible_wirings:
                    check_wiring(run.start.wiring, self._owner.wiring)
                    self._compatible_wirings.add(wiring)
                children = [stored[each] for each in run.children if each in stored]
                stored[run] = StoredRun(run, log, children, self._owner.env.routes)
        return stored[root]

    async def _refuse(self, record: Record, error: Exception) -> None:
        why = error if isinstance(error, IncompatibleRunError) else "its record or its history cannot be read"
        message = (
            f"Run {record.run_id!r} of context {record.key.context_id!r} cannot be recovered here: {why}. "
            "It stays as it is. Run a plane with the wiring that started it, or cancel it."
        )
        if record.family not in self.refused:
            self._owner.env.log.error(message, error)
        self.refused[record.family] = message
        await self._owner.in_time(self._ledger.refuse(self._owner.id, record.family, message))
