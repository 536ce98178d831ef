"""The reader of a run that `plane.stream` holds. It alone can pace the run's agents."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol, Self

import trio

from ..core.envelope import Envelope
from .readers import Reader

if TYPE_CHECKING:
    from .handle import Run
    from .holder import HeldRun


class EventStream(Protocol):
    """What `plane.stream` gives: an async iterator of the run's envelopes."""

    @property
    def run(self) -> Run:
        """The run that is being streamed."""

    def __aiter__(self) -> Self: ...

    async def __anext__(self) -> Envelope[Any]: ...


class RunStream(Reader):
    def __init__(self, live: HeldRun, run: Run, channel: str | None) -> None:
        super().__init__(live.services.pacing_clock, channel)
        self.run = run
        #: Whether the run's failure was raised to the reader.
        self.raised = False
        self._live = live
        self._flushes = trio.lowlevel.ParkingLot()

    async def caught_up(self) -> None:
        """A waiting outside publish may be this reader's own, so then there is no waiting for the reader."""
        live, capacity = self._live, self._live.services.capacity
        while len(self._buffer) > capacity and self._open and live.door is None and live.rules.ending is None:
            self._watch = capacity, self.release_flushes
            await self._flushes.park()

    def release_flushes(self) -> None:
        self._watch = None
        self._flushes.unpark_all()

    def _stop(self) -> None:
        outcome = self._live.outcome
        if self._error is None and outcome is not None and outcome.status == "failed":
            self.raised = True
            outcome.raise_for_status()
        super()._stop()
