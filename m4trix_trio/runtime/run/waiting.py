"""When a run waits, what that frees, and how it wakes (G27).

A run waits while each of its invocations is in `ctx.sleep`, in `question.wait`, or awaiting a child or a reply that is.

What must stay true:

- While it waits, `max_duration` stands still. If it waits for a question, it does not hold its context's turn.
- No agent goes on, and no event is admitted from outside, until the run has its turn again and its parent is awake.
- A run that has queued for its turn does not give it up again before whoever woke it has acted.
- It is unloaded only if the store has all that a rerun needs to come back to the same waits.

Trio does not say when a task exits, so a run that has a wait but is still at work looks again now and then.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import NamedTuple, Protocol

import trio
from trio.lowlevel import Task

from ...core.scheduling import Wakeup
from ...core.tasks import is_held_up
from ...wiring.setup import Binding
from .environment import RunEnvironment
from .idle import Spawn
from .replies import Replies
from .resting import Resting
from .state import Phase, RunState
from .writer import Writer

#: The first look again comes after this long, and later ones after a tenth of the time since the last change.
FIRST_LOOK_SECONDS = 0.001


class Wait(NamedTuple):
    #: How many nurseries its task had open before.
    depth: int
    deadline: float = math.inf
    is_question: bool = False
    #: A cancel scope of the agent's own will end it, and a rerun would not keep that deadline.
    has_own_timeout: bool = False
    #: For a wait on a child run, gives that run's own `Waiting`, if it has one.
    child: Callable[[], Waiting | None] | None = None
    answered: trio.Event | None = None

    @property
    def is_answered(self) -> bool:
        """Then the wait is over, though its task may not have run yet."""
        return self.answered is not None and self.answered.is_set()


class Work(NamedTuple):
    """What a mailbox that has an event is doing."""

    #: None until the agent is invoked.
    task: Task | None
    children: Mapping[Task, Wait]
    can_run_again: bool


class AgentAtWork(Protocol):
    def work(self) -> Work | None:
        """None if it is idle."""


class Waiting:
    """Only a run that has slept or asked has one, and the ancestors of such a run."""

    def __init__(
        self,
        env: RunEnvironment,
        state: RunState,
        agents: Mapping[Binding, AgentAtWork],
        replies: Replies,
        writer: Writer | None,
        spawn: Spawn,
        parent: Waiting | None,
        resting: Resting,
    ) -> None:
        self._env, self._state, self._agents, self._replies = env, state, agents, replies
        self._writer, self._spawn, self._parent, self._resting = writer, spawn, parent, resting
        self._waits: dict[Task, Wait] = {}
        self._changed = Wakeup()
        self._woken = trio.lowlevel.ParkingLot()
        self._scopes: set[trio.CancelScope] = set()
        #: How many tasks have something to do once the run is awake.
        self._wakers = 0
        self._is_watching = self._is_waking = self._has_question = self._is_pinned = False

    @property
    def is_asleep(self) -> bool:
        return self._state.phase is Phase.WAITING and not self._is_waking

    async def wait(self, task: Task, deadline: float, answered: trio.Event | None) -> None:
        """Return at the deadline or once the event is set, with the run awake. `task` is the one that this holds up."""
        has_own_timeout = trio.current_effective_deadline() < self._deadline_of_family()
        depth = len(task.child_nurseries)
        self._waits[task] = Wait(depth, deadline, answered is not None, has_own_timeout, answered=answered)
        self.look_again()
        try:
            with trio.move_on_at(deadline):
                await (trio.Event() if answered is None else answered).wait()
        finally:
            self._waits.pop(task, None)
            self.rouse()
        await self.awake()

    def look_again(self) -> None:
        """Some work may have finished."""
        self._changed.set()
        if not self._is_watching and self._state.is_open and (self._waits or self._children()):
            self._is_watching = True
            self.start(self._watch, "m4trix waiting")

    def pin(self) -> None:
        """Keep the run in memory from now on."""
        self._is_pinned = True

    def begin_asleep(self, has_given_up_turn: bool) -> None:
        """For a run that is restored as it was waiting."""
        self._has_question = has_given_up_turn
        self._resting.begin(self._env.clock(), has_given_up_turn)
        self.rouse()

    def rouse(self) -> None:
        if self.is_asleep:
            if self._has_question or (self._parent is not None and self._parent._state.phase is Phase.WAITING):
                self._is_waking = True
                self.start(self._wake, "m4trix waking")
            else:
                self._resting.end()
            self.look_again()

    async def awake(self) -> None:
        """Return once the run is not waiting. Not a checkpoint if that takes no time."""
        self._wakers += 1
        try:
            while self._state.phase is Phase.WAITING:
                self.rouse()
                if self._is_waking:
                    await self._woken.park()
        finally:
            self._wakers -= 1
            self._changed.set()

    def when_awake(self, act: Callable[[], None], name: str) -> None:
        """Wake the run, and keep it from waiting again until `act` has been called in a task of this name."""

        async def wake_and_act() -> None:
            await self.awake()
            self._wakers -= 1
            act()

        self._wakers += 1
        self.rouse()
        self.start(wake_and_act, name)

    def start(self, function: Callable[[], Awaitable[None]], name: str) -> None:
        """Start a task that is cancelled when the run stops."""
        self._scopes.add(scope := trio.CancelScope())
        self._spawn(partial(self._in_scope, scope, function), name)

    def close(self) -> None:
        for scope in self._scopes:
            scope.cancel()
        self._woken.unpark_all()

    async def _in_scope(self, scope: trio.CancelScope, function: Callable[[], Awaitable[None]]) -> None:
        with scope:
            await function()
        self._scopes.remove(scope)

    async def _wake(self) -> None:
        if self._parent is not None:
            await self._parent.awake()
        if self._has_question:
            await self._resting.regain_turn()
        self._is_waking = self._has_question = False
        self._resting.end()
        self._woken.unpark_all()
        self.look_again()

    async def _watch(self) -> None:
        changed_at = asleep_since = self._env.clock()
        while self._waits or self._children():
            if self._state.phase is Phase.OPEN and not self._wakers and (waits := self._all_waits()):
                self._has_question = any(each.is_question for each in waits)
                self._resting.begin(min(each.deadline for each in waits), self._has_question)
                asleep_since = self._env.clock()
                if self._parent is not None:
                    self._parent.look_again()
            pause = max((self._env.clock() - changed_at) / 10, FIRST_LOOK_SECONDS)
            if self.is_asleep and self._resting.unload is not None:
                left = 0 if self._env.runs.is_closing else asleep_since + self._env.unload_after - self._env.clock()
                if left <= 0 and self._can_unload():
                    self._resting.unload()
                pause = left if left > 0 else pause
            elif self._state.phase is Phase.WAITING:
                pause = math.inf
            if await self._changed.wait(pause):
                changed_at = self._env.clock()
        self._is_watching = False

    def _all_waits(self) -> list[Wait]:
        """What each invocation is waiting for, or nothing if any is at work."""
        working = self._working()
        waits = {task: wait for task, wait in self._waits.items() if not wait.is_answered}
        for _, children, _ in working:
            for task, wait in children.items():
                if (child := wait.child and wait.child()) and child.is_asleep:
                    waits[task] = wait._replace(is_question=child._has_question)
        if not waits:
            return []
        waits |= {task: Wait(len(task.child_nurseries), at) for task, at in self._replies.held_up_by_agents()}

        def depth(task: Task) -> int | None:
            return waits[task].depth if task in waits else None

        return list(waits.values()) if all(task and is_held_up(task, depth) for task, _, _ in working) else []

    def _working(self) -> list[Work]:
        return [work for agent in self._agents.values() if (work := agent.work()) is not None]

    def _children(self) -> list[Waiting]:
        waits = (wait for work in self._working() for wait in work.children.values())
        return [child for wait in waits if (child := wait.child and wait.child())]

    def _can_unload(self) -> bool:
        can_run_again = all(work.can_run_again for work in self._working())
        is_stored = self._writer is not None and self._writer.is_idle and not self._replies.has_outsiders
        is_free = not self._is_pinned and not any(wait.has_own_timeout for wait in self._waits.values())
        return can_run_again and is_stored and is_free and all(child._can_unload() for child in self._children())

    def _deadline_of_family(self) -> float:
        return min(self._state.deadline, math.inf if self._parent is None else self._parent._deadline_of_family())
