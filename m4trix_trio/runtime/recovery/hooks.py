"""One agent in a recoverable run: what it has finished with (G21), and the effect log of its invocation (G22).

An agent begins an invocation only once the store has the end of the one before. So after a crash, only the first event
that it has not finished with can have been in its hands.
"""

import hashlib
import itertools
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any, Protocol

from ...agents.agent import Logic
from ...agents.context import Context
from ...agents.scopes import Effect, EffectLog, Scope, digest
from ...core.codec import canonical_json
from ...core.envelope import Envelope
from ...core.errors import DivergedError
from ...core.lifecycle import AgentRestarted
from ...core.outcome import Outcome
from ...folds.fold import Fold
from ...stores import History
from ...stores.ledger import Ledger
from ..run.children import Caller
from ..run.environment import Prepared
from ..run.hooks import FindChild, NewSpec
from ..run.parts import ChildRun, RunParts
from ..run.replies import Exchange
from . import records
from .effects import InvocationEffects, Recorder
from .journal import Closed, Finished, Note
from .past import Rerun
from .reads import PastFolds, RepeatableHistory
from .stored import StoredRun

#: The context id and run id of one child, and then of each run that would take its place.
ChildIds = Iterator[tuple[str, str]]


class RecoverableRun(Protocol):
    """The run's log, as the hooks use it."""

    salt: str
    #: What the run was restored from, if it was.
    stored_run: StoredRun | None

    @property
    def ledger(self) -> Ledger: ...

    def note(self, note: Note, place: int = 0, is_urgent: bool = True) -> int: ...

    def is_stored(self, number: int) -> bool: ...

    async def stored(self, number: int | None) -> None: ...

    async def before_rerun(self) -> None:
        """Return once the run is awake, and may go on even if it is a suspect."""

    def on_exit(self, is_own_doing: bool) -> None:
        """An agent is ending the process."""

    async def find_child(
        self, start: Prepared, ids: ChildIds, may_exist: bool, caller: Caller, new_spec: NewSpec
    ) -> ChildRun | Outcome: ...


def _has(error: BaseException, *kinds: type[BaseException]) -> bool:
    return BaseExceptionGroup("", [error]).subgroup(kinds) is not None


class RecoveryHooks:
    _trigger: Envelope[Any]

    def __init__(self, agent_id: str, parts: RunParts, run: RecoverableRun) -> None:
        self._agent_id, self._parts, self._run = agent_id, parts, run
        #: The note that must be stored before the agent's next invocation.
        self._last_note = 0
        self._rerun: Rerun | None = None
        self._folds: PastFolds | None = None
        self.attempt = 1

    def wrap(self, logic: Logic) -> Logic:
        return partial(self._invoke, logic)

    async def _invoke(self, logic: Logic, context: Context[Any, Any, Any]) -> None:
        run, self._trigger = self._run, context.trigger
        if run.stored_run and (rerun := run.stored_run.reruns.pop((self._agent_id, self._trigger.seq), None)):
            self._rerun, self.attempt = rerun, rerun.attempt
            await run.before_rerun()
            # Its attempt and the run's strike are stored only now, so a run that never got its turn is not blamed.
            ids, at = (self._agent_id, self._trigger.seq), round(records.wall_clock(), 3)
            self._last_note = run.note(records.EffectRecord(*ids, "attempt", at=at, number=self.attempt))
            if not run.stored_run.was_waiting and self._parts.state.is_open:
                self._announce_restart()
        if not run.is_stored(self._last_note):
            await run.stored(self._last_note)
        try:
            if self._parts.state.is_open:
                await logic(context)
        except BaseException as error:
            if _has(error, KeyboardInterrupt, SystemExit):  # before it unwinds, which would cancel the children
                run.note(None)
                run.on_exit(_has(error, SystemExit))
            raise

    def _announce_restart(self) -> None:
        """Clients may have shown transient events that the rerun replaces. A stored event reaches those away, too."""
        parts, trigger, routes = self._parts, self._trigger, self._parts.env.routes
        emitted = next(each for binding, each in routes.emitted.items() if binding.agent.id == self._agent_id)
        channels = {name for route in emitted.values() if not route.durable for name in route.channels}
        if any(routes.channel(name).proxies for name in channels):
            stamp = parts.spec.stamp(
                trigger.stamp.correlation_id, trigger.stamp.depth, trigger.event_id, self._agent_id
            )
            restarted = AgentRestarted(self._agent_id, trigger.name, self.attempt)
            parts.admit(*parts.env.prepare_lifecycle(restarted), stamp, None)

    def on_finished(self, trigger: Envelope[Any]) -> None:
        if self._rerun is not None and self._run.stored_run is not None:
            for id in self._rerun.requests.values():
                self._run.stored_run.requests.pop(id, None)
            for id in self._rerun.questions.values():  # it may have raised before it asked again
                self._run.note(Closed(id))
        if self.can_run_again(trigger):
            self._last_note = self._run.note(Finished(self._agent_id, trigger.seq))
        self._rerun, self._folds, self.attempt = None, None, 1

    def can_run_again(self, trigger: Envelope[Any]) -> bool:
        spec = self._parts.env.routes.specs.get(trigger.name)
        return spec is None or not spec.transient

    def new_effect_log(self, diverge: Callable[[str], DivergedError]) -> EffectLog | None:
        if not self.can_run_again(self._trigger):
            return None
        run, state = self._run, self._parts.state
        recorder = Recorder(run.note, run.stored, lambda: state.seq, lambda: state.is_open, diverge)
        return InvocationEffects(self._agent_id, self._trigger.seq, recorder, self._rerun, self._is_format_2)

    @property
    def _is_format_2(self) -> bool:
        return self._run.stored_run is not None and self._run.stored_run.is_format_2

    def take_exchange(self, request: int) -> tuple[str, Exchange]:
        assert self._rerun is not None
        assert self._run.stored_run is not None
        return (id := self._rerun.requests[request]), self._run.stored_run.requests.pop(id)

    def read_fold(
        self, scope: Scope, fold: Fold[Any], now: Callable[[], Awaitable[tuple[Any, str]]]
    ) -> Awaitable[tuple[Any, str]]:
        self._folds = self._folds or PastFolds(self._parts.env, self._parts.spec, self._run.ledger)
        return self._folds.read(scope, fold, now)

    def repeatable(self, history: History, scope: Callable[[], Scope]) -> History:
        return RepeatableHistory(history, self._parts.spec.key, self._run.ledger, scope)

    def plan_child(self, effect: Effect, start: Prepared, context_id: str | None) -> FindChild:
        """A child has the same ids in every attempt. One that its caller gave up on is replaced by the next."""
        numbers = itertools.count(0 if effect.past is None else effect.past.cancellations)
        if self._is_format_2:
            what = hashlib.sha256(repr((start[0].name, context_id)).encode() + canonical_json(*start[1][:2])).digest()
            child = self._run.salt, self._parts.spec.token, self._trigger.seq, self._agent_id, what, effect.number + 1
            digests = (hashlib.sha256(repr((*child, number)).encode()).hexdigest() for number in numbers)
        else:
            digests = ("".join(digest(self._run.salt, effect.id, each, half) for half in (0, 1)) for each in numbers)
        ids = ((context_id or each[:32], each[32:]) for each in digests)
        may_exist = effect.past is not None or (self._is_format_2 and self.attempt > 1)
        return partial(self._run.find_child, start, ids, may_exist)
