"""The reader of whoever started a run, with `plane.stream` or through a bridge. It alone can pace the run's agents."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import trio

from ..core.envelope import Envelope, StoredEvent
from .readers import EventReader, Reader

if TYPE_CHECKING:
    from .handle import Run
    from .holder import HeldRun


class EventStream(EventReader, Protocol):
    """What `plane.stream` gives: an async iterator of the run's envelopes."""

    @property
    def run(self) -> Run:
        """The run that is being streamed."""


class PacingReader(Reader):
    """`ctx.flush` waits for it, unless it has taken nothing for `patience` seconds and so may have gone."""

    def __init__(self, live: HeldRun, channel: str | None, patience: float) -> None:
        super().__init__(live.services.pacing_clock, channel)
        self._live = live
        self._patience = patience
        self._is_stalled = False
        self._flushes: trio.Event | None = None

    async def caught_up(self) -> None:
        """A waiting outside publish may be this reader's own, so then there is no waiting for the reader."""
        live, capacity = self._live, self._live.services.capacity
        while len(self._buffer) > capacity and self._open and live.door is None and live.rules.ending is None:
            if self._is_stalled:
                return
            self._watch = capacity, self.release_flushes
            self._flushes = released = trio.Event() if self._flushes is None else self._flushes
            with trio.move_on_after(self._patience):
                await released.wait()
            self._is_stalled = not released.is_set()

    def release_flushes(self) -> None:
        if self._flushes is not None:
            self._flushes.set()
        self._watch = self._flushes = None
        self._is_stalled = False

    def take(self) -> Sequence[Envelope[Any] | StoredEvent]:
        if self._flushes is not None:
            self.release_flushes()
        return self.take_live()


class RunStream(PacingReader):
    def __init__(self, live: HeldRun, run: Run, channel: str | None) -> None:
        super().__init__(live, channel, math.inf)
        self.run = run
        #: Whether the run's failure was raised to the reader.
        self.raised = False

    def _stop(self) -> None:
        outcome = self._live.outcome
        if self._error is None and outcome is not None and outcome.status == "failed":
            self.raised = True
            outcome.raise_for_status()
        super()._stop()
