"""Readers of a run or a plane.

A push never waits and never skips. A reader that is too far behind gets what it has buffered, and
then an error in place of the first event that it missed.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, Self

import trio

from ..agents.host import Predicate
from ..core.envelope import Envelope
from ..core.errors import SubscriberOverflowError
from .scheduling import Pacer

MAX_BEHIND_EVENTS = 100_000
MAX_BEHIND_BYTES = 128 * 1024 * 1024


class Reader:
    """An async iterator of envelopes. If a step is cancelled, it has taken no event."""

    def __init__(self, clock: Callable[[], float], channel: str | None, where: Predicate | None = None) -> None:
        self.channel = channel
        self._where = where
        self._buffer: deque[Envelope[Any]] = deque()
        self._bytes = 0
        self._pacer = Pacer(clock)
        self._sleepers = trio.lowlevel.ParkingLot()
        self._asleep = False
        self._open = True
        self._error: Exception | None = None
        #: Called when a step leaves no more than this many events behind.
        self._watch: tuple[float, Callable[[], None]] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Envelope[Any]:
        buffer = self._buffer
        if not buffer:
            await self._wait()
        elif self._pacer.due():
            await self._pacer.pause()
            if not buffer:
                await self._wait()
        else:
            await trio.lowlevel.checkpoint_if_cancelled()
        envelope = buffer.popleft()
        self._bytes -= len(envelope.data)
        if self._watch is not None and len(buffer) <= self._watch[0]:
            self._watch[1]()
        return envelope if envelope.copier is None else envelope.copy()

    async def _wait(self) -> None:
        if not self._open:
            await trio.lowlevel.checkpoint()
        while not self._buffer:
            if not self._open:
                self._stop()
            self._asleep = True
            await self._sleepers.park()
        self._pacer.restart()

    def _stop(self) -> None:
        raise self._error or StopAsyncIteration

    def push(self, envelope: Envelope[Any]) -> None:
        if not self._open or (self._where is not None and not self._wants(envelope, self._where)):
            return
        if len(self._buffer) >= MAX_BEHIND_EVENTS or self._bytes >= MAX_BEHIND_BYTES:
            message = (
                f"The reader fell {len(self._buffer):,} events and {self._bytes:,} bytes behind, and missed what came "
                "next. Read faster, or pace the agent with await ctx.flush()."
            )
            self.finish(SubscriberOverflowError(message))
            return
        self._buffer.append(envelope)
        self._bytes += len(envelope.data)
        if self._asleep:
            self._wake()

    def _wants(self, envelope: Envelope[Any], where: Predicate) -> bool:
        try:
            return bool(where(envelope.copy()))
        except Exception as error:
            self.finish(error)
            return False

    def finish(self, error: Exception | None = None) -> None:
        """Nothing follows what is buffered, but this error."""
        if self._open:
            self._open, self._error = False, error
            self._wake()
            if self._watch is not None:
                self._watch[1]()

    def leave(self) -> None:
        """The reader's block was left."""
        self._buffer.clear()
        self.finish()

    def _wake(self) -> None:
        self._asleep = False
        self._sleepers.unpark_all()


class Audience(dict[tuple[str, ...], tuple[Reader, ...]]):
    """The readers of each set of channels, so that an event costs nothing for those who will not get it."""

    def __init__(self) -> None:
        self._by_channel: dict[str | None, dict[Reader, None]] = {}

    def __missing__(self, channels: tuple[str, ...]) -> tuple[Reader, ...]:
        readers = tuple(reader for channel in (*channels, None) for reader in self._by_channel.get(channel, ()))
        self[channels] = readers
        return readers

    def add(self, reader: Reader) -> None:
        self._by_channel.setdefault(reader.channel, {})[reader] = None
        self.clear()

    def remove(self, reader: Reader) -> None:
        del self._by_channel[reader.channel][reader]
        self.clear()

    def everyone(self) -> list[Reader]:
        return [reader for readers in self._by_channel.values() for reader in readers]
