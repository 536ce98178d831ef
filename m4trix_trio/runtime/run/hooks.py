"""Where recovery plugs in. A run without recovery has none of these hooks."""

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
from .logs import RunLog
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


class Recovery(RunLog, Protocol):
    """The log of a run that another plane can go on with. It stores the run's progress beside its events."""

    def attach(self, state: RunState, stop: Callable[[str], None], lose: Callable[[], None]) -> None:
        """The callbacks are the run's `hand_over_or_cancel` and `on_takeover`."""

    def hooks_for(self, binding: Binding, parts: RunParts) -> InvocationHooks: ...

    def mark_progress(self) -> object:
        """Make `has_unsaved_progress` true, so that the next write has the run's state as it is then."""

    def close(self) -> None:
        """The run has finished."""
