"""An agent's `concurrency` cap: first come, first served, over all planes of a network (G3).

A network outlives each `trio.run` and may serve several threads, so a cap cannot be a Trio semaphore. It holds a Trio
object only while that object's task is waiting. A permit passes straight to the next in line, so none is free while
anyone waits.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress

import trio

from .deadlocks import AgentNode


class ConcurrencyCap:
    def __init__(self, permits: float) -> None:
        self._permits = permits
        self._lock = threading.Lock()
        self._holders: dict[AgentNode, None] = {}
        self._line: OrderedDict[AgentNode, tuple[trio.Event, trio.lowlevel.TrioToken]] = OrderedDict()

    @property
    def is_full(self) -> bool:
        return len(self._holders) >= self._permits

    def blockers_of(self, agent: AgentNode) -> list[AgentNode]:
        with self._lock:
            return list(self._holders) if agent in self._line else []

    @trio.lowlevel.enable_ki_protection
    async def acquire(self, agent: AgentNode, on_waiting: Callable[[AgentNode], None]) -> None:
        """Not a checkpoint when a permit is free. Cancelled, it holds no permit."""
        with self._lock:
            if not self.is_full:
                self._holders[agent] = None
                return
            self._line[agent] = (turn := trio.Event()), trio.lowlevel.current_trio_token()
        try:
            on_waiting(agent)
            await turn.wait()
        except BaseException:
            with self._lock:
                was_granted = self._line.pop(agent, None) is None
            if was_granted:
                self.release(agent)
            raise

    @trio.lowlevel.enable_ki_protection
    def release(self, agent: AgentNode) -> None:
        with self._lock:
            del self._holders[agent]
            if not self._line:
                return
            successor, (turn, token) = self._line.popitem(last=False)
            self._holders[successor] = None
        if token is trio.lowlevel.current_trio_token():
            turn.set()
        else:
            with suppress(trio.RunFinishedError):  # the successor was cancelled meanwhile, and passed the permit on
                token.run_sync_soon(turn.set)
