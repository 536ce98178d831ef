"""A reader that follows a run wherever it goes.

It reads the run in stretches. Each is an ordinary reader: of the run's plane if that can be reached, and otherwise of
what is stored so far. A stretch that stops short of the run's end is followed by one that begins after the last event
that was read, so no durable event is missed or repeated. Without a SQL store there is only one stretch.

Finding a run takes time, in which it may emit transient events. So when the run comes to this plane, the reader for the
next stretch is put in place at once, before the run goes on.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
)
from functools import partial
from typing import Any, NamedTuple, Self

import trio

from ...core import checks
from ...core.envelope import Envelope, StoredEvent, place_of
from ...core.errors import RunHandedOverError, TransportError
from ..run.readers import Reader
from .locator import Locator, Position
from .replay import Replay, open_replay


@asynccontextmanager
async def follow(
    where: Locator, channel: str | None, after: str | None, *, is_client: bool = False
) -> AsyncIterator[Follower]:
    """A client of a bridge can resume only after a stored event, and keeps the run from being cancelled."""
    if after is not None:
        checks.identifier("after", after)
    async with Follower(where, channel, after, is_client) as follower:
        await follower.begin_with_replay()
        yield follower


class _EarlyReader(NamedTuple):
    """A reader that was put in place as the run came to this plane, and has not begun."""

    replay: Replay
    position: Position
    included: ExitStack


class Follower:
    """An `EventReader`, once it has begun. Leaving its block ends it."""

    _stretch: Reader

    def __init__(self, where: Locator, channel: str | None, after: str | None, is_client: bool) -> None:
        #: The id of the run's start event, if it began with a replay from there.
        self.start_id: str | None = None
        self._where, self._channel, self._is_client = where, channel, is_client
        self._after = after
        self._last: Envelope[Any] | StoredEvent | None = None
        #: The newest stretch that reads history.
        self._replay: Replay | None = None
        #: What the stretch holds open.
        self._held = AsyncExitStack()
        #: While a task is looking for the next stretch, this says when it is done.
        self._found: trio.Event | None = None
        self._search = trio.CancelScope()
        self._has_left = False
        self._early: _EarlyReader | None = None
        self._listening = ExitStack()

    async def __aenter__(self) -> Self:
        if (lookout := (where := self._where).services.lookout) is not None:
            self._listening.enter_context(lookout.calling_when_restored((where.key, where.id), self._join_early))
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._has_left = True
        self._search.cancel()
        self._listening.close()
        if (early := self._early) is not None:
            self._early = None
            early.included.close()
        await self._held.aclose()

    def begin_with(self, reader: Reader, including: AbstractContextManager[None]) -> None:
        """Begin with a reader of a run that is about to start here."""
        self._held.enter_context(including)
        self._stretch = reader

    async def begin_with_replay(self) -> None:
        where, is_client = self._where, self._is_client
        opening = open_replay(where, where.reach, self._channel, self._after, is_client, stored_only=is_client)
        self.start_id = (await self._open_stretch(opening)).start_id

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Envelope[Any]:
        while True:
            if self._found is not None:
                await self._found.wait()
            try:
                self._last = envelope = await self._stretch.__anext__()
            except (RunHandedOverError, TransportError):
                if self._has_left or (lookout := self._where.lookout_if_open) is None:
                    raise
                if self._found is None:
                    # The search has its own task, so that a step that is cancelled for a heartbeat does not undo it.
                    self._found, self._search = trio.Event(), trio.CancelScope()
                    lookout.start_soon(partial(self._find_next_stretch, self._found), "m4trix follower")
            else:
                return envelope

    def ready(self) -> Envelope[Any] | None:
        if (envelope := self._stretch.ready()) is not None:
            self._last = envelope
        return envelope

    def take(self) -> Sequence[Envelope[Any] | StoredEvent]:
        """`Reader.take`."""
        if batch := self._stretch.take():
            self._last = batch[-1]
        return batch

    async def fill(self) -> None:
        """`Replay.fill`."""
        if self._replay is not None:
            await self._replay.fill()

    def _join_early(self) -> None:
        """The run has come to this plane. The stretch in hand stops where the early reader's live events begin."""
        where = self._where
        if self._early is None and (run := where.services.table.find_live(where.key, where.id)) is not None:
            self._early = _EarlyReader(Replay(where, self._channel), (run.spec.token, run.delivered), ExitStack())
            self._early.included.enter_context(run.readers.including(self._early.replay, is_client=self._is_client))
            if self._replay is not None:
                self._replay.stop_at(run.delivered)

    async def _open_stretch(self, opening: AbstractAsyncContextManager[Replay]) -> Replay:
        """An early reader takes the place of what was opened, even if the run came only meanwhile."""
        replay = await self._held.enter_async_context(opening)
        if self._early is not None:
            await self._held.aclose()
            await self._where.look_here()
        if (early := self._early) is not None:  # unless the block was left meanwhile
            self._early, replay = None, early.replay
            self._held.enter_context(early.included)
            await replay.begin(self._after, early.position, stored_only=False)
        self._stretch = self._replay = replay
        return replay

    async def _find_next_stretch(self, found: trio.Event) -> None:
        """If the plane closes meanwhile, the old stretch stays, and raises its error again."""
        where, last = self._where, None if self._last is None else self._last.event_id
        read = self._after, last, None if self._replay is None else self._replay.read_through
        self._after = after = max(filter(None, read), key=place_of, default=None)
        locate = partial(where.watch, place_of(after or ""), is_client=self._is_client)
        try:
            with self._search:
                await self._held.aclose()
                opening = open_replay(where, locate, self._channel, after, self._is_client, stored_only=False)
                await self._open_stretch(opening)
            if self._has_left:
                await self._held.aclose()
        except Exception as error:
            self._stretch = Reader(where.services.env.pacing_clock, None)
            self._stretch.finish(error)
        finally:
            self._found = None
            found.set()
