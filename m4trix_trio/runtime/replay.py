"""A run's stored events, then its live ones.

The live reader is in place before history is read, and history is cut at the last event that was
delivered by then. So no event is missed or repeated.
"""

from collections.abc import Sequence
from typing import Any

import trio

from ..core.envelope import Envelope, StoredEvent, place_of, token_of
from ..core.errors import ArgumentError
from ..core.lifecycle import RUN_END_NAMES
from ..folds.checkpoints import is_fold_checkpoint
from ..wiring.routes import Routes
from .readers import Reader, up_to_a_batch


def following(events: list[StoredEvent], after: str, token: str | None) -> list[StoredEvent]:
    """What follows an event of this run. A transient one is not among `events`, but its id has its place."""
    for index, event in enumerate(events):
        if event.event_id == after:
            return events[index + 1 :]
    if token is None and events:
        token = token_of(events[-1].event_id)
    if token is not None and (place := place_of(after)) and after == f"{token}-{place}":
        rest = [event for event in events if place_of(event.event_id) > place]
        if rest or not events or events[-1].name not in RUN_END_NAMES:  # nothing follows a run's end
            return rest
    raise ArgumentError(f"The run has no event {after!r}. Give after= the meta.event_id of one of its events.")


class Replay(Reader):
    """Stored events are decoded as they are read, and do not count as being behind."""

    def begin_with(self, events: Sequence[StoredEvent], routes: Routes, after: int) -> None:
        """History can be ahead of delivery, so live events may still come from before the place `after`."""
        on_channel = (event for event in reversed(events) if self.channel is None or self.channel in event.channels)
        self._stored = [event for event in on_channel if not is_fold_checkpoint(event)]
        self._routes = routes
        self._after = after

    async def __anext__(self) -> Envelope[Any]:
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._stored and self._pacer.due():
            await self._pacer.pause()
        if not self._stored:
            while (live := await super().__anext__()).seq <= self._after:
                pass
            return live
        envelope = self._routes.decode(self._stored[-1])
        self._stored.pop()
        return envelope.copy()

    def take(self) -> Sequence[Envelope[Any] | StoredEvent]:
        if not self._stored:
            return [live for live in self.take_live() if live.seq > self._after]
        batch = list(up_to_a_batch(reversed(self._stored)))
        del self._stored[-len(batch) :]
        return batch

    def leave(self) -> None:
        self._stored = []
        super().leave()
