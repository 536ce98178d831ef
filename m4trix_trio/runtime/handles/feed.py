"""A run's events in wire form, for a reader that may lose its connection and come back."""

from collections.abc import Sequence
from typing import Any, Self

import msgspec
import trio

from ...core.envelope import Envelope, StoredEvent
from ...core.lifecycle import RUN_END_NAMES
from ...wiring.routes import Routes
from .follower import Follower
from .run import Run


class WireEvent(msgspec.Struct, frozen=True, gc=False):
    """`json` is `{"name", "meta", "payload"}` on one line. Only a stored event has an `id` to resume after."""

    name: str
    id: str | None
    json: bytes

    @property
    def ends_run(self) -> bool:
        """Whether it is the run-end event, which is the last."""
        return self.name in RUN_END_NAMES


class Feed:
    """An async iterator of lists of `WireEvent`: each has all that is ready, so that it can go out in one write.

    The run-end event is the last. It raises what `Run.events` would, and if a step is cancelled, it has taken nothing.
    """

    def __init__(self, run: Run, reader: Follower, routes: Routes, start_id: str | None) -> None:
        self.run = run
        #: The id of the run's start event, unless this feed resumes after an event.
        self.start_id = start_id
        self._reader = reader
        self._specs = routes.specs
        self._ended = False

    def ready(self) -> list[WireEvent]:
        """Take what is ready, which may be nothing."""
        return self._wired(self._reader.take())

    async def next_within(self, seconds: float) -> list[WireEvent]:
        """The next list, or an empty one if no live event comes in that time. A read of history is not cut off."""
        await self._reader.fill()
        with trio.move_on_after(max(seconds, 0)):
            return await anext(self)
        return []

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[WireEvent]:
        await trio.lowlevel.checkpoint()
        await self._reader.fill()
        if batch := self.ready():
            return batch
        try:
            return self._wired([await anext(self._reader), *self._reader.take()])
        except StopAsyncIteration:
            if self._ended or self.run.outcome is None or self.run.outcome.end_event is None:
                raise
            return self._wired([self.run.outcome.end_event])  # it resumed at the end, and is told the end again

    def _wired(self, events: Sequence[Envelope[Any] | StoredEvent]) -> list[WireEvent]:
        self._ended |= bool(events) and events[-1].name in RUN_END_NAMES
        specs = self._specs
        return [
            WireEvent(
                event.name,
                None if (spec := specs.get(event.name)) and spec.transient else event.event_id,
                event.to_json() if isinstance(event, Envelope) else event.to_wire(),
            )
            for event in events
        ]
