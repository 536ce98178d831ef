"""Keeps a busy Trio loop from starving the threads of a store.

CPython takes the interpreter from a thread only once it has held it for 5 ms on end. A busy loop lets go at every poll
and takes it straight back, so that never happens. A thread that must win it again for each row hardly advances.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import trio

#: The loop runs this long, and then stands back for at most as long, and only while other threads use the time.
TURN_SECONDS = 0.001
_STEP_SECONDS = 0.00005


_SHARED = trio.lowlevel.RunVar["Courtesy"]("courtesy")


class Courtesy(trio.abc.Instrument):
    def __init__(self) -> None:
        self._calls = 0
        self._due = 0.0

    @classmethod
    def shared(cls) -> "Courtesy":
        """One for each loop. With two, the pause of one would use up the loop's turn in the eyes of the other."""
        _SHARED.set(courtesy := _SHARED.get(cls()))
        return courtesy

    @contextmanager
    def extended(self) -> Iterator[None]:
        """Around a wait for a thread."""
        self._calls += 1
        if self._calls == 1:
            self._due = time.perf_counter() + TURN_SECONDS
            trio.lowlevel.add_instrument(self)
        try:
            yield
        finally:
            self._calls -= 1
            if not self._calls:
                trio.lowlevel.remove_instrument(self)

    def before_io_wait(self, timeout: float) -> None:
        if timeout or (now := time.perf_counter()) < self._due:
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
