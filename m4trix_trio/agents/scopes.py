"""Scopes, and the effects that an agent has in them.

An effect is something that an agent does and that a recovering plane remembers. A scope is an invocation, or one try of
a step or a tool call. Within its scope an effect is known by its kind, its name, its input, and how many equal ones
came before it. Its key follows from those, so it is the same in every attempt. Without recovery there is no log, and
every effect is new.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import trio
from trio.lowlevel import Task, current_task

from ..core.envelope import Envelope
from ..core.errors import InvocationError
from ..core.scheduling import EndOfTurn
from ..core.tasks import start_order

#: An "attempt" is no effect. It marks in the log where a rerun began, for those who read it.
Kind = Literal[
    "emit", "request", "question", "wait", "sleep", "step", "tool", "child", "compaction", "read", "usage", "attempt"
]
#: How an effect ended. After "retried" or "cancelled" it has no outcome, and a rerun does it again.
State = Literal["succeeded", "failed", "retried", "cancelled"]
#: Gives a stored input as today's classes would write it.
Normalize = Callable[[bytes], bytes]
#: The position of an outcome of this attempt is this plus the number of its note, and so is after all stored ones.
NEW_POSITIONS = 2**80


class Outcome(NamedTuple):
    state: State
    #: JSON.
    value: bytes
    #: Its place among the stored outcomes of the run.
    position: int


class Past(NamedTuple):
    """What earlier attempts stored of an effect."""

    key: str
    #: On Trio's clock.
    deadline: float = math.inf
    #: The place of the event that it published, if any.
    event: int = 0
    retries: int = 0
    cancellations: int = 0
    outcome: Outcome | None = None


class EffectLog(Protocol):
    """The effects of one invocation that can be run again."""

    def recall(self, effect: Effect, normalize: Normalize | None) -> Past | None:
        """Raises `DivergedError` if the effect contradicts what is stored."""

    def record(self, effect: Effect, event: int) -> None: ...

    def record_end(self, effect: Effect, state: State, value: bytes) -> int:
        """Return the number of its note."""

    async def before_doing(self, effect: Effect) -> None:
        """If it is new, wait until the scope's other tasks have repeated what is stored, which shows that it is."""

    def when_sure(self, scope: Scope, act: Callable[[], object]) -> None:
        """The same, for what cannot wait: call `act` then."""

    async def in_stored_order(self, scope: Scope, position: int, note: int = 0) -> None:
        """Return after other tasks have been given the earlier outcomes, and once this note is stored."""

    async def stored(self, but: Effect | None = None) -> None:
        """Wait until the store has all that was recorded, but perhaps for the beginning of this effect."""

    def close_scope(self, scope: Scope, has_returned: bool) -> None: ...


_CURRENT: ContextVar[Scope | None] = ContextVar("m4trix_scope", default=None)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def invocation_key(trigger: Envelope[Any], agent_id: str) -> str:
    return hashlib.sha256(f"{trigger.event_id} {agent_id}".encode()).hexdigest()[:32]


