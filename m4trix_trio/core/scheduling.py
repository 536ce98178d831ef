"""Small tools for working with Trio's scheduler."""

import math
import time
from collections.abc import Awaitable, Callable
from types import TracebackType
from typing import Any

import trio
from trio.lowlevel import (
    Abort,
    Task,
    cancel_shielded_checkpoint,
    checkpoint,
    current_task,
    reschedule,
    wait_task_rescheduled,
)

TURN_EVENTS = 64
TURN_SECONDS = 0.001


class Alarm:
    """Where one task sleeps until it is rung: a `trio.Event` that can be used again, at a third of the cost.

    `sleeper` turns None in the very call that rings or cancels the task, before the task runs.
    """

    __slots__ = ("_on_cancel", "sleeper")

    def __init__(self) -> None:
        self.sleeper: Task | None = None
        self._on_cancel: Callable[[], None] | None = None

    def wait(self, on_cancel: Callable[[], None] | None = None) -> Awaitable[None]:
        """`on_cancel` is called from inside Trio's cancellation, so it must not start a task."""
        self.sleeper = current_task()
        self._on_cancel = on_cancel
        return wait_task_rescheduled(self)  # noqa: ASYNC105  The caller awaits it, which saves a frame.

    def ring(self) -> None:
        if (task := self.sleeper) is not None:
            self.sleeper = self._on_cancel = None
            reschedule(task)

    def __call__(self, _: object) -> Abort:
        """Trio calls this to cancel the wait. A bound method would be one more object for each sleeping task."""
        on_cancel, self.sleeper, self._on_cancel = self._on_cancel, None, None
        if on_cancel is not None:
            on_cancel()
        return Abort.SUCCEEDED


class Wakeup:
    """Tells one task that there is something to look at, even if that task is busy just then."""

    def __init__(self) -> None:
        self._event = trio.Event()

    def set(self) -> None:
        self._event.set()

    async def wait(self, seconds: float = math.inf) -> bool:
        """Return True once it has been set since the last wait returned, or False after this long."""
        with trio.move_on_after(seconds):
            await self._event.wait()
        was_set, self._event = self._event.is_set(), trio.Event()
        return was_set


def pacing_clock() -> Callable[[], float]:
    """A clock that runs as Trio's does. The default one is `perf_counter` plus a constant, at twice the cost."""
    clock = trio.lowlevel.current_clock()
    return time.perf_counter if type(clock).__name__ == "SystemClock" else clock.current_time


class Pacer:
    """Says when a loop that has not had to wait must give other tasks a turn."""

    __slots__ = ("_clock", "_left", "_until")

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.restart()

    def restart(self) -> None:
        self._left = TURN_EVENTS
        self._until = self._clock() + TURN_SECONDS

    def due(self) -> bool:
        """Count one event."""
        self._left = left = self._left - 1
        clock = self._clock
        if left > 0 and clock() < self._until:  # noqa: SIM103  CPython is quicker to branch than to make a bool.
            return False
        return True

    async def pause(self) -> None:
        await checkpoint()
        self.restart()

    async def pause_shielded(self) -> None:
        """For a caller whose work is done, and must not look cancelled."""
        await cancel_shielded_checkpoint()
        self.restart()


class EndOfTurn(trio.abc.Instrument):
    """Calls back once, when every task of this turn of the scheduler has run, and before any runs again."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        trio.lowlevel.add_instrument(self)

    def before_io_wait(self, timeout: float) -> None:
        trio.lowlevel.remove_instrument(self)
        self._callback()


class Ungrouped:
    """Around one of our nurseries: a lone exception comes out as itself, and so does a cancellation.

    Its methods are static, so that an open block keeps no bound method.
    """

    __slots__ = ()

    @staticmethod
    def __enter__() -> None:
        pass

    @staticmethod
    def __exit__(kind: object, group: BaseException | None, traceback: TracebackType | None) -> None:
        if not isinstance(group, BaseExceptionGroup):
            return
        errors = [error for error in group.exceptions if not _is_cancellation(error)]
        if len(errors) > 1:
            return
        lone: BaseException = errors[0] if errors else group
        while not errors and isinstance(lone, BaseExceptionGroup):
            lone = lone.exceptions[0]
        context = lone.__context__
        try:
            raise lone
        finally:
            lone.__context__ = context
            del lone, errors, group, traceback


ungrouped = Ungrouped()


def _is_cancellation(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_cancellation, error.exceptions))
    return isinstance(error, trio.Cancelled)


class ReusedShield:
    """A shield with a deadline, for one call after another in one task.

    Entering and leaving a cancel scope is an eighth of what a stored run costs, and moving a deadline much less. So the
    scope stays entered between the `with` blocks, until one fails or `close` is called. Whatever the task awaits
    between them must be shielded too.
    """

    __slots__ = ("_scope",)

    def __init__(self) -> None:
        self._scope: trio.CancelScope | None = None

    def until(self, deadline: float) -> "ReusedShield":
        """Use the result in `with`. At the deadline the block is left, as that of a cancel scope is."""
        if self._scope is None or self._scope.cancel_called:
            self.close()
            self._scope = trio.CancelScope(deadline=deadline, shield=True).__enter__()
        else:
            self._scope.deadline = deadline
        return self

    def close(self, *raised: Any) -> bool:
        scope, self._scope = self._scope, None
        return scope is not None and bool(scope.__exit__(*raised or (None, None, None)))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *raised: Any) -> bool:
        return raised[0] is not None and self.close(*raised)
