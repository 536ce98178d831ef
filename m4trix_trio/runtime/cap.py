"""An agent's `concurrency` cap: first come, first served, over all planes of a network.

A network outlives each `trio.run` and may serve several threads, so a cap cannot be a Trio
semaphore. It holds a Trio object only while that object's task is waiting. A permit passes
straight to the next in line, so none is free while anyone waits.
"""

import threading
from collections import OrderedDict
from contextlib import suppress

import trio


class Cap:
    def __init__(self, permits: float) -> None:
        self._free = permits
        self._lock = threading.Lock()
        self._line: OrderedDict[trio.Event, trio.lowlevel.TrioToken] = OrderedDict()

    @property
    def full(self) -> bool:
        return not self._free

    @trio.lowlevel.enable_ki_protection
    async def acquire(self) -> None:
        """Not a checkpoint when a permit is free. Cancelled, it holds no permit."""
        with self._lock:
            if self._free:
                self._free -= 1
                return
            turn = trio.Event()
            self._line[turn] = trio.lowlevel.current_trio_token()
        try:
            await turn.wait()
        except BaseException:
            with self._lock:
                was_granted = self._line.pop(turn, None) is None
            if was_granted:
                self.release()
            raise

    @trio.lowlevel.enable_ki_protection
    def release(self) -> None:
        with self._lock:
            if not self._line:
                self._free += 1
                return
            turn, token = self._line.popitem(last=False)
        if token is trio.lowlevel.current_trio_token():
            turn.set()
        else:
            with suppress(trio.RunFinishedError):  # it was cancelled meanwhile, and passed the permit on
                token.run_sync_soon(turn.set)
