"""What the parts of a run are given, and where recovery plugs in. A run without recovery has none of these hooks."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol

import msgspec

from ...agents.agent import Logic
from ...core.codec import Draft
from ...core.envelope import Envelope, Meta
from ...core.outcome import Outcome
from ...core.usage import Usage
from ...observe.observer import RunTrace
from ...wiring.routes import Route
from ...wiring.setup import Binding
from .backpressure import Line
from .children import Caller
from .deadlocks import Waiter
from .endings import Ending
from .environment import Prepared, RunEnvironment, RunSpec
from .idle import IdleTimer, Spawn
from .logs import RunLog
from .readers import RunReaders
from .replies import Exchange, Replies, Request
from .state import RunState
from .writer import Writer


class ChildRun(Protocol):
    """A run, as the invocation that waits for it sees it."""

    async def run_as_child(self) -> None: ...

    def result(self) -> Outcome: ...

    def log_failure(self) -> None: ...

    def agents(self) -> list[Waiter]: ...


class Admit(Protocol):
    def __call__(self, route: Route, draft: Draft, stamp: Meta, by: Binding | None, was_sent: bool = False) -> int: ...


class RunParts(msgspec.Struct, frozen=True, eq=False):
    """What a run's mailboxes, invocations and hooks get in place of the run: its other parts, and a few callbacks."""

    env: RunEnvironment
    spec: RunSpec
    state: RunState
    trace: RunTrace | None
    #: None if the store never waits.
    writer: Writer | None
    replies: Replies
    line: Line
    readers: RunReaders
    idle: IdleTimer
    admit: Admit
    end: Callable[[Ending, Binding | None], bool]
    spawn: Spawn
    new_run: Callable[[RunEnvironment, RunSpec, Prepared], ChildRun]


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
        """The callbacks are the run's own methods of these names."""

    def hooks_for(self, binding: Binding, parts: RunParts) -> InvocationHooks: ...

    def mark_progress(self) -> object:
        """Make `has_progress` true, so that the next write has the run's state as it is then."""

    def close(self) -> None:
        """The run has finished."""
