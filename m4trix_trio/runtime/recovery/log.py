"""The log of a recoverable run, whose writes also say how far each of its agents has got (G21)."""

from __future__ import annotations

import math

import msgspec

from ...core.envelope import StoredEvent
from ...core.lifecycle import RUN_END_NAMES, RunCancelled, RunCompleted, RunEnd
from ...core.outcome import Outcome
from ...stores import StoreKey
from ...stores.ledger import ClaimLostError
from ...wiring.setup import Binding
from ..run import endings
from ..run.children import Caller, charge_ancestors
from ..run.environment import Prepared, RunSpec
from ..run.hooks import NewSpec
from ..run.logs import Retry
from ..run.parts import RunParts
from ..run.run import LiveRun
from . import records
from .claim import ClaimLog
from .hooks import ChildIds, Journal, RecoveryHooks, RunCallbacks
from .owner import Owner
from .probation import Probation
from .records import MAX_STRIKES, SUSPECT_STRIKES, StartRecord, Trial
from .stored import StoredRun

_GIVEN_UP = RunCancelled("caller-cancelled")


def restore(
    owner: Owner,
    probation: Probation,
    stored: StoredRun,
    parent: RecoveryLog | None = None,
    caller: Caller | None = None,
) -> LiveRun:
    """Make a run that goes on from where an earlier owner left it, or that has only its end left to write."""
    record, restored, env = stored.record, stored.restored(), owner.env
    spec = RunSpec(record.key, None, record.run_id, record.claim[0], stored.principal, stored.limits, caller=caller)
    run = LiveRun(env, spec, restored, RecoveryLog(owner, probation, spec, parent, stored))
    if stored.ending is not None:
        run.end(endings.Ending(stored.ending, event=stored.terminal))
    elif stored.progress.strikes >= MAX_STRIKES and stored.trial in ("alone", "exited"):
        run.end(endings.crash_loop(stored.progress.strikes))
        probation.note_culprit()
    elif restored.time_left <= 0:
        run.end(endings.max_duration(stored.limits.max_duration))
    return run


class RecoveryLog(ClaimLog):
    can_recover = True

    def __init__(
        self,
        owner: Owner,
        probation: Probation,
        spec: RunSpec,
        parent: RecoveryLog | None = None,
        stored: StoredRun | None = None,
    ) -> None:
        super().__init__(owner, spec, parent)
        self._probation = probation
        self._journal = Journal(owner.salt, stored)
        self._progress = self._journal.progress
        self._parts: RunParts | None = None
        #: The unfinished children of an earlier attempt, until they are repeated.
        self._children = {} if stored is None else stored.children
        self._is_suspect = parent is None and self._progress.strikes >= SUSPECT_STRIKES
        self.was_newest = stored is not None and stored.trial is not None
        if stored is None:
            self._principal_claims = records.write_claims(spec.principal)
        else:
            self.claim, self.has_stored = stored.record.claim, True

    def close(self) -> None:
        super().close()
        self._parts = None

    def hooks_for(self, binding: Binding, parts: RunParts) -> RecoveryHooks:
        self._parts = parts
        callbacks = RunCallbacks(self._before_rerun, self._on_exit, self._find_child)
        return RecoveryHooks(binding.agent.id, parts, self._journal, callbacks)

    def _loss(self) -> Exception:
        return ClaimLostError("Another plane has taken the run over.")

    # Being a suspect

    @property
    def strikes(self) -> int:
        return self._progress.strikes if self._state.is_open else 0

    async def note_trial(self, trial: Trial | None) -> None:
        if self.strikes and self._parts is not None and (writer := self._parts.writer) is not None:
            self._progress.note_trial(trial, self.claim[1])
            mark = self._journal.mark(self._state.seq)
            writer.write_soon()
            await writer.wait_until(lambda: self._journal.stored_marks >= mark or not self._state.is_open)

    async def _before_rerun(self) -> None:
        if self._is_suspect:
            await self._probation.wait_for_turn(self)
            self._is_suspect = False

    def _on_exit(self, is_own_doing: bool) -> None:
        if is_own_doing:
            self._progress.note_exit(self.claim[1])
        (self._root or self)._stop("plane-closed")
        self._stop("plane-closed")

    # Writing

    @property
    def has_unsaved_progress(self) -> bool:
        return bool(self._journal.marks)

    def mark_progress(self) -> None:
        self._journal.mark(self._state.seq)

    async def write(self, events: list[StoredEvent], through: int | None, retry: Retry) -> Exception | None:
        marks = self._journal.apply_marks(through)
        if self._progress.deadline is None and self._state.deadline < math.inf:
            self._progress.set_deadline(records.wall_clock() + self._state.deadline - self._owner.env.clock())
        if (error := await self._write(events, through, retry)) is None:
            self._journal.confirm(marks)
        return error

    async def write_end(self, event: StoredEvent, after_failure: bool, retry: Retry) -> Exception | None:
        while self._children:  # they will never be repeated now
            self._owner.end_taken(self._children.popitem()[1].taken, _GIVEN_UP)
        return await super().write_end(event, after_failure, retry)

    def _start_record(self, start: StartRecord) -> StartRecord:
        owner, limits = self._owner, self._owner.encode_limits(self._spec.limits)
        return msgspec.structs.replace(
            start, wiring=owner.encoded_wiring, limits=limits, salt=owner.salt, claims=self._principal_claims
        )

    # Child runs

    async def _find_child(
        self, start: Prepared, ids: ChildIds, is_rerun: bool, caller: Caller, new_spec: NewSpec
    ) -> LiveRun | Outcome:
        """The same child as in an earlier attempt if that one still serves, and otherwise a new one."""
        owner, env = self._owner, self._owner.env
        while True:
            context_id, run_id = next(ids)
            key = StoreKey(self._spec.key.namespace, context_id)
            if unfinished := self._children.pop((key, run_id), None):
                charge_ancestors(caller, unfinished.progress.whole_usage)
                if self._still_serves(start, unfinished.ending):
                    return restore(owner, self._probation, unfinished, self, caller)
                owner.end_taken(unfinished.taken, _GIVEN_UP)
            elif is_rerun and (history := await env.store.read_run(key, run_id)):
                if history[-1].name in RUN_END_NAMES:  # or else it is an orphan whose end is on its way
                    outcome = env.routes.stored_outcome(history)
                    charge_ancestors(caller, outcome.end.usage)
                    if self._still_serves(start, outcome.end):
                        return outcome
            else:
                spec = new_spec(context_id, run_id)
                return LiveRun(env, spec, start, RecoveryLog(owner, self._probation, spec, self))

    def _still_serves(self, start: Prepared, end: RunEnd | None) -> bool:
        """A child must be replaced if its caller gave up on it, or if its start or its result was transient."""
        if end is None:
            return start[0].durable
        if isinstance(end, RunCompleted) and (spec := self._owner.env.routes.specs.get(end.event or "")):
            return not spec.transient
        return not isinstance(end, RunCancelled) or end.reason != "caller-cancelled"
