"""What the parts of a run are given in place of the run."""

from collections.abc import Callable
from typing import Protocol

import msgspec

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
from .idle import IdleTimer, Spawn
from .questions import Questions
from .readers import RunReaders
from .replies import Replies
from .state import Phase, RunState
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


class Admit(Protocol):
    def __call__(self, route: Route, draft: Draft, stamp: Meta, by: Binding | None, was_sent: bool = False) -> int: ...


class UsageNotes(Protocol):
    def note_usage(self, usage: Usage, *, is_own: bool) -> None: ...


class RunParts(msgspec.Struct, frozen=True, eq=False):
    """What a run's mailboxes, invocations and hooks get in place of the run: its other parts, and a few callbacks."""

    env: RunEnvironment
    spec: RunSpec
    state: RunState
    trace: RunTrace | None
    #: None if the store never waits.
    writer: Writer | None
    claim: UsageNotes | None
    replies: Replies
    line: Line
    readers: RunReaders
    idle: IdleTimer
    admit: Admit
    end: Callable[[Ending, Binding | None], bool]
    spawn: Spawn
    new_child: Callable[[RunSpec, Prepared], ChildRun]
    #: Makes them, and the run's `Waiting`, the first time that it is called.
    questions: Callable[[], Questions]

    def rouse(self) -> None:
        if self.state.phase is Phase.WAITING:
            self.questions().waiting.rouse()

    async def awake(self) -> None:
        """Not a checkpoint unless the run is waiting."""
        if self.state.phase is Phase.WAITING:
            await self.questions().waiting.awake()
