"""Writing a feed as Server-Sent Events.

No frame can be broken: an event's name is printable, its JSON has no line break, and the parts of an id are encoded.
"""

import secrets
import time
from collections.abc import Callable, Collection

import trio

from m4trix_trio import (
    Feed,
    Meta,
    PlaneClosedError,
    RunHandedOverError,
    RunUnavailableError,
    StoredEvent,
    TransportError,
    WireEvent,
)

from .exchange import Exchange
from .ids import encoded

_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
_FAILURES = {
    "run-unavailable": ("RunUnavailableError", "The run has no end, and no server that is running it answers."),
    "stream-error": ("StreamError", "The stream failed. Resume it from its last event."),
}


async def write_stream(
    exchange: Exchange,
    feed: Feed,
    names: Collection[str] | None,
    heartbeat: float,
    log: Callable[[str, Exception], None],
) -> None:
    """`names` keeps only those events, beside the runtime's own."""
    context_id, run_id = encoded(feed.run.context_id), encoded(feed.run.id)
    prefix = f"id: {context_id}/{run_id}/".encode()
    await exchange.begin(200, {**_HEADERS, "x-context-id": context_id, "x-run-id": run_id})
    frames = [] if feed.start_id is None else [b"%s%s\n\n" % (prefix, encoded(feed.start_id).encode())]
    batch, due = feed.ready(), trio.current_time()
    while True:
        for event in batch:
            if names is None or event.name in names or event.name.startswith("m4trix:"):
                id_line = b"" if event.id is None else b"%s%s\n" % (prefix, encoded(event.id).encode())
                frames.append(b"%sevent: %s\ndata: %s\n\n" % (id_line, event.name.encode(), event.json))
        last = bool(batch) and batch[-1].ends_run
        if frames or trio.current_time() >= due:
            await exchange.write(b"".join(frames) or b": ping\n\n", last=last)
            frames, due = [], trio.current_time() + heartbeat
        if last:
            return
        if not (batch := feed.ready()):
            try:
                with trio.move_on_at(due):
                    batch = await anext(feed)
            except (PlaneClosedError, RunHandedOverError, TransportError):
                # The run goes on elsewhere, and a client comes back when a stream just stops.
                await exchange.write(b"", last=True)
                return
            except RunUnavailableError:
                batch = [_failure(feed, "run-unavailable")]
            except Exception as error:
                log(f"The stream of run {feed.run.id!r} failed.", error)
                batch = [_failure(feed, "stream-error")]


def _failure(feed: Feed, kind: str) -> WireEvent:
    """It is not stored, so it has no id, and the run itself may well go on."""
    meta = Meta(feed.run.id, feed.run.context_id, secrets.token_hex(16), time.time_ns() // 1_000_000, 0)
    name, message = _FAILURES[kind]
    event = StoredEvent.of("m4trix:run.failed", meta, {"error": {"name": name, "message": message, "kind": kind}})
    return WireEvent(event.name, None, event.to_wire())
