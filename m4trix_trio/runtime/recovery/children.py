"""A child run that is the same child when its caller runs again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ...core.errors import RunUnavailableError
from ...core.lifecycle import RUN_END_NAMES
from ...core.outcome import Outcome
from ...stores import StoreKey
from ..children import Child, charge_callers
from ..holder import HeldRun
from .resumed import ResumedRun

if TYPE_CHECKING:
    from .worker import RecordedWorker


class RecordedChild(Child):
    def __init__(
        self, caller: RecordedWorker, payload: object, context_id: str | None, limits: Mapping[str, Any]
    ) -> None:
        super().__init__(caller, payload, context_id, limits)
        context_id, self._run_id = caller.child_ids(self._start[0].name, self._start[1][1], context_id)
        self._key = StoreKey(caller.run.key.namespace, context_id)

    async def _find_or_make(self) -> HeldRun | Outcome:
        caller, parent = self._caller, self._caller.run
        key = self._key
        assert parent.journal is not None
        if taken := parent.journal.children.pop((key, self._run_id), None):
            charge_callers(caller, taken.progress.usage)
            return ResumedRun(parent.services, parent.journal.keeper, taken, caller)
        if caller.attempt > 1 and (stored := await parent.services.store.read_run(key, self._run_id)):
            if stored[-1].name not in RUN_END_NAMES:
                raise RunUnavailableError(f"The child run {self._run_id!r} has neither an end nor a record.")
            outcome = parent.services.routes.stored_outcome(stored)
            charge_callers(caller, outcome.end.usage)
            return outcome
        run = parent.new_child(caller, key.context_id, self._run_id, self._limits, self._start)
        parent.journal.keeper.enrol(run, parent.journal.family)
        return run
