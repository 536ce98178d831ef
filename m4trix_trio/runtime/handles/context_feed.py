"""All the runs of one context, from a cursor on.

What must stay true:

- Stored events come only from the store, in its order. So none is missed or repeated, wherever its run is.
- The store is read only when there is a reason: a run was seen to store an event, or the lookout saw the context grow.
- Transient events come from a tap on each run that can be reached. Each goes out in its place among its run's stored
  events, or not at all.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any, Self

import msgspec
import trio

from ...core.envelope import Envelope, place_of
from ...core.errors import PlaneClosedError
from ...core.scheduling import Wakeup
from ...stores import START
from ...stores.ledger import ContextGlance
from ..lookout import ContextWatch
from ..run.readers import Reader
from ..run.run import LiveRun
from .channel_history import READ_EVENTS, ChannelHistory, cursor_at
from .feed import WireEvent
from .locator import RETRY_SECONDS, EndedRun, Locator, RunHere, Services

RESET = "m4trix:context.reset"
#: A follower that is this far behind misses transient events.
MAX_WAITING_EVENTS, MAX_WAITING_BYTES = 10_000, 4 * 1024 * 1024
#: For how many of the latest runs it remembers how far it has read.
REMEMBERED_RUNS = 100


class _Tap(Reader):
    """Passes a run's live events on, and buffers none."""

    def __init__(
        self, services: Services, channel: str, on_event: Callable[[Envelope[Any]], None], on_end: Callable[[], None]
    ) -> None:
        super().__init__(services.env.pacing_clock, channel)
        self._on_event, self._on_end = on_event, on_end

    def push(self, envelope: Envelope[Any]) -> None:
        self._on_event(envelope)

    def finish(self, error: Exception | None = None) -> None:
        self._on_end()


@asynccontextmanager
async def follow_context(services: Services, log: ChannelHistory, after: str | None) -> AsyncIterator[ContextFeed]:
    feed = ContextFeed(services, log, START if after is None else await log.store_cursor("after", after))
    with ExitStack() as stack:
        feed._begin(stack)
        await feed._read()
        yield feed


