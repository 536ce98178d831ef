"""Writing a feed as Server-Sent Events.

No frame can be broken: an event's name is printable, its JSON has no line break, and the parts of an id are encoded.
"""

import secrets
import time
from collections.abc import Callable, Collection

import trio
from starlette.requests import ClientDisconnect

from m4trix_trio import (
    Feed,
    Meta,
    PlaneClosedError,
    RunCancelledError,
    RunHandedOverError,
    RunUnavailableError,
    StoredEvent,
    TransportError,
    WireEvent,
)

from .exchange import Exchange
from .ids import encoded, headers
from .refusals import refusal_for

#: A client that cannot take a heartbeat in this many seconds loses its place in line.
QUEUED_WRITE_SECONDS = 5
#: A run whose agent answers at once ends within this many turns of the scheduler, and then takes one write, not two.
TURNS_BEFORE_WRITING = 4
PING = b": ping\n\n"
HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
_FAILURES = {
    "run-unavailable": ("RunUnavailableError", "The run has no end, and no server that is running it answers."),
    "stream-error": ("StreamError", "The stream failed. Resume it from its last event."),
}


def is_wanted(event: WireEvent, names: Collection[str] | None) -> bool:
    """`names` keeps only those events, beside the runtime's own."""
    return names is None or event.name in names or event.name.startswith("m4trix:")


def frame(event: WireEvent, id: bytes | None = None) -> bytes:
    id_line = b"" if id is None else b"id: %s\n" % id
    return b"%sevent: %s\ndata: %s\n\n" % (id_line, event.name.encode(), event.json)


async def write_stream(
    exchange: Exchange,
    feed: Feed,
    names: Collection[str] | None,
    heartbeat: float,
    log: Callable[[str, Exception], None],
) -> None:
    context_id, run_id = encoded(feed.run.context_id), encoded(feed.run.id)
    prefix = f"{context_id}/{run_id}/".encode()
    if not exchange.begun:
        await exchange.begin(200, {**HEADERS, "x-context-id": context_id, "x-run-id": run_id})
    frames = [] if feed.start_id is None else [b"id: %s%s\n\n" % (prefix, encoded(feed.start_id).encode())]
    for _ in range(TURNS_BEFORE_WRITING):
        await trio.lowlevel.cancel_shielded_checkpoint()
    batch, due = feed.ready(), trio.current_time()
    while True:
        for event in batch:
            if is_wanted(event, names):
                frames.append(frame(event, None if event.id is None else prefix + encoded(event.id).encode()))
        last = bool(batch) and batch[-1].ends_run
        if frames or trio.current_time() >= due:
            await exchange.write(b"".join(frames) or PING, last=last)
            frames, due = [], trio.current_time() + heartbeat
        if last:
            return
        if not (batch := feed.ready()):
            try:
                batch = await feed.next_within(due - trio.current_time())
            except (PlaneClosedError, RunHandedOverError, TransportError):
                # The run goes on elsewhere, and a client comes back when a stream just stops.
                await exchange.write(b"", last=True)
                return
            except RunUnavailableError:
                batch = [_failure(feed, "run-unavailable")]
            except Exception as error:
                log(f"The stream of run {feed.run.id!r} failed.", error)
                batch = [_failure(feed, "stream-error")]


async def keep_alive(exchange: Exchange, context_id: str, run_id: str, heartbeat: float) -> None:
    """Send the headers of a run that is waiting for its turn, and then heartbeats until this is cancelled."""
    data = b""
    while True:
        # The stream goes on after the cancellation, so that must not cut a write short.
        with trio.CancelScope(relative_deadline=QUEUED_WRITE_SECONDS, shield=True) as writing:
            if not exchange.begun:
                await exchange.begin(200, HEADERS | headers(context_id, run_id))
            await exchange.write(data, last=False)
        if writing.cancelled_caught:
            raise ClientDisconnect
        await trio.sleep(heartbeat)
        data = PING


async def end_unstarted(exchange: Exchange, context_id: str, run_id: str, error: Exception) -> None:
    """End the stream of a run that left the line without starting. It is too late to say so with a status."""
    if isinstance(error, RunCancelledError):
        event = _unstored(context_id, run_id, "m4trix:run.cancelled", {"reason": error.outcome.reason})
    else:
        why = refusal.error if (refusal := refusal_for(error)) else "internal_error"
        details = {"name": "RunNotStartedError", "message": f"The run did not start: {why}.", "kind": "not-started"}
        event = _unstored(context_id, run_id, "m4trix:run.failed", {"error": details})
    await exchange.write(frame(event), last=True)


def _failure(feed: Feed, kind: str) -> WireEvent:
    """The run itself may well go on."""
    name, message = _FAILURES[kind]
    payload = {"error": {"name": name, "message": message, "kind": kind}}
    return _unstored(feed.run.context_id, feed.run.id, "m4trix:run.failed", payload)


def _unstored(context_id: str, run_id: str, name: str, payload: object) -> WireEvent:
    """An ending of the stream's own. It is not in history, so it has no id."""
    meta = Meta(run_id, context_id, secrets.token_hex(16), time.time_ns() // 1_000_000, 0)
    return WireEvent(name, None, StoredEvent.of(name, meta, payload).to_wire())
