"""Taking abandoned runs, a page of families at a time, and setting them going."""

from __future__ import annotations

from typing import TYPE_CHECKING

import trio

from ...core.errors import DuplicateRunError, RunUnavailableError
from ...core.scheduling import Pacer
from ...stores.ledger import Record
from .resumed import ResumedRun
from .taken import MisfitError, TakenRun, check_wiring

if TYPE_CHECKING:
    from .keeper import Keeper

FAMILIES_AT_ONCE = 200
#: Reading histories may take this many times `store_timeout`.
_READ_PATIENCE = 30


class Takeover:
    def __init__(self, keeper: Keeper, nursery: trio.Nursery) -> None:
        self._keeper = keeper
        self._services = keeper.services
        self._nursery = nursery
        self._lock = trio.Lock()
        #: Families that it has asked for, and may own without running them.
        self._unsure: set[str] = set()
        #: Why each family does not fit this network.
        self._refused: dict[str, str] = {}
        self._fitting = {bytes(keeper.wiring)}

    async def sweep(self) -> None:
        keeper, registry = self._keeper, self._services.registry
        async with self._lock:
            if registry.closing:
                return
            found = await keeper.bounded(keeper.ledger.abandoned(keeper.plane, keeper.network))
            families = list(dict.fromkeys([*self._unsure, *(each for each in found if each not in self._refused)]))
            for first in range(0, len(families), FAMILIES_AT_ONCE):
                if not registry.closing:
                    await self._take(families[first : first + FAMILIES_AT_ONCE])

    async def prospect(self, token: str) -> float | None:
        """How long until a run can be taken from its owner, or None if it never will be."""
        keeper = self._keeper
        if self._services.registry.closing or not (found := await keeper.ledger.prospect(keeper.network, token)):
            return None
        family, left = found
        if not left:
            if family in self._refused:
                raise RunUnavailableError(self._refused[family])
            keeper.hurry()
        return left

    async def _take(self, page: list[str]) -> None:
        keeper = self._keeper
        self._unsure.update(page)
        records = await keeper.bounded(keeper.ledger.take(keeper.plane, page))
        tokens = [record.claim[0] for record in records]
        histories = await keeper.bounded(keeper.ledger.histories(tokens), _READ_PATIENCE) if tokens else {}
        self._unsure.difference_update(page)
        families: dict[str, list[Record]] = {}
        for record in records:
            if histories[record.claim[0]]:  # or else its context has just been deleted
                families.setdefault(record.family, []).append(record)
        pacer = Pacer(self._services.pacing_clock)
        for family, members in families.items():
            try:
                root = self._prepare(family, members, histories)
            except Exception as error:
                self._refuse(family, members, error)
            else:
                if root is not None:
                    await self._resume(root)
            if pacer.due():
                await pacer.pause()
        await keeper.pay()

    def _prepare(self, family: str, members: list[Record], histories: dict[str, list[bytes | str]]) -> TakenRun | None:
        runs = {record.claim[0]: TakenRun(record, histories[record.claim[0]]) for record in members}
        orphans = []
        for run in runs.values():
            if run.charter.parent in runs:
                runs[run.charter.parent].children[run.record.key, run.record.run_id] = run
            elif run.charter.parent is not None:
                orphans.append(run)
        for run in runs[family].family() if family in runs else ():
            if (wiring := bytes(run.charter.wiring)) not in self._fitting:
                check_wiring(run.charter.wiring, self._keeper.hearings)
                self._fitting.add(wiring)
            run.fit(self._services.routes)
        for orphan in orphans:
            self._keeper.cancel_orphan(orphan)
        return runs.get(family)

    def _refuse(self, family: str, members: list[Record], error: Exception) -> None:
        root = next((record for record in members if record.claim[0] == family), members[0])
        why = error if isinstance(error, MisfitError) else "its record or its history cannot be read"
        self._refused[family] = message = (
            f"Run {root.run_id!r} of context {root.key.context_id!r} cannot be recovered here: {why}. "
            "It stays as it is. Run a plane with the wiring that started it, or delete its context."
        )
        self._services.options.log.error(message, error)
        self._keeper.owe_release(root.claim)

    async def _resume(self, taken: TakenRun) -> None:
        registry, record = self._services.registry, taken.record
        while not registry.closing:
            try:
                registry.arrive(run := ResumedRun(self._services, self._keeper, taken), "parallel")
            except DuplicateRunError:  # a stale copy of it, or a start that is about to learn that its id is used
                if (other := registry.find(record.key, record.run_id)) and other.token == record.claim[0]:
                    other.lose()
                await trio.sleep(0.05)
            else:
                run.put_in(self._nursery)
                return
