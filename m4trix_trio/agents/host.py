"""What a `Context` needs from whatever runs the agent: a run of a network, or `invoke`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from ..core import checks
from ..core.codec import Draft
from ..core.envelope import Envelope, StoredEvent
from ..core.errors import DivergedError, EmitValidationError
from ..core.events import EventSpec, specs_by_name
from ..core.limits import Limits
from ..core.outcome import Outcome
from ..core.principal import Principal
from ..folds.compaction import FoldSource
from ..observe.observer import RunTrace
from ..stores import History
from .question import Question
from .resources import Resources
from .scopes import Scope

if TYPE_CHECKING:
    from .agent import Agent

Predicate = Callable[[Envelope[Any]], object]

REPLY_TIMEOUT = 30.0


class Expectation:
    """The reply that a request waits for, and for how long."""

    __slots__ = ("specs", "timeout", "where")

    def __init__(self, reply_type: object, where: Predicate | None, timeout: float) -> None:
        self.specs = specs_by_name(reply_type)
        self.where = where and checks.plain_function("where", where)
        self.timeout = checks.amount("timeout", timeout, zero=True)

    def accept(self, envelope: Envelope[Any]) -> Envelope[Any] | None:
        """The waiter's copy of the envelope, if it is the reply."""
        if (spec := self.specs.get(envelope.name)) is None:
            return None
        reply = envelope.copy(spec)
        return reply if self.where is None or self.where(reply) else None


class Memo(Protocol):
    """What a join keeps between its invocations in one run."""

    def lacking(self) -> str:
        """A public sentence on what it is still waiting for, or nothing."""


#: Runs a child that has been checked. The argument says whether to log its failure, which nobody will then raise.
PlannedChild = Callable[[bool], Awaitable[Outcome]]


class Host(FoldSource, Protocol):
    """One agent in one run. `Context` has checked the arguments, the thread and the invocation."""

    agent: Agent
    #: For each class that the agent may emit, something with a `codec` that `emit` takes.
    outlets: Mapping[type, Any]
    memo: Memo | None
    thread: int
    max_event_bytes: float
    #: The run has ended, so emits are ignored.
    closed: bool

    @property
    def active(self) -> object:
        """The context of the invocation in progress."""

    @property
    def attempt(self) -> int: ...

    @property
    def principal(self) -> Principal | None: ...

    @property
    def limits(self) -> Limits: ...

    @property
    def resources(self) -> Resources: ...

    @property
    def history(self) -> History:
        """As it is now, even in a rerun."""

    @property
    def repeatable_history(self) -> History:
        """In a rerun, each read gives what it gave before."""

    @property
    def will_resume(self) -> bool: ...

    def current_scope(self) -> Scope: ...

    def check_may_work(self) -> None:
        """Raise if the run is going on elsewhere, where a step would be taken a second time."""

    def diverge(self, how: str) -> DivergedError:
        """Fail the run, and return the error to raise."""

    def sleep(self, seconds: float) -> Awaitable[None]: ...

    def ask(self, outlet: Any, draft: Draft, answers: dict[str, EventSpec], of: str | None) -> Question[Any]: ...

    @property
    def speaker(self) -> str:
        """Who an error message should name."""

    @property
    def tool_outlets(self) -> Mapping[type, Any]:
        """`outlets`, with those of the agent's tools."""

    @property
    def trace(self) -> RunTrace | None: ...

    @property
    def peers(self) -> Iterable[Agent]:
        """The agents of the network."""

    def hears(self, event: StoredEvent) -> bool:
        """Whether this event of the run's history was one of the agent's triggers."""

    def log(self, what: str, error: BaseException | None = None) -> None: ...

    def plan_children(
        self, payloads: Iterable[object], context_id: str | None, limits: Mapping[str, Any]
    ) -> Awaitable[list[PlannedChild]]:
        """Check some child runs without starting any."""

    def emit(self, outlet: Any, draft: Draft) -> None: ...

    def send(self, outlet: Any, draft: Draft) -> Awaitable[object] | None:
        """Publish when there is room. Return what to await, if anything."""

    def request(self, outlet: Any, draft: Draft, expectation: Expectation) -> Awaitable[Envelope[Any]]:
        """Publish a request, and wait for the reply."""

    def emit_at_end(self, outlet: Any, draft: Draft) -> None: ...

    def ignore_emit(self, event_type: object) -> None:
        """An emit came after the run's end."""

    def refuse(self, error: EmitValidationError) -> None: ...

    def flush(self) -> Awaitable[None]: ...

    def complete(self) -> None: ...

    def fail(self, error: Exception) -> None: ...

    def report_usage(self, figures: Mapping[str, Any], model: str | None) -> None: ...