class ContextFeed:
    """An async iterator of lists of `WireEvent`, for all of a context's runs. A stored event's `id` is a cursor.

    It raises `PlaneClosedError` once its plane has drained. If a step is cancelled, it has taken nothing.
    """

    def __init__(self, services: Services, log: ChannelHistory, store_cursor: str) -> None:
        #: The cursor that it began at.
        self.start_id = cursor_at(store_cursor)
        self._services, self._log, self._cursor = services, log, store_cursor
        self._ready: list[WireEvent] = []
        self._news = Wakeup()
        self._must_read = self._is_closed = False
        #: By run id: the transient events that wait for the store to be read, and the place of the last stored one.
        self._waiting: dict[str, deque[Envelope[Any]]] = {}
        self._places: OrderedDict[str, int] = OrderedDict()
        self._waiting_events = self._waiting_bytes = 0
        self._watch: ContextWatch | None = None
        self._glance: ContextGlance | None = None
        self._taps_here: set[ExitStack] = set()
        #: By run id and owner.
        self._taps_elsewhere: dict[tuple[str, str], trio.CancelScope] = {}

    async def next_within(self, seconds: float) -> list[WireEvent]:
        """The next list, or an empty one if nothing comes in that time. A read of history is not cut off."""
        await trio.lowlevel.checkpoint()
        deadline = trio.current_time() + seconds
        while not self._ready:
            self._note_glance()
            if self._must_read:
                await self._read()
            elif self._waiting:
                self._release_all()
            elif self._is_closed:
                raise PlaneClosedError("The plane has closed. Follow the context from its last cursor on another.")
            elif not await self._news.wait(max(deadline - trio.current_time(), 0)):
                # Without a lookout, this is the only way to learn of what another plane has written.
                self._must_read |= self._watch is None
                break
        batch, self._ready = self._ready, []
        return batch

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[WireEvent]:
        while not (batch := await self.next_within(15)):
            pass
        return batch

    # Reading the store

    async def _read(self) -> None:
        self._must_read = False
        try:
            page = await self._log.read_after(self._cursor)
        except BaseException:
            self._must_read = True
            raise
        if page.reset:
            self._cursor = START
            self._places.clear()
            frame = {"name": RESET, "meta": {"contextId": self._log.key.context_id}, "payload": {}}
            self._ready.append(WireEvent(RESET, cursor_at(START), msgspec.json.encode(frame)))
        for count, event in enumerate(page.events, 1):
            run_id, place = event.stamp.run_id, place_of(event.event_id)
            self._release(run_id, place)
            self._places[run_id] = place
            self._places.move_to_end(run_id)
            if len(self._places) > REMEMBERED_RUNS:
                self._places.popitem(last=False)
            if self._log.shows(event):
                is_last = count == len(page.events)
                cursor = cursor_at(page.head) if is_last and page.head else cursor_at(self._cursor, count)
                self._ready.append(WireEvent(event.name, cursor, event.to_wire()))
        self._cursor = page.head or self._cursor
        self._must_read |= len(page.events) == READ_EVENTS
        if not self._must_read:
            self._release_all()

    def _release_all(self) -> None:
        for run_id in list(self._waiting):
            self._release(run_id, float("inf"))

    def _release(self, run_id: str, before: float) -> None:
        """Make the run's transient events ready, up to this place. Drop any that a stored event has overtaken."""
        waiting = self._waiting.get(run_id)
        while waiting and waiting[0].seq < before:
            envelope = waiting.popleft()
            self._waiting_events -= 1
            self._waiting_bytes -= len(envelope.data)
            if envelope.seq > self._places.get(run_id, 0):
                self._ready.append(WireEvent(envelope.name, None, envelope.to_json()))
        if not waiting:
            self._waiting.pop(run_id, None)

    # Learning that there is more

    def _begin(self, stack: ExitStack) -> None:
        table, lookout, key = self._services.table, self._services.lookout, self._log.key
        stack.callback(self._close_taps)
        stack.enter_context(table.watching(key, self._on_run_here))
        if lookout is not None:
            self._watch = stack.enter_context(lookout.watching_context(key, self._news))

    def _on_run_here(self, run: LiveRun | None) -> None:
        if run is None:
            self._is_closed = True
        else:
            self._taps_here.add(held := ExitStack())
            tap = _Tap(self._services, self._log.channel, self._on_live_event, partial(self._close_tap, held))
            held.enter_context(run.readers.including(tap, is_client=True))
        self._read_soon()

    def _on_live_event(self, envelope: Envelope[Any]) -> None:
        spec = self._services.env.routes.specs.get(envelope.name)
        if spec is None or not spec.transient:
            self._must_read = True
        elif self._waiting_events < MAX_WAITING_EVENTS and self._waiting_bytes < MAX_WAITING_BYTES:
            # A run's start event is on another channel, so the tap has not seen it, and it must go out first.
            self._must_read |= envelope.stamp.run_id not in self._places
            self._waiting.setdefault(envelope.stamp.run_id, deque()).append(envelope)
            self._waiting_events += 1
            self._waiting_bytes += len(envelope.data)
        self._news.set()

    def _read_soon(self) -> None:
        self._must_read = True
        self._news.set()

    def _note_glance(self) -> None:
        lookout = self._services.lookout
        if lookout is None or self._watch is None or (glance := self._watch.glance) is None or glance == self._glance:
            return
        self._glance, self._must_read = glance, True
        for gone in self._taps_elsewhere.keys() - glance.owned_runs:
            self._taps_elsewhere.pop(gone).cancel()
        for run in glance.owned_runs - self._taps_elsewhere.keys():
            self._taps_elsewhere[run] = scope = trio.CancelScope()
            lookout.start_soon(partial(self._tap_elsewhere, run[0], scope), "m4trix context follower")

    async def _tap_elsewhere(self, run_id: str, scope: trio.CancelScope) -> None:
        """While the run cannot be reached, `watch` tells its plane through the store that it has a client."""
        where = Locator(self._services, self._log.key, run_id, None)
        with scope:
            while True:
                with suppress(Exception):  # only transient events are lost, and the lookout logs a failing store
                    access = await where.watch(is_client=True)
                    if access is None or isinstance(access, RunHere | EndedRun):
                        return
                    ended = trio.Event()
                    tap = _Tap(self._services, self._log.channel, self._on_live_event, ended.set)
                    async with access.follow(tap, is_client=True):
                        self._read_soon()
                        await ended.wait()
                await trio.sleep(RETRY_SECONDS)

    def _close_tap(self, held: ExitStack) -> None:
        if held in self._taps_here:
            self._taps_here.remove(held)
            held.close()

    def _close_taps(self) -> None:
        for held in list(self._taps_here):
            self._close_tap(held)
        for scope in self._taps_elsewhere.values():
            scope.cancel()
