"""One agent's queue in one run.

An idle agent is handed its event as `current`, which takes no room. Behind it, durable events wait
in a bounded memory channel, and what the run's own agents emit past the bound waits in the overflow.
Nothing enters the channel while the overflow holds an event, so taking from the channel first keeps
the run's order.

Transient events wait apart, because the oldest may have to give way. Each remembers how many durable
events came before it, and is taken right after the last of those.
"""

from collections import deque
from typing import Any

import trio

from ..core.envelope import Envelope


class _Backlog:
    """Made when an event first has to queue. Most mailboxes never need one."""

    __slots__ = ("in_channel", "overflow", "receive", "send", "taken", "transient")

    def __init__(self, capacity: float) -> None:
        send, receive = trio.open_memory_channel[Envelope[Any]](capacity)
        self.send, self.receive = send.send_nowait, receive.receive_nowait
        self.in_channel = 0
        self.overflow: deque[Envelope[Any]] = deque()
        self.transient: deque[tuple[int, Envelope[Any]]] = deque()
        #: How many durable events have left the backlog.
        self.taken = 0


class Mailbox:
    __slots__ = ("_backlog", "capacity", "current", "queued")

    def __init__(self, capacity: float) -> None:
        self.capacity = capacity
        self.current: Envelope[Any] | None = None
        self.queued = 0
        self._backlog: _Backlog | None = None

    @property
    def full(self) -> bool:
        return self.queued >= self.capacity

    def queue_durable(self, envelope: Envelope[Any]) -> None:
        backlog = self._backlog or self._open()
        self.queued += 1
        if backlog.overflow or backlog.in_channel >= self.capacity:
            backlog.overflow.append(envelope)
        else:
            backlog.send(envelope)
            backlog.in_channel += 1

    def queue_transient(self, envelope: Envelope[Any]) -> bool:
        """Return whether an event was dropped: the oldest transient one, or failing that this one."""
        backlog = self._backlog or self._open()
        backlog.transient.append((backlog.taken + backlog.in_channel + len(backlog.overflow), envelope))
        if self.queued >= self.capacity:
            backlog.transient.popleft()
            return True
        self.queued += 1
        return False

    def advance(self) -> Envelope[Any] | None:
        """Make the next event the current one."""
        backlog = self._backlog
        if backlog is None or not self.queued:
            self.current = None
            return None
        self.queued -= 1
        if backlog.transient and backlog.transient[0][0] <= backlog.taken:
            self.current = envelope = backlog.transient.popleft()[1]
            return envelope
        backlog.taken += 1
        if backlog.in_channel:
            backlog.in_channel -= 1
            self.current = envelope = backlog.receive()
        else:
            self.current = envelope = backlog.overflow.popleft()
        return envelope

    def clear(self) -> None:
        self.current = self._backlog = None
        self.queued = 0

    def _open(self) -> _Backlog:
        self._backlog = _Backlog(self.capacity)
        return self._backlog
