"""Where a SQL store's claims and recovery plug in. A run on any other store has none of these hooks."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol

import msgspec

from ...agents.agent import Logic
from ...agents.scopes import Effect, EffectLog, Scope
from ...core.envelope import Envelope
from ...core.errors import DivergedError
from ...core.outcome import Outcome
from ...core.usage import Usage
from ...folds.fold import Fold
from ...stores import History
from ...wiring.setup import Binding
from .children import Caller
from .environment import Prepared, QuestionKeeper, RunSpec
from .logs import Retry, RunLog
from .parts import ChildRun, RunParts, UsageNotes
from .questions import StoredQuestions
from .replies import Exchange
from .resting import RestNotes
from .state import RunState
from .writer import Writer


class Restored(msgspec.Struct, frozen=True):
    """What a run starts from in place of a start event, if an earlier owner began it."""

    #: The names of its first and last events.
    name: str
    last_name: str
    seq: int
    events: int
    usage: Usage | None
    own_usage: Usage | None
    time_left: float
    #: For each agent, the stored events that it has not finished with.
    queues: Mapping[Binding, Sequence[Envelope[Any]]]
    #: The requests that those agents had made. The run adds to each exchange, until a hook takes it out.
    requests: Mapping[str | None, Exchange]
    questions: StoredQuestions | None
    traceparent: str | None


#: Makes a child's spec from its context id and run id.
NewSpec = Callable[[str | None, str | None], RunSpec]
#: Gives the run for a child, or the outcome of one that an earlier attempt has finished.
FindChild = Callable[[Caller, NewSpec], Awaitable[ChildRun | Outcome]]


class InvocationHooks(Protocol):
    """Sees what one agent does in one recoverable run."""

    attempt: int

    def wrap(self, logic: Logic) -> Logic: ...

    def on_finished(self, trigger: Envelope[Any]) -> None: ...

    def can_run_again(self, trigger: Envelope[Any]) -> bool:
        """An invocation whose trigger is transient cannot."""

    def new_effect_log(self, diverge: Callable[[str], DivergedError]) -> EffectLog | None: ...

    def take_exchange(self, request: int) -> tuple[str, Exchange]:
        """The correlation id of the stored request at this place, and the events that have had it."""

    def read_fold(
        self, scope: Scope, fold: Fold[Any], now: Callable[[], Awaitable[tuple[Any, str]]]
    ) -> Awaitable[tuple[Any, str]]:
        """What the read gave in an earlier attempt, or else what `now` gives."""

    def repeatable(self, history: History, scope: Callable[[], Scope]) -> History: ...

    def plan_child(self, effect: Effect, start: Prepared, context_id: str | None) -> FindChild: ...


class RunClaim(RunLog, QuestionKeeper, RestNotes, UsageNotes, Protocol):
    """The log of a run that other planes know of. It stores who owns the run, and its progress, beside its events."""

    #: Whether another plane can go on with the run.
    can_recover: bool
    #: Whether the store has it in its context's line, and whether it is first there.
    is_in_line: bool
    has_turn: bool
    has_stored_end: bool

    def attach(
        self, state: RunState, writer: Writer, stop: Callable[[str], None], lose: Callable[[Exception], None]
    ) -> None:
        """The callbacks are the run's `hand_over_or_cancel` and `on_takeover`."""

    def for_child(self, spec: RunSpec) -> "RunClaim": ...

    def note_traceparent(self, traceparent: str | None) -> None: ...

    def hooks_for(self, binding: Binding, parts: RunParts) -> InvocationHooks | None: ...

    async def join_line(self, on_busy: str, retry: Retry) -> Exception | None: ...

    async def rejoin_line(self, retry: Retry) -> Exception | None:
        """For a run that gave up its turn while it waited."""

    async def withdraw(self, retry: Retry) -> None:
        """Leave no trace of a run that never started."""

    def mark_progress(self) -> object:
        """Have the run's state written soon, even if no event is."""

    def close(self) -> None:
        """The run has finished."""
