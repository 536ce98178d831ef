"""Readers of a run or a plane.

A push never waits and never skips. A reader that is too far behind gets what it has buffered, and
then an error in place of the first event that it missed.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Protocol, Self, TypeVar

import trio
from trio.lowlevel import checkpoint_if_cancelled

from ..agents.host import Predicate
from ..core.envelope import Envelope, StoredEvent
from ..core.errors import ReaderBusyError, SubscriberOverflowError
from ..core.scheduling import Alarm, Pacer
from ..wiring.routes import Route

E = TypeVar("E", Envelope[Any], StoredEvent)

BATCH_EVENTS, BATCH_BYTES = 256, 256 * 1024
MAX_BEHIND_EVENTS = 100_000
MAX_BEHIND_BYTES = 128 * 1024 * 1024


def up_to_a_batch(events: Iterable[E]) -> Iterator[E]:
    size = 0
    for event in islice(events, BATCH_EVENTS):
        yield event
        if (size := size + len(event.data)) >= BATCH_BYTES:
            return


class EventReader(Protocol):
    """An async iterator of envelopes, for one task at a time. If a step is cancelled, it has taken no event."""

    def __aiter__(self) -> Self: ...

    async def __anext__(self) -> Envelope[Any]: ...

    def ready(self) -> Envelope[Any] | None:
        """Take the next envelope without waiting. None if there is none yet, or if other tasks are due a turn."""


class Reader:
    """The `EventReader` of a run or a plane."""

    __slots__ = ("_alarm", "_buffer", "_bytes", "_error", "_open", "_pacer", "_watch", "channel")

    def __init__(self, clock: Callable[[], float], channel: str | None) -> None:
        self.channel = channel
        self._buffer: deque[Envelope[Any]] = deque()
        self._bytes = 0
        self._pacer = Pacer(clock)
        self._alarm = Alarm()
        self._open = True
        self._error: Exception | None = None
        #: Called when a step leaves no more than this many events behind.
        self._watch: tuple[float, Callable[[], None]] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Envelope[Any]:
        buffer = self._buffer
        if buffer and not self._pacer.due():
            await checkpoint_if_cancelled()
        else:
            if buffer or not self._open:
                await trio.lowlevel.checkpoint()
            while not buffer:
                if not self._open:
                    self._stop()
                if self._alarm.sleeper is not None:
                    raise ReaderBusyError("Another task is waiting on this reader. Give each task its own.")
                await self._alarm.wait()
            self._pacer.restart()
        return self._pop()

    def ready(self) -> Envelope[Any] | None:
        return self._pop() if self._buffer and not self._pacer.due() else None

    def _pop(self) -> Envelope[Any]:
        buffer = self._buffer
        envelope = buffer.popleft()
        self._bytes -= len(envelope.data)
        if self._watch is not None and len(buffer) <= self._watch[0]:
            self._watch[1]()
        return envelope if envelope.copier is None else envelope.copy()

    def take(self) -> Sequence[Envelope[Any] | StoredEvent]:
        """Take a batch of what is buffered, for a caller that wants only its JSON."""
        return self.take_live()

    def take_live(self) -> list[Envelope[Any]]:
        batch = list(up_to_a_batch(self._buffer))
        for _ in batch:
            self._bytes -= len(self._buffer.popleft().data)
        return batch

    def push(self, envelope: Envelope[Any]) -> None:
        if not self._open:
            return
        buffer = self._buffer
        if (behind := len(buffer)) == 0:
            self._alarm.ring()
        elif behind >= MAX_BEHIND_EVENTS or self._bytes >= MAX_BEHIND_BYTES:
            message = (
                f"The reader fell {behind:,} events and {self._bytes:,} bytes behind, and missed what came next. "
                "Read faster, or pace the agent with await ctx.flush()."
            )
            self.finish(SubscriberOverflowError(message))
            return
        buffer.append(envelope)
        self._bytes += len(envelope.data)

    def finish(self, error: Exception | None = None) -> None:
        """Nothing follows what is buffered, but this error."""
        if self._open:
            self._open, self._error = False, error
            self._alarm.ring()
            if self._watch is not None:
                self._watch[1]()

    def leave(self) -> None:
        """The reader's block was left."""
        self._buffer.clear()
        self.finish()

    def _stop(self) -> None:
        raise self._error or StopAsyncIteration


class FilteredReader(Reader):
    """What `where` rejects is never buffered. If `where` raises, the reader gets that error."""

    def __init__(self, clock: Callable[[], float], channel: str, where: Predicate) -> None:
        super().__init__(clock, channel)
        self._where = where

    def push(self, envelope: Envelope[Any]) -> None:
        try:
            if self._open and self._where(envelope.copy()):
                super().push(envelope)
        except Exception as error:
            self.finish(error)


class _ByRoute(dict[Route, list[Reader]]):
    def __init__(self, by_channel: dict[str | None, dict[Reader, None]]) -> None:
        self._by_channel = by_channel

    def __missing__(self, route: Route) -> list[Reader]:
        names = () if route.hidden else (*route.channels, None)
        self[route] = [reader for name in names for reader in self._by_channel.get(name, ())]
        return self[route]


class Audience:
    """The readers of a run or a plane. `of[route]` is those who get an event, so the others cost it nothing."""

    __slots__ = ("_by_channel", "of")

    def __init__(self) -> None:
        self._by_channel: dict[str | None, dict[Reader, None]] = {}
        self.of = _ByRoute(self._by_channel)

    def add(self, reader: Reader) -> None:
        self._by_channel.setdefault(reader.channel, {})[reader] = None
        self.of.clear()

    def remove(self, reader: Reader) -> None:
        del self._by_channel[reader.channel][reader]
        self.of.clear()

    def everyone(self) -> list[Reader]:
        return [reader for readers in self._by_channel.values() for reader in readers]
