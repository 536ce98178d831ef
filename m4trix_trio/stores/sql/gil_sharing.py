"""Letting a store's threads run beside a Trio loop that is never idle."""

import time

import trio

#: The loop runs this long, and then pauses for at most as long, and only while other threads use the time.
TURN_SECONDS = 0.001
_STEP_SECONDS = 0.00005

_SHARED = trio.lowlevel.RunVar["GilSharing"]("gil_sharing")


class GilSharing(trio.abc.Instrument):
    """Pauses a busy Trio loop now and then, so that a store's threads get the interpreter's lock.

    CPython takes the lock from a thread only once that thread has held it for 5 ms on end. A busy loop releases it at
    every poll and takes it straight back, so that never happens. A thread that needs it for each row hardly advances.
    """

    def __init__(self) -> None:
        self._calls = 0
        self._due = 0.0
        self._is_installed = False

    @classmethod
    def shared(cls) -> "GilSharing":
        """One for each loop. With two, each would count the other's pause as time that the loop had run."""
        _SHARED.set(gil_sharing := _SHARED.get(cls()))
        return gil_sharing

    def begin_call(self) -> None:
        """The loop pauses only while some call is under way in a thread."""
        self._calls += 1
        if self._calls == 1:
            self._due = time.perf_counter() + TURN_SECONDS
        if not self._is_installed:
            self._is_installed = True
            trio.lowlevel.add_instrument(self)

    def end_call(self) -> None:
        self._calls -= 1

    def before_io_wait(self, timeout: float) -> None:
        """It outstays the last call until the loop sleeps or its turn is over, since installing it again is slow."""
        if not self._calls and (timeout or time.perf_counter() >= self._due):
            self._is_installed = False
            trio.lowlevel.remove_instrument(self)
        if not self._calls or timeout or (now := time.perf_counter()) < self._due:
            return
        others = _others_seconds()
        while time.perf_counter() < now + TURN_SECONDS:
            time.sleep(_STEP_SECONDS)
            before, others = others, _others_seconds()
            if others - before < _STEP_SECONDS / 2:
                break
        self._due = time.perf_counter() + TURN_SECONDS


def _others_seconds() -> float:
    return time.process_time() - time.thread_time()
