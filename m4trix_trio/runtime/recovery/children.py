"""A child run that is the same child when its caller runs again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ...core.codec import canonical_json
from ...core.lifecycle import RUN_END_NAMES, RunCancelled, RunCompleted, RunEnd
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
        self._ids = caller.child_ids(self._start[0].name, canonical_json(*self._start[1][:2]), context_id)

    async def _find_or_make(self) -> HeldRun | Outcome:
        caller, parent, journal = self._caller, self._caller.run, self._caller.run.journal
        assert journal is not None
        while True:
            context_id, run_id = next(self._ids)
            key = StoreKey(parent.key.namespace, context_id)
            if taken := journal.children.pop((key, run_id), None):
                charge_callers(caller, taken.progress.whole_usage)
                if self._still_answers(taken.ending(parent.services.routes)):
                    return ResumedRun(parent.services, journal.keeper, taken, caller)
                journal.keeper.cancel_orphan(taken)
            elif caller.attempt > 1 and (stored := await parent.services.store.read_run(key, run_id)):
                if stored[-1].name in RUN_END_NAMES:  # or else it is an orphan whose end is on its way
                    outcome = parent.services.routes.stored_outcome(stored)
                    charge_callers(caller, outcome.end.usage)
                    if self._still_answers(outcome.end):
                        return outcome
            else:
                journal.keeper.enrol(
                    run := parent.new_child(caller, context_id, run_id, self._limits, self._start), journal.family
                )
                return run

    def _still_answers(self, end: RunEnd | None) -> bool:
        """A child needs a successor if its caller gave up on it, or if its start or its result was transient."""
        if end is None:
            return self._start[0].durable
        if isinstance(end, RunCompleted) and (spec := self._caller.run.services.routes.specs.get(end.event or "")):
            return not spec.transient
        return not isinstance(end, RunCancelled) or end.reason != "caller-cancelled"
