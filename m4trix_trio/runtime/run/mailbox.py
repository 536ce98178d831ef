"""One agent's queue in one run, and the task that serves it.

The event that the agent is handling is `current`, and takes no room. Events behind it wait in a bounded memory
channel, and the mailbox is full when that channel is. Closing the channel is what ends an idle task.

A channel alone would give back-pressure to one receiver. The guarantees need three things beyond it:

- A publisher takes room in all of an event's mailboxes at once, and has published nothing if it is cancelled (G6).
  Waiting in one channel's `send` could do neither, so publishers wait in the run's `Line` until no mailbox `is_full`.
- `emit` never waits (G7). When the channel refuses an event, the whole queue moves to an unbounded overflow, and stays
  there until the agent has emptied it.
- A channel cannot drop an item from its middle (G8), so the overflow keeps the droppable events apart.

When the mailbox is full, what becomes of an event depends on how it was published:

    ctx.send                          waits in the `Line`, unless that would be a deadlock (G24)
    run.publish of a durable event    waits in the same `Line`
    ctx.emit of a durable event       goes to the overflow
    any other transient event         replaces the oldest such event in the queue, or else is dropped
"""

from collections import deque
from contextlib import suppress
from typing import Any

import trio
from trio.lowlevel import cancel_shielded_checkpoint

from ...core.envelope import Envelope
from ...core.scheduling import Alarm
from ...observe.observer import RunTrace
from .invocation import InvocationHost
from .parts import RunParts
from .waiting import Work

_EMPTY: deque[Envelope[Any]] = deque(maxlen=0)


