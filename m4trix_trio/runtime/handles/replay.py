"""A run's stored events, then its live ones.

The live reader is in place before history is read, and history is cut at the last event that was
delivered by then. So no event is missed or repeated. History is read a page at a time, as the reader needs it.
"""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import trio

from ...core.envelope import Envelope, StoredEvent, place_of, token_of
from ...core.errors import (
    ArgumentError,
    ReaderBusyError,
    RunHandedOverError,
    RunUnavailableError,
    TransportError,
    UnknownRunError,
)
from ...core.lifecycle import RUN_END_NAMES
from ...folds.checkpoints import is_fold_checkpoint
from ...stores import ContextHold
from ..run.endings import left_error
from ..run.readers import Reader, up_to_a_batch
from .locator import Locator, Position, RunAccess, RunHere


@asynccontextmanager
async def open_replay(
    where: Locator,
    locate: Callable[[], Awaitable[RunAccess | None]],
    channel: str | None,
    after: str | None,
    is_client: bool,
    *,
    stored_only: bool,
) -> AsyncIterator[Replay]:
    """If `locate` gives None, the replay has what is stored so far, and then raises `RunHandedOverError`."""
    async with AsyncExitStack() as stack:
        stack.callback((reader := Replay(where, channel)).leave)
        live = None
        missing: Exception | None = None
        try:
            if (access := await locate()) is None:
                missing = left_error(where.id)
            else:
                live = await stack.enter_async_context(access.follow(reader, is_client=is_client))
        except (RunUnavailableError, RunHandedOverError, TransportError, UnknownRunError) as error:
            missing = error.with_traceback(None)  # what is stored of the run comes first
        await trio.lowlevel.checkpoint()
        await reader.begin(after, live, stored_only=stored_only)
        if live is None:
            reader.finish(None if where.outcome else missing)
        yield reader


class Replay(Reader):
    """Stored events are decoded as they are read, and do not count as being behind."""

    def __init__(self, where: Locator, channel: str | None) -> None:
        super().__init__(where.services.env.pacing_clock, channel)
        #: The id of the run's start event, if the replay begins there.
        self.start_id: str | None = None
        #: The id of the last event that was read from history, on any channel.
        self.read_through: str | None = None
        self._where = where
        #: What is left of the page in hand, newest first.
        self._stored: list[StoredEvent] = []
        #: The id of the event that the next page follows, or None if there is no next page.
        self._cursor: str | None = None
        self._is_reading = False
        #: Live events up to this place are skipped, since history can be ahead of delivery.
        self._after = 0
        #: Stored events up to this place are skipped, if the replay follows a transient event.
        self._skipped = -1
        #: History is cut at this place if the run is live, and otherwise at this event.
        self._delivered: float = math.inf
        self._last: StoredEvent | None = None
        self._unstored_end: StoredEvent | None = None
        self._hold: ContextHold | None = None

    async def begin(self, after: str | None, live: Position | None, *, stored_only: bool) -> None:
        """Read the first page. With `stored_only`, `after` is no transient event."""
        where = self._where
        if live is None:
            await self._find_end()
        else:
            self._delivered = live[1]
        self._after = place_of(after or "")
        page = await where.read_page(after=after)
        if page is None:
            assert after is not None
            if stored_only and not (self._unstored_end and self._unstored_end.event_id == after):
                raise UnknownRunError(f"Run {where.id!r} has no stored event {after!r}.")
            self._check_unstored(after, live)
            self._skipped = self._after
            page = await where.read_page()
        if after is None and (first := page[0] if page else self._unstored_end):
            self.start_id = first.event_id
        self._take_in(page or [])
        if self._cursor is not None and hasattr(store := where.services.env.store, "hold"):
            self._hold = store.hold(where.key, named=False)  # so that the rest is not evicted meanwhile

    def stop_at(self, place: int) -> None:
        """Read no more history beyond this place, since another reader has what follows."""
        self._delivered = min(self._delivered, place)

    async def fill(self) -> None:
        """Read on until a stored event is in hand, or history is used up. Cancelled, it has skipped nothing."""
        while not self._stored and self._cursor is not None:
            if self._is_reading:
                raise ReaderBusyError("Another task is waiting on this reader. Give each task its own.")
            self._is_reading = True
            try:
                page = await self._where.read_page(after=self._cursor)
            finally:
                self._is_reading = False
            if page is None:
                raise self._history_gone()
            if self._cursor is not None:  # the block may have been left meanwhile
                self._take_in(page)

    async def __anext__(self) -> Envelope[Any]:
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._stored and self._pacer.due():
            await self._pacer.pause()
        if not self._stored and self._cursor is not None:
            await self.fill()
        if not self._stored:
            while (live := await super().__anext__()).seq <= self._after:
                pass
            return live
        return self._pop_stored()

    def ready(self) -> Envelope[Any] | None:
        if self._stored:
            return None if self._pacer.due() else self._pop_stored()
        live = None if self._cursor else super().ready()
        return live if live is not None and live.seq > self._after else None

    def _pop_stored(self) -> Envelope[Any]:
        envelope = self._where.services.env.routes.decode(self._stored[-1])
        self._stored.pop()
        return envelope.copy()

    def take(self) -> Sequence[Envelope[Any] | StoredEvent]:
        if not self._stored:
            return [] if self._cursor else [live for live in self.take_live() if live.seq > self._after]
        batch = list(up_to_a_batch(reversed(self._stored)))
        del self._stored[-len(batch) :]
        return batch

    def leave(self) -> None:
        self._stored, self._cursor = [], None
        if self._hold is not None:
            self._hold.release()
            self._hold = None
        super().leave()

    async def _find_end(self) -> None:
        """A run that is not live is given its end even if that could not be stored."""
        self._last = last = await self._where.read_last()
        outcome = self._where.outcome
        if last is None and not (outcome and (outcome._stored_nothing or outcome.kind == "store-error")):
            raise self._history_gone()
        if outcome is not None and not (last and last.name in RUN_END_NAMES):
            self._unstored_end = outcome.end_event

    def _check_unstored(self, after: str, live: Position | None) -> None:
        """A transient event is not in history, but its id has the run's token and its place."""
        last, here = self._unstored_end or self._last, self._where.known
        token = live[0] if live else last and token_of(last.event_id)
        is_past_end = last is not None and last.name in RUN_END_NAMES and self._after > place_of(last.event_id)
        if not self._after or after != f"{token}-{self._after}" or is_past_end:
            raise ArgumentError(f"The run has no event {after!r}. Give after= the meta.event_id of one of its events.")
        if live and isinstance(here, RunHere) and self._after > here.run.state.seq + 1:
            raise ArgumentError(f"The run has no event {after!r} yet.")

    def _take_in(self, page: list[StoredEvent]) -> None:
        newest = page[-1].event_id if page else None
        is_last = (
            newest is None or place_of(newest) >= self._delivered or (self._last and self._last.event_id == newest)
        )
        self._cursor = None if is_last else newest
        if is_last and self._unstored_end is not None:
            page = [*page, self._unstored_end]
        if self._skipped > 0 or self._delivered < math.inf:
            page = [event for event in page if self._skipped < place_of(event.event_id) <= self._delivered]
        if page:
            self.read_through = page[-1].event_id
        on_channel = (event for event in reversed(page) if self.channel is None or self.channel in event.channels)
        self._stored = [event for event in on_channel if not is_fold_checkpoint(event)]

    def _history_gone(self) -> RunUnavailableError:
        return RunUnavailableError(f"The history of run {self._where.id!r} was deleted or has expired.")
