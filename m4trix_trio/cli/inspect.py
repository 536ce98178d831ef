"""Reading stored sessions, a page at a time, with nothing written."""

import datetime
import os
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from importlib import resources
from pathlib import Path

import click
import msgspec

from m4trix_trio import StoredEvent
from m4trix_trio.stores import START, Store, StoreKey

from .database import Database
from .terminal import as_line, as_text

PAGE_EVENTS = 200


@asynccontextmanager
async def open_stored(db: Database, key: StoreKey) -> AsyncIterator[Store]:
    """The store, if it has this session. A missing file is not made."""
    if not db.is_missing:
        async with db.open(read_only=True) as store:
            if (await store.read_context(key, limit=1)).events:
                yield store
                return
    raise unknown_session(db, key.context_id)


def unknown_session(db: Database, session_id: str) -> click.ClickException:
    return click.ClickException(f"There is no session {session_id!r} in {db}. `m4trix sessions` lists them.")


async def each_event(store: Store, key: StoreKey, handle: Callable[[StoredEvent], object]) -> None:
    page = await store.read_context(key, after=START, limit=PAGE_EVENTS)
    while page.events:
        for event in page.events:
            handle(event)
        if (page := await store.read_context(key, after=page.head, limit=PAGE_EVENTS)).reset:
            raise click.ClickException("The session was deleted while it was being read.")


def print_line(event: StoredEvent) -> None:
    meta, payload = event.meta, event.data[:640].decode(errors="ignore")
    who = meta.agent_id or "-"
    print(as_line(f"{_when(meta.ts)}  {meta.run_id[:8]:8}  {who:10} {event.name:22} ") + as_line(payload, 160))


def print_json(event: StoredEvent) -> None:
    sys.stdout.buffer.write(as_text(event.to_json().decode()).encode() + b"\n")


async def write_html(store: Store, key: StoreKey, path: Path) -> None:
    """The page draws itself from the events, which it holds as JSON that no text can break out of."""
    head, tail = resources.files(__package__).joinpath("timeline.html").read_bytes().split(b"<!--events-->")
    if os.path.exists(path) and not os.path.isfile(path):  # noqa: ASYNC240
        raise click.ClickException(f"--html needs an ordinary file, and {path} is not one.")
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # a read that fails leaves an older page as it is
        draft = Path(folder, "page")
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as page:  # noqa: ASYNC230
            page.write(head)
            await each_event(store, key, lambda event: page.write(event.to_json().replace(b"<", rb"\u003c") + b"\n"))
            page.write(tail)
        os.replace(draft, path)


async def list_sessions(db: Database, namespace: str) -> None:
    if db.is_missing:
        return
    rows = []
    async with db.open(read_only=True) as store:
        for key in await store.list_contexts(namespace):
            first, last = [(await store.read_context(key, limit=1, after=after)).events for after in (START, None)]
            if first and last:
                payload = first[0].payload
                opening = payload.get("text") if isinstance(payload, dict) else None
                about = opening if isinstance(opening, str) else msgspec.json.encode(payload).decode()
                rows.append((last[0].meta.ts, as_line(key.context_id), as_line(about, 60)))
    for ts, session_id, about in sorted(rows, reverse=True):
        print(f"{session_id}  {_when(ts)[:16]}  {about}")


def _when(ts: int) -> str:
    return datetime.datetime.fromtimestamp(ts / 1000).isoformat(" ", "milliseconds")