class Mailbox:
    """A channel costs more than an invocation, so it is opened only when an event has to queue. Until then, the task
    exits the first time that it runs out of work, since most agents get one event in a run. Later it sleeps instead.
    """

    __slots__ = ("_alarm", "_droppable_overflow", "_has_task", "_in_channel", "_is_receiving", "_is_working",
                 "_overflow", "_parts", "_receiver", "_scope", "_sender", "_stays", "current", "host")  # fmt: skip

    #: The channel's items are an event, and whether it is droppable.
    _receiver: trio.MemoryReceiveChannel[tuple[Envelope[Any], bool]]
    _scope: trio.CancelScope

    def __init__(self, host: InvocationHost, parts: RunParts) -> None:
        self.host = host
        self.current: Envelope[Any] | None = None
        self._parts = parts
        self._sender: trio.MemorySendChannel[tuple[Envelope[Any], bool]] | None = None
        #: How many events the channel holds. Its statistics and its `WouldBlock` are both slow ways to learn that.
        self._in_channel = 0
        #: While either of these has an event, the channel is empty.
        self._overflow: deque[Envelope[Any]] = _EMPTY
        self._droppable_overflow: deque[Envelope[Any]] = _EMPTY
        self._alarm: Alarm | None = None
        self._has_task = self._is_receiving = False
        #: Whether it counts as work for the idle timer: from a `put` until its task exits or sleeps.
        self._is_working = False
        #: Whether its task sleeps, rather than exits, when it runs out of work.
        self._stays = False

    @property
    def queued(self) -> int:
        if self._overflow or self._droppable_overflow:
            return len(self._overflow) + len(self._droppable_overflow)
        return self._in_channel

    def is_full(self) -> bool:
        return self.current is not None and (self._in_channel or self.queued) >= self._parts.env.capacity

    def put(self, envelope: Envelope[Any], droppable: bool = False) -> None:
        if self._overflow and not droppable:
            self._overflow.append(envelope)
        elif self.current is None:
            self.current = envelope
            if self._is_working:  # its task has only yielded
                return
            self._is_working, parts = True, self._parts
            parts.idle.begin_work()
            if self._is_receiving and self._sender is not None:
                self._is_receiving = False
                self._sender.send_nowait((envelope, False))  # which goes straight to the task, and takes no room
            elif parts.writer is None or envelope.seq <= parts.writer.released:
                self.wake()
        elif not self._in_channel and (self._overflow or self._droppable_overflow):
            self._put_in_overflow(envelope, droppable)
        else:
            try:
                (self._sender or self._open_channel()).send_nowait((envelope, droppable))
                self._in_channel += 1
            except trio.WouldBlock:
                self._move_to_overflow(envelope, droppable)

    def report_depth(self, trace: RunTrace) -> None:
        trace.measure("m4trix.mailbox.depth", self.queued, agent=self.host.agent.id)

    def wake(self) -> None:
        """The current event is stored."""
        if not self._has_task:
            self._has_task, self._scope = True, trio.CancelScope()
            self._parts.spawn(self._serve, self.host.binding.task_name)
        elif self._alarm is not None:
            self._alarm.ring()

    def close(self, *, spare: bool, cancel: bool) -> None:
        """The run has stopped: drop what is queued. A spared invocation goes on, whatever is cancelled around it."""
        self.host.close(spare)
        if self._sender is not None:
            self._sender.close()
        if self._alarm is not None:
            self._alarm.ring()
        self.current = self._sender = None
        self._in_channel = 0
        self._overflow = self._droppable_overflow = _EMPTY
        if spare:
            self._scope.shield = True
        elif cancel and self.host.active is not None:
            self._scope.cancel()

    def work(self) -> Work | None:
        return None if self.current is None else self.host.work()

    def limit_grace(self, seconds: float) -> None:
        if self.host.is_spared:
            self._scope.relative_deadline = seconds

    async def _serve(self) -> None:
        """Invoke the agent for one event at a time (G2), each only once it is stored (G4)."""
        host, writer, line, pacer = self.host, self._parts.writer, self._parts.line, self._parts.env.pacer
        host.serve_in(trio.lowlevel.current_task())
        with self._scope:
            while (envelope := self.current) is not None:
                if writer is not None and envelope.seq > writer.released:
                    await writer.wait(envelope.seq)  # if the write fails, the mailbox is closed
                    continue
                try:
                    await host.invoke(envelope)
                except BaseException as error:
                    host.handle_error(error)
                finally:
                    host.end_invocation()
                if self._droppable_overflow:
                    self.current = self._take_older_overflow()
                elif self._overflow:
                    self.current = self._overflow.popleft()
                elif self._in_channel:
                    self._in_channel -= 1
                    self.current = self._receiver.receive_nowait()[0]
                elif host.closed:
                    break
                else:
                    self.current = None
                    if self._sender is None and not self._stays:
                        self._stays = True
                        self._stop_working()
                        break
                    # A busy agent often gets more within two turns, and yielding costs a third of sleeping.
                    if writer is None or self._sender is not None:
                        await cancel_shielded_checkpoint()
                        if self.current is None:
                            await cancel_shielded_checkpoint()
                    if self.current is None and not host.closed:
                        self._stop_working()
                        await self._sleep()
                    if self._sender is not None:  # without a channel, it has no queue to pace
                        pacer.restart()
                    continue
                if line.length:
                    line.admit_waiters()
                if pacer.due():  # G10
                    await pacer.pause()
        self._has_task = False
        if self._scope.cancelled_caught and host.is_spared:
            host.log(f'agent "{host.agent.id}" completed the run, and was cut off after end_grace')

    def _take_older_overflow(self) -> Envelope[Any]:
        kept, droppable = self._overflow, self._droppable_overflow
        return (kept if kept and kept[0].seq < droppable[0].seq else droppable).popleft()

    def _stop_working(self) -> None:
        self._is_working = False
        self._parts.idle.end_work()

    async def _sleep(self) -> None:
        """Wait until `put` has made an event the current one, or the mailbox is closed."""
        if self._sender is None:
            self._alarm = self._alarm or Alarm()
            return await self._alarm.wait()
        self._is_receiving = True
        with suppress(trio.EndOfChannel):
            await self._receiver.receive()  # the item is not needed, since `put` has set `current`

    def _open_channel(self) -> trio.MemorySendChannel[tuple[Envelope[Any], bool]]:
        self._sender, self._receiver = trio.open_memory_channel(self._parts.env.capacity)
        return self._sender

    def _move_to_overflow(self, envelope: Envelope[Any], droppable: bool) -> None:
        waiting = [self._receiver.receive_nowait() for _ in range(self._in_channel)]
        self._in_channel, self._overflow, self._droppable_overflow = 0, deque(), deque()
        for each in *waiting, (envelope, droppable):
            self._put_in_overflow(*each)

    def _put_in_overflow(self, envelope: Envelope[Any], droppable: bool) -> None:
        (self._droppable_overflow if droppable else self._overflow).append(envelope)
        if droppable and self.queued > self._parts.env.capacity:
            self._droppable_overflow.popleft()  # which may be the one that has just come
            self._parts.env.runs.count_dropped_event()
            if self._parts.trace is not None:
                self._parts.trace.measure("m4trix.mailbox.dropped", 1, agent=self.host.agent.id)