class Scope:
    def __init__(
        self, key: str, task: Task, log: EffectLog | None, effect: Effect | None = None, number: int = 0
    ) -> None:
        """For a step or a tool call, `number` counts its earlier tries."""
        #: Its idempotency key, which all its tries share.
        self.key = key
        #: Tells it from the other scopes of its invocation.
        self.id = "" if effect is None else f"{effect.id}/{number}"
        self.task = task
        self.log = log
        self.parent: Scope | None = None if effect is None else effect.scope
        self.is_closed = False
        self._nurseries = 0 if effect is None else len(task.child_nurseries)
        self._in_thread = False
        self._timer: trio.CancelScope | None = None
        self._pauses, self._time_left = 0, math.inf
        self._counts: dict[str, int] = {}
        self._first_tasks: dict[str, Task] = {}
        self._arrivals: dict[str, dict[Task, int]] = {}
        #: For each task that the scope has started, the key of its last effect that a rerun must repeat.
        self._last_keys: WeakKeyDictionary[Task, str] | None = None
        self._on_close: dict[Callable[[], None], None] = {}

    def innermost(self) -> Scope:
        """For an invocation's scope: the one that the calling task is in. A child run inherits that of its caller."""
        chain = list(scope.and_ancestors()) if (scope := _CURRENT.get()) else [self]
        return next((each for each in chain if not each.is_closed), self) if chain[-1] is self else self

    def and_ancestors(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    @property
    def is_own_task(self) -> bool:
        return self._in_thread or current_task() is self.task

    @property
    def is_sequential(self) -> bool:
        """Whether the calling task is the scope's own and has started no others, so that its effects have one order."""
        return self._in_thread or (current_task() is self.task and len(self.task.child_nurseries) <= self._nurseries)

    @property
    def waiting_task(self) -> Task:
        """The task that is held up if the caller waits. For a worker thread, that is the task that awaits it."""
        return next((each.task for each in reversed(list(self.and_ancestors())) if each._in_thread), current_task())

    @contextmanager
    def entered(self, timer: trio.CancelScope | None = None, *, in_thread: bool = False) -> Iterator[Scope]:
        self._timer, self._in_thread, token, has_returned = timer, in_thread, _CURRENT.set(self), False
        try:
            yield self
            has_returned = True
        finally:
            _CURRENT.reset(token)
            self.close(has_returned)

    def make_current(self) -> None:
        """For a call from a thread that did not inherit the context variables."""
        if _CURRENT.get() is None:
            _CURRENT.set(self)

    def back_in_trio(self) -> None:
        self._in_thread = False

    def on_close(self, callback: Callable[[], None]) -> None:
        self._on_close[callback] = None

    def close(self, has_returned: bool) -> None:
        self.is_closed = True
        for callback in self._on_close:
            callback()
        if self.log is not None:
            self.log.close_scope(self, has_returned)

    @contextmanager
    def timeouts_paused(self) -> Iterator[None]:
        """A step's timeout is for its work, and not for its sleeps and questions."""
        timed = [(each, each._timer) for each in self.and_ancestors() if each._timer is not None]
        for each, timer in timed:
            if not each._pauses:
                each._time_left, timer.deadline = timer.deadline - trio.current_time(), math.inf
            each._pauses += 1
        try:
            yield
        finally:
            for each, timer in timed:
                each._pauses -= 1
                if not each._pauses:
                    timer.deadline = trio.current_time() + each._time_left

    # Telling effects apart

    def effect(
        self,
        kind: Kind,
        name: str,
        input: bytes = b"null",
        normalize: Normalize | None = None,
        number: int | None = None,
    ) -> Effect:
        """The next such effect, with what is stored of it. It is not recorded yet."""
        identity = digest(kind, name, input)
        number = self._next_number(identity) if number is None else number
        is_twin = False
        if kind in ("step", "request", "question"):
            task = self.task if self.is_own_task else current_task()
            is_twin = self._first_tasks.setdefault(identity, task) is not task
            if kind == "step" and number and (is_twin or task is not self.task):
                raise InvocationError(
                    f'The step "{name}" is taken more than once, and by a task that the agent has started, so a rerun '
                    f'could not tell which is which. Give each its own name, as in f"{name} {{index}}".'
                )
        effect = Effect(self, kind, name, input, number, is_twin, normalize)
        if self.log is not None and kind not in ("emit", "read", "usage") and not self.is_own_task:
            self._last_keys = self._last_keys or WeakKeyDictionary()
            self._last_keys[current_task()] = effect.key
        return effect

    async def effect_of_task(self, kind: Literal["read", "sleep"], name: str, input: bytes = b"null") -> Effect:
        """Equal reads and sleeps are common, so those of a task are also known by the effect that it had before."""
        if self.log is None or self.is_own_task:
            return self.effect(kind, name, input)
        last = self._last_keys.get(current_task()) if self._last_keys else None
        name = f"{name} after {last or 'nothing'}"
        return self.effect(kind, name, input, number=await self.number_in_start_order(kind, name, input))

    async def number_in_start_order(self, kind: Kind, name: str, input: bytes) -> int:
        """A checkpoint. Trio shuffles each turn's tasks, so the equal calls of one turn go by `start_order`."""

        def number_all() -> None:
            for each in sorted(self._arrivals.pop(identity), key=start_order):
                together[each] = self._next_number(identity)

        identity, task = digest(kind, name, input), current_task()
        if self.log is None or self.is_own_task:  # with no log, there is no rerun to agree with
            await trio.lowlevel.checkpoint()
            return self._next_number(identity)
        if not (together := self._arrivals.setdefault(identity, {})):
            EndOfTurn(number_all)
        together[task] = -1
        await trio.lowlevel.checkpoint()
        return together[task]

    def _next_number(self, identity: str) -> int:
        self._counts[identity] = (number := self._counts.get(identity, 0)) + 1
        return number


class Effect:
    def __init__(
        self, scope: Scope, kind: Kind, name: str, input: bytes, number: int, is_twin: bool, normalize: Normalize | None
    ) -> None:
        self.scope, self.kind, self.name, self.input, self.number = scope, kind, name, input, number
        #: Whether another task of the scope has had an equal one, which a rerun could not tell from it.
        self.is_twin = is_twin
        self.past = None if scope.log is None else scope.log.recall(self, normalize)
        self.key = self.past.key if self.past and self.past.key else digest(scope.key, kind, name, input, number)
        self.deadline = math.inf if self.past is None else self.past.deadline
        self._end_note = 0

    @property
    def id(self) -> str:
        """Unlike its key, this differs between the tries of the step that it is in."""
        return digest(self.scope.id, self.key)

    def record(self, *, timeout: float = math.inf, event: int = 0) -> None:
        """Note that it has begun, unless an earlier attempt has. `event` is the place of what it publishes next."""
        if self.past is None:
            self.deadline = trio.current_time() + timeout
            if self.scope.log is not None:
                self.scope.log.record(self, event)

    async def stored_outcome(self) -> Outcome | None:
        """What it gave in an earlier attempt. If nothing, this returns once it may be done."""
        if (log := self.scope.log) is None:
            return None
        if self.past is None or self.past.outcome is None:
            await log.before_doing(self)
            return None
        await log.in_stored_order(self.scope, self.past.outcome.position)
        return self.past.outcome

    def end(self, state: State, value: bytes = b"null") -> None:
        if self.scope.log is not None:
            self._end_note = self.scope.log.record_end(self, state, value)

    async def in_order(self, *, once_stored: bool = False) -> None:
        """After `end`: tasks get their outcomes in the order of the log, since that is the order in a rerun."""
        if self.scope.log is not None and (note := self._end_note):
            await self.scope.log.in_stored_order(self.scope, NEW_POSITIONS + note, note if once_stored else 0)

    @contextmanager
    def ending_if_cancelled(self, *unless: type[Exception]) -> Iterator[None]:
        """An effect that its scope gave up on, or that raised, need not be repeated by a rerun."""
        try:
            yield
        except unless:
            raise
        except BaseException:
            self.end("cancelled")
            raise
