"""Readers of a run or a plane (G9).

A push never waits and never skips. A reader that is too far behind gets what it has buffered, and
then an error in place of the first event that it missed.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, Protocol, Self, TypeVar

import trio
from trio.lowlevel import checkpoint, checkpoint_if_cancelled

from ...agents.host import Predicate
from ...core.envelope import Envelope, StoredEvent
from ...core.errors import ReaderBusyError, SubscriberOverflowError
from ...core.scheduling import Alarm, Pacer
from ...folds.fold import Fold
from ...folds.reader import FoldReader
from ...wiring.routes import Route
from .idle import IdleTimer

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
        #: At least the size of what is buffered. Taking an event leaves it as it is, which saves time on every step.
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
                await checkpoint()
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
        if self._watch is not None and len(buffer) <= self._watch[0]:
            self._watch[1]()
        return envelope if envelope.copier is None else envelope.copy()

    def take(self) -> Sequence[Envelope[Any] | StoredEvent]:
        """Take a batch of what is buffered, for a caller that wants only its JSON."""
        return self.take_live()

    def take_live(self) -> list[Envelope[Any]]:
        batch = list(up_to_a_batch(self._buffer))
        for _ in batch:
            self._buffer.popleft()
        return batch

    def push(self, envelope: Envelope[Any]) -> None:
        if not self._open:
            return
        buffer = self._buffer
        if not buffer:
            self._bytes = 0
            self._alarm.ring()
        elif len(buffer) >= MAX_BEHIND_EVENTS or self._bytes >= MAX_BEHIND_BYTES:
            self._bytes = sum(len(each.data) for each in buffer)
            if len(buffer) >= MAX_BEHIND_EVENTS or self._bytes >= MAX_BEHIND_BYTES:
                message = (
                    f"The reader fell {len(buffer):,} events and {self._bytes:,} bytes behind, and missed what came "
                    "next. Read faster, or pace the agent with await ctx.flush()."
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


class PacingReader(Reader):
    """`ctx.flush` waits for it (G7), unless it has taken nothing for `patience` seconds and so may have gone."""

    def __init__(self, clock: Callable[[], float], channel: str | None, patience: float) -> None:
        super().__init__(clock, channel)
        self._patience = patience
        self._is_stalled = False
        self._flushes: trio.Event | None = None

    def is_behind(self, events: float) -> bool:
        return len(self._buffer) > events and self._open and not self._is_stalled

    async def wait_until_within(self, events: float) -> None:
        """It may return early, so call it in a loop."""
        self._watch = events, self.wake_flushes
        self._flushes = woken = trio.Event() if self._flushes is None else self._flushes
        with trio.move_on_after(self._patience):
            await woken.wait()
        self._is_stalled = not woken.is_set()

    def wake_flushes(self) -> None:
        if self._flushes is not None:
            self._flushes.set()
        self._watch = self._flushes = None
        self._is_stalled = False

    def take(self) -> Sequence[Envelope[Any] | StoredEvent]:
        if self._flushes is not None:
            self.wake_flushes()
        return self.take_live()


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


class RunReaders:
    """Those who read one run."""

    __slots__ = ("_client_timer", "_folds", "audience", "pacing")

    def __init__(self) -> None:
        #: None until there is a reader.
        self.audience: Audience | None = None
        #: The reader that started the run, if one did.
        self.pacing: PacingReader | None = None
        self._client_timer: IdleTimer | None = None
        self._folds: dict[Fold[Any], FoldReader] | None = None

    def of_fold(self, fold: Fold[Any], new: Callable[[], FoldReader]) -> FoldReader:
        """The reader that keeps the state of a run-scoped fold."""
        self._folds = folds = self._folds or {}
        return folds.get(fold) or folds.setdefault(fold, new())

    def time_clients(self, timer: IdleTimer) -> None:
        """Have this timer run whenever no reader that `is_client` is left."""
        self._client_timer = timer

    def stop_timing_clients(self) -> None:
        if self._client_timer is not None:
            self._client_timer.close()

    @contextmanager
    def including(self, reader: Reader, *, is_client: bool = False) -> Iterator[None]:
        timer = self._client_timer if is_client else None
        self.audience = audience = self.audience or Audience()
        audience.add(reader)
        if isinstance(reader, PacingReader):
            self.pacing = reader
        if timer is not None:
            timer.begin_work()
        try:
            yield
        finally:
            reader.leave()
            audience.remove(reader)
            if timer is not None:
                timer.end_work()

    def everyone(self) -> list[Reader]:
        return [] if self.audience is None else self.audience.everyone()

    def finish(self, error: Exception | None) -> None:
        """The run has finished. Nothing follows what each reader has buffered, but this error."""
        for reader in self.everyone():
            reader.finish(error)
        self._folds = self.pacing = None

    def stop_waiting(self) -> None:
        """The run has stopped, so nothing waits for a reader any more."""
        self.stop_timing_clients()
        if self.pacing is not None:
            self.pacing.wake_flushes()
