"""The log of a recoverable run, whose writes also say how far each of its agents has got (G21)."""

from __future__ import annotations

import msgspec

from ...core.envelope import StoredEvent
from ...core.lifecycle import RUN_END_NAMES, RunCancelled, RunCompleted, RunEnd
from ...core.outcome import Outcome
from ...stores import StoreKey
from ...stores.ledger import ClaimLostError, Ledger
from ...wiring.setup import Binding
from ..run import endings
from ..run.calling import was_given_up
from ..run.children import Caller, charge_ancestors
from ..run.environment import Prepared, RunSpec
from ..run.hooks import NewSpec
from ..run.logs import Retry
from ..run.parts import RunParts
from ..run.run import LiveRun
from . import records
from .claim import ClaimLog
from .hooks import ChildIds, RecoveryHooks
from .journal import Closed, Journal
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
    known = record.key, None, record.run_id, record.claim[0], stored.principal, stored.limits
    spec = RunSpec(*known, caller=caller, takes_turns=stored.start.takes_turns)
    stored.forget_history()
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
        self.stored_run = stored
        self.salt = owner.salt if stored is None else stored.start.salt
        if stored is not None:
            self._journal = Journal(stored.progress, stored.taken.base)
            for id in stored.orphaned_questions:
                self._journal.add(0, Closed(id))
            if stored.progress.has_asked:
                owner.note_question()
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
        return RecoveryHooks(binding.agent.id, parts, self)

    @property
    def ledger(self) -> Ledger:
        return self._owner.ledger

    def _loss(self) -> Exception:
        return ClaimLostError("Another plane has taken the run over.")

    # Being a suspect

    @property
    def strikes(self) -> int:
        return self._progress.strikes if self._state.is_open else 0

    async def note_trial(self, trial: Trial | None) -> None:
        if self.strikes:
            self._progress.note_trial(trial, self.claim[1])
            await self.stored(self.note(None))

    async def before_rerun(self) -> None:
        if self._is_suspect:
            await self._probation.wait_for_turn(self)
            self._is_suspect = False
        if self._parts is not None:
            await self._parts.awake()

    def on_exit(self, is_own_doing: bool) -> None:
        if is_own_doing:
            self._progress.note_exit(self.claim[1])
        (self._root or self)._stop("plane-closed")
        self._stop("plane-closed")

    # Writing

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

    async def find_child(
        self, start: Prepared, ids: ChildIds, may_exist: bool, caller: Caller, new_spec: NewSpec
    ) -> LiveRun | Outcome:
        """The same child as in an earlier attempt if that one still serves, and otherwise a new one."""
        owner, env = self._owner, self._owner.env
        while True:
            context_id, run_id = next(ids)
            key = StoreKey(self._spec.key.namespace, context_id)
            if unfinished := self._children.pop((key, run_id), None):
                if self._still_serves(start, unfinished.ending):
                    return restore(owner, self._probation, unfinished, self, caller)
                owner.end_taken(unfinished.taken, _GIVEN_UP)
            elif may_exist and (history := await env.store.read_run(key, run_id)):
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
        return not was_given_up(end)
