"""The log of a recoverable run: each write has its events and its progress, behind its fencing token (G23)."""

from __future__ import annotations

import math
from collections.abc import Callable

from ...core.envelope import StoredEvent
from ...core.errors import FencedError
from ...core.lifecycle import RUN_END_NAMES, RunCancelled, RunCompleted, RunEnd
from ...core.outcome import Outcome
from ...stores import StoreKey
from ...stores.ledger import Entry, Opening
from ...wiring.setup import Binding
from ..run import endings
from ..run.children import Caller, charge_ancestors
from ..run.environment import Prepared, RunSpec
from ..run.hooks import NewSpec
from ..run.logs import PlainLog, Retry
from ..run.parts import RunParts
from ..run.run import LiveRun
from ..run.state import Phase, RunState
from . import records
from .hooks import ChildIds, Journal, RecoveryHooks
from .owner import Owner
from .stored import StoredRun

MAX_STRIKES = 3


def restore(
    owner: Owner, stored: StoredRun, parent: RecoveryLog | None = None, caller: Caller | None = None
) -> LiveRun:
    """Make a run that goes on from where an earlier owner left it, or that has only its end left to write."""
    record, restored, env = stored.record, stored.restored(), owner.env
    spec = RunSpec(record.key, None, record.run_id, record.claim[0], stored.principal, stored.limits, caller=caller)
    run = LiveRun(env, spec, restored, RecoveryLog(owner, spec, parent, stored))
    if (decided := stored.ending(env.routes)) is not None:
        run.end(endings.Ending(decided, event=stored.terminal))
    elif stored.progress.strikes >= MAX_STRIKES:
        run.end(endings.crash_loop(MAX_STRIKES))
    elif restored.time_left <= 0:
        run.end(endings.max_duration(stored.limits.max_duration))
    return run


class RecoveryLog:
    def __init__(
        self, owner: Owner, spec: RunSpec, parent: RecoveryLog | None = None, stored: StoredRun | None = None
    ) -> None:
        self.claim = (spec.token, 0) if stored is None else stored.record.claim
        self.has_stored = stored is not None
        self._owner, self._spec, self._parent = owner, spec, parent
        #: The log of the first ancestor, whose token names the family.
        self._root: RecoveryLog | None = None if parent is None else parent._root or parent
        self._journal = Journal(owner.salt, stored)
        self._principal_claims = None if self.has_stored else records.write_claims(spec.principal)
        #: The unfinished children of an earlier attempt, until they are repeated.
        self._children = {} if stored is None else stored.children

    def attach(self, state: RunState, stop: Callable[[str], None], lose: Callable[[], None]) -> None:
        self._state, self._stop, self._lose = state, stop, lose

    def close(self) -> None:
        if self._state.is_leaving and self._parent is None:
            self._owner.release_later(self.claim)
        del self._stop, self._lose

    def hooks_for(self, binding: Binding, parts: RunParts) -> RecoveryHooks:
        return RecoveryHooks(binding.agent.id, parts, self._journal, self._stop_family, self._find_child)

    def lose_family(self) -> None:
        """A family is taken whole, so all of it stops."""
        (self._root or self)._lose()
        self._lose()

    def _stop_family(self) -> None:
        (self._root or self)._stop("plane-closed")
        self._stop("plane-closed")

    # Writing

    @property
    def has_unsaved_progress(self) -> bool:
        return bool(self._journal.marks)

    def mark_progress(self) -> None:
        self._journal.mark(self._state.seq)

    async def write(self, events: list[StoredEvent], through: int | None, retry: Retry) -> Exception | None:
        progress, marks, error = self._journal.progress, self._journal.apply_marks(through), None
        if through is None and self._state.phase is Phase.ENDING and self._state.ending is not None:
            route, draft = self._owner.env.prepare_lifecycle(self._state.ending.payload)
            progress.end(route.name, draft[1], self._state.usage)
        if events or self.has_stored:  # a run has no record until it has a durable event
            entry = Entry(self.claim, records.encode(progress), None if self.has_stored else self._opening())
            error = await self._append(events, entry, retry)
        if error is None:
            self._journal.confirm(marks)
        return error

    async def write_end(self, event: StoredEvent, after_failure: bool, retry: Retry) -> Exception | None:
        for orphan in self._children.values():  # they will never be repeated now
            self._owner.cancel_orphan(orphan)
        if self.has_stored:
            error = await self._append([event], Entry(self.claim, None), retry)
        else:
            error = await PlainLog(self._owner.env.store, self._spec.key).write_end(event, after_failure, retry)
        # A first write that seemed to fail may have made a record all the same.
        if (error and not isinstance(error, FencedError)) or (after_failure and not self.has_stored):
            self._owner.end_later(self.claim, self._spec.key, event)
        return error

    async def _append(self, events: list[StoredEvent], entry: Entry, retry: Retry) -> Exception | None:
        error = await retry(lambda: self._owner.ledger.append(self._spec.key, events, entry))
        self.has_stored |= error is None
        if isinstance(error, FencedError):
            self.lose_family()
        return error

    def _opening(self) -> Opening:
        assert self._principal_claims is not None
        owner, left = self._owner, self._state.deadline - self._owner.env.clock()
        parent = None if self._parent is None else self._parent.claim
        start = records.StartRecord(
            *(owner.encoded_wiring, owner.encode_limits(self._spec.limits), owner.salt, self._principal_claims),
            deadline=None if left == math.inf else records.wall_clock() + left,
            parent=None if parent is None else parent[0],
        )
        return Opening(owner.network, (self._root or self).claim[0], owner.id, parent, records.encode(start))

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
                if self._still_serves(start, unfinished.ending(env.routes)):
                    return restore(owner, unfinished, self, caller)
                owner.cancel_orphan(unfinished)
            elif is_rerun and (history := await env.store.read_run(key, run_id)):
                if history[-1].name in RUN_END_NAMES:  # or else it is an orphan whose end is on its way
                    outcome = env.routes.stored_outcome(history)
                    charge_ancestors(caller, outcome.end.usage)
                    if self._still_serves(start, outcome.end):
                        return outcome
            else:
                spec = new_spec(context_id, run_id)
                return LiveRun(env, spec, start, RecoveryLog(owner, spec, self))

    def _still_serves(self, start: Prepared, end: RunEnd | None) -> bool:
        """A child must be replaced if its caller gave up on it, or if its start or its result was transient."""
        if end is None:
            return start[0].durable
        if isinstance(end, RunCompleted) and (spec := self._owner.env.routes.specs.get(end.event or "")):
            return not spec.transient
        return not isinstance(end, RunCancelled) or end.reason != "caller-cancelled"
