"""A timeout that runs only while there is no work."""

import math
from collections.abc import Awaitable, Callable
from typing import Protocol

import trio

#: Starts a named task.
Spawn = Callable[[Callable[[], Awaitable[None]], str], None]


class TimerOwner(Protocol):
    def spawn(self, function: Callable[[], Awaitable[None]], name: str) -> None: ...

    def on_idle_timeout(self) -> None: ...


class IdleTimer:
    """Tells its owner once there has been no work for `seconds`.

    A run may go from busy to idle at every event, and moving a Trio deadline each time would be slow. So this only
    notes the new deadline, and its task, which exists only after the first idle moment, looks again when it wakes.
    """

    __slots__ = ("_clock", "_deadline", "_on_less_work", "_owner", "_seconds", "_watching", "work")

    def __init__(self, seconds: float, clock: Callable[[], float], owner: TimerOwner) -> None:
        #: How many pieces of work are in progress.
        self.work = 0
        self._seconds = seconds
        self._clock = clock
        #: None once the timer is closed.
        self._owner: TimerOwner | None = owner
        self._on_less_work: Callable[[], None] | None = None
        self._deadline = math.inf
        self._watching: trio.CancelScope | None = None

    def report_less_work(self, callback: Callable[[], None]) -> None:
        """Call this whenever a piece of work ends and others remain."""
        self._on_less_work = callback

    def begin_work(self) -> None:
        self.work += 1

    def end_work(self) -> None:
        self.work -= 1
        if not self.work:
            self.restart()
        elif self._on_less_work is not None:
            self._on_less_work()

    def restart(self) -> None:
        if not self.work and self._seconds < math.inf and self._owner is not None:
            self._deadline = self._clock() + self._seconds
            if self._watching is None:
                self._watching = trio.CancelScope()
                self._owner.spawn(self._watch, "m4trix idle timer")

    def close(self) -> None:
        """It lets go of its owner too, so that the two are in no reference cycle."""
        self._owner = self._on_less_work = None
        if self._watching is not None:
            self._watching.cancel()

    async def _watch(self) -> None:
        assert self._watching is not None
        with self._watching:
            while True:
                await trio.sleep_until(self._deadline)
                if self.work or self._clock() >= self._deadline:
                    break
            self._watching = None
            if not self.work and self._owner is not None:
                self._owner.on_idle_timeout()
