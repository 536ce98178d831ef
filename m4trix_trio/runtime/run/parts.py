"""What the parts of a run may use of the run."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from ...core.codec import Draft
from ...core.envelope import Meta
from ...core.outcome import Outcome
from ...core.usage import Usage
from ...observe.observer import RunTrace
from ...wiring.routes import Route
from ...wiring.setup import Binding
from .backpressure import Line
from .deadlocks import AgentNode
from .endings import Ending
from .environment import Prepared, RunEnvironment, RunSpec
from .idle import IdleTimer
from .questions import Questions
from .readers import RunReaders
from .replies import Replies
from .state import RunState
from .waiting import Waiting
from .writer import Writer


class ChildRun(Protocol):
    """A run, as the invocation that waits for it sees it."""

    outcome: Outcome | None

    def waiting(self) -> Waiting | None: ...

    async def run_as_child(self) -> None: ...

    def result(self) -> Outcome: ...

    def log_failure(self) -> None: ...

    def agents(self) -> list[AgentNode]: ...


class UsageNotes(Protocol):
    def note_usage(self, usage: Usage, *, is_own: bool) -> None: ...


class RunParts(Protocol):
    """A run, as its mailboxes, invocations and hooks see it: its other parts, and a few of its methods."""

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

    @property
    def claim(self) -> UsageNotes | None: ...

    def admit(self, route: Route, draft: Draft, stamp: Meta, by: Binding | None, was_sent: bool = False) -> int: ...

    def end(self, ending: Ending, by: Binding | None) -> bool: ...

    def spawn(self, function: Callable[[], Awaitable[None]], name: str) -> None: ...

    def new_child(self, spec: RunSpec, start: Prepared) -> ChildRun: ...

    def questions(self) -> Questions:
        """Makes them, and the run's `Waiting`, the first time that it is called."""

    def rouse(self) -> None:
        """Begin to wake the run, if it is waiting."""

    async def awake(self) -> None:
        """Return once the run is not waiting. Not a checkpoint unless it is."""
