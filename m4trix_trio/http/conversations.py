"""A context's history and its followed events, as they are sent."""

from collections.abc import Callable, Collection

import msgspec
import trio

from m4trix_trio import ContextExpiredError, ContextFeed, HistoryPage, PlaneClosedError

from .exchange import Exchange
from .ids import encoded
from .sse import HEADERS, PING, frame, is_wanted


def history_as_json(context_id: str, page: HistoryPage, names: Collection[str] | None) -> bytes:
    events = [msgspec.Raw(event.json) for event in page.events if is_wanted(event, names)]
    cursors = {"before": page.before, "after": page.after, "more": page.has_more, "reset": page.reset}
    return msgspec.json.encode({"contextId": context_id, "events": events, **cursors})


async def write_followed(
    exchange: Exchange,
    context_id: str,
    feed: ContextFeed,
    names: Collection[str] | None,
    heartbeat: float,
    log: Callable[[str, Exception], None],
) -> None:
    """The stream has no last event. If it cannot go on it just stops, and the client comes back with its cursor."""
    await exchange.begin(200, {**HEADERS, "x-context-id": encoded(context_id)})
    frames, due = [f"id: {feed.start_id}\n\n".encode()], trio.current_time()
    while True:
        if frames or trio.current_time() >= due:
            await exchange.write(b"".join(frames) or PING, last=False)
            due = trio.current_time() + heartbeat
        try:
            batch = await feed.next_within(due - trio.current_time())
        except Exception as error:
            if not isinstance(error, PlaneClosedError | ContextExpiredError):
                log(f"The stream of context {context_id!r} failed.", error)
            await exchange.write(b"", last=True)
            return
        frames = [frame(each, each.id.encode() if each.id else None) for each in batch if is_wanted(each, names)]
