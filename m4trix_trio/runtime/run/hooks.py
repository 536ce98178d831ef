"""Where a SQL store's claims and recovery plug in. A run on any other store has none of these hooks."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol

import msgspec

from ...agents.agent import Logic
from ...core.codec import Draft
from ...core.envelope import Envelope
from ...core.outcome import Outcome
from ...core.usage import Usage
from ...wiring.routes import Route
from ...wiring.setup import Binding
from .children import Caller
from .environment import Prepared, RunSpec
from .logs import Retry, RunLog
from .parts import ChildRun, RunParts
from .replies import Exchange, Request
from .state import RunState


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


#: Makes a child's spec from its context id and run id.
NewSpec = Callable[[str | None, str | None], RunSpec]
#: Gives the run for a child, or the outcome of one that an earlier attempt has finished.
FindChild = Callable[[Caller, NewSpec], Awaitable[ChildRun | Outcome]]


class InvocationHooks(Protocol):
    """Sees what one agent does in one run, and tells which of it repeats an earlier attempt."""

    @property
    def attempt(self) -> int: ...

    def wrap(self, logic: Logic) -> Logic: ...

    def on_finished(self, trigger: Envelope[Any]) -> None: ...

    def is_repeated_emit(self, route: Route, draft: Draft, request: Request | None) -> bool: ...

    def is_repeated_checkpoint(self, name: str) -> bool: ...

    def is_repeated_usage(self, usage: Usage) -> bool: ...

    def new_part_of_child_usage(self, usage: Usage) -> Usage: ...

    def plan_child(self, start: Prepared, context_id: str | None) -> FindChild | None: ...


class RunClaim(RunLog, Protocol):
    """The log of a run that other planes know of. It stores who owns the run, and its progress, beside its events."""

    #: Whether another plane can go on with the run.
    can_recover: bool
    #: Whether the store has it in its context's line, and whether it is first there.
    is_in_line: bool
    has_turn: bool
    has_stored_end: bool

    def attach(self, state: RunState, stop: Callable[[str], None], lose: Callable[[Exception], None]) -> None:
        """The callbacks are the run's `hand_over_or_cancel` and `on_takeover`."""

    def for_child(self, spec: RunSpec) -> "RunClaim": ...

    def hooks_for(self, binding: Binding, parts: RunParts) -> InvocationHooks | None: ...

    async def join_line(self, on_busy: str, retry: Retry) -> Exception | None: ...

    async def withdraw(self, retry: Retry) -> None:
        """Leave no trace of a run that never started."""

    def mark_progress(self) -> object:
        """Make `has_unsaved_progress` true, so that the next write has the run's state as it is then."""

    def close(self) -> None:
        """The run has finished."""
