"""One context's stored events on a bridge's channel, in wire form, with a cursor at each.

A store gives a cursor only for the end of a page. So a client's cursor is one of the store's and a count of the events
that follow it, which lets a client go on from the middle of a page on any store.
"""

import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Collection
from contextlib import suppress

import attrs

from ...core.envelope import StoredEvent, place_of
from ...core.errors import EventValidationError, Issue
from ...stores import START, EventPage, Store, StoreKey
from .feed import WireEvent

#: How many events are read from the store at once.
READ_EVENTS = 100
#: A page of history stops at the first of these, so a request costs little however few events are on the channel.
PAGE_EVENTS, PAGE_READS, PAGE_BYTES = 1000, 20, 1024 * 1024
_CURSOR = re.compile(r"([\w-]{1,2000})\.([0-9]{1,2})", re.ASCII)


def cursor_at(store_cursor: str, events_after: int = 0) -> str:
    """It needs no escaping in a URL or a header."""
    return f"{urlsafe_b64encode(store_cursor.encode()).decode().rstrip('=')}.{events_after}"


def _parts_of(name: str, cursor: str) -> tuple[str, int]:
    if match := _CURSOR.fullmatch(cursor):
        with suppress(ValueError):
            return urlsafe_b64decode(match[1] + "==").decode(), int(match[2])
    issue = Issue(name, "Expected a cursor from a page of history, or the id of a followed event")
    raise EventValidationError(f"The cursor is not valid at {issue}.", issues=[issue])


@attrs.frozen
class HistoryPage:
    """Part of a context's history on a bridge's channel, oldest first. It may be short or empty, and yet have more."""

    events: list[WireEvent]
    #: Pass it as `before` for the older page. None if there is none, and in a page that was read with `after`.
    before: str | None
    #: Pass it as `after`, to `history` or `follow_context`, for what follows this page.
    after: str
    #: Whether there may be more in the direction in which it was read.
    has_more: bool
    #: The cursor was of a history that has been deleted, so earlier pages are stale.
    reset: bool


@attrs.frozen
class ChannelHistory:
    store: Store
    key: StoreKey
    channel: str
    #: The events that are shown although they are on another channel, if a caller started a run with one.
    start_names: Collection[str]

    def shows(self, event: StoredEvent) -> bool:
        if self.channel in event.channels:
            return True
        return event.name in self.start_names and event.stamp.depth == 0 and place_of(event.event_id) == 1

    async def store_cursor(self, name: str, cursor: str) -> str:
        """One of another history is left for the store to recognize. `name` is the argument that gave it."""
        base, count = _parts_of(name, cursor)
        if count:
            page = await self.read_after(base, count)
            if page.head is not None and not page.reset:
                return page.head
        return base

    async def read_after(self, store_cursor: str, count: int = READ_EVENTS) -> EventPage:
        return await self.store.read_context(self.key, after=store_cursor, limit=count)

    async def page(self, before: str | None, after: str | None, limit: int) -> HistoryPage:
        is_forward, limit = after is not None, min(limit, PAGE_EVENTS)
        older = None if before is None else await self.store_cursor("before", before)
        newest = None if after is None else await self.store_cursor("after", after)
        events: list[WireEvent] = []
        reset = has_more = False
        for _ in range(PAGE_READS):
            count = min(limit - len(events), READ_EVENTS)
            if is_forward:
                page = await self.read_after(newest or START, count)
            else:
                page = await self.store.read_context(self.key, before=older, limit=count)
            if page.reset:
                events, newest, reset = [], None, True
            shown = [WireEvent(each.name, each.event_id, each.to_wire()) for each in page.events if self.shows(each)]
            if is_forward:
                events, newest, has_more = events + shown, page.head or newest, len(page.events) == count
            else:
                events, newest, has_more = shown + events, newest or page.head, page.cursor is not None
                older = page.cursor
            if not has_more or len(events) == limit or sum(len(each.json) for each in events) >= PAGE_BYTES:
                break
        return HistoryPage(events, older and cursor_at(older), cursor_at(newest or START), has_more, reset)
