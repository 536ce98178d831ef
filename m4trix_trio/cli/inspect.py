"""Reading stored sessions, a page at a time, with nothing written."""

import datetime
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import click
import msgspec

from m4trix_trio import StoredEvent, StoreFormatError
from m4trix_trio.stores import START, RunQuery, SqlStore, Store, StoreKey

from .database import Database
from .terminal import as_line, as_text, note

PAGE_EVENTS = 200
PRINCIPALS_SHOWN = 10


@asynccontextmanager
async def open_stored(db: Database, key: StoreKey) -> AsyncIterator[SqlStore]:
    """The store, if it has this session. A missing file is not made."""
    if not db.is_missing:
        async with db.open(read_only=True) as store:
            if await _exists(store, key):
                yield store
                return
    raise unknown_session(db, key.context_id)


async def _exists(store: Store, key: StoreKey) -> bool:
    try:
        return bool((await store.read_context(key, limit=1)).events)
    except StoreFormatError:  # a damaged one can still be deleted, and read up to the damage
        return True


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


async def list_sessions(db: Database, namespace: str) -> None:
    """A session that cannot be read fails the command, but only after the others are listed."""
    if db.is_missing:
        return
    rows, unreadable = [], []
    async with db.open(read_only=True) as store:
        for key in await store.list_contexts(namespace):
            try:
                if row := await _session_row(store, key):
                    rows.append(row)
            except (StoreFormatError, ValueError, OverflowError):  # or a payload or a time that is out of range
                unreadable.append(repr(key.context_id))
        if not rows and not unreadable:
            _say_where_sessions_are({key.namespace for key in await store.list_contexts()} - {namespace})
    for _, line in sorted(rows, reverse=True):
        print(line)
    if unreadable:
        sys.stdout.flush()
        raise click.ClickException(
            f"Sessions with an event that cannot be read are not listed: {', '.join(unreadable)}. Restore {db}."
        )


def _say_where_sessions_are(namespaces: set[str]) -> None:
    ids = sorted(each.removeprefix("principal:") for each in namespaces if each.startswith("principal:"))
    if StoreKey.namespace_of(None) in namespaces:
        note("There are sessions with no principal. To list them, leave out --principal.")
    if ids:
        more = f" and {len(ids) - PRINCIPALS_SHOWN} more" * (len(ids) > PRINCIPALS_SHOWN)
        shown = ", ".join(map(repr, ids[:PRINCIPALS_SHOWN]))
        note(f"There are sessions of the principals {shown}{more}. To list them, give --principal ID.")


async def _session_row(store: Store, key: StoreKey) -> tuple[int, str] | None:
    """When it was last used, and its line. None if it is a child run's, or has been deleted meanwhile."""
    first, last = [(await store.read_context(key, limit=1, after=after)).events for after in (START, None)]
    if not (first and last) or await _is_only_of_children(store, key, first[0]):
        return None
    payload, ts = first[0].payload, last[0].meta.ts
    opening = payload.get("text") if isinstance(payload, dict) else None
    about = opening if isinstance(opening, str) else msgspec.json.encode(payload).decode()
    return ts, f"{as_line(key.context_id)}  {_when(ts)[:16]}  {as_line(about, 60)}"


async def _is_only_of_children(store: Store, key: StoreKey, first: StoredEvent) -> bool:
    """Only a child run starts with an event that has a cause. A user may have gone on in its context later."""
    if first.meta.causation_id is None:
        return False
    with suppress(StoreFormatError):  # an older format lists no runs
        return not (await store.list_runs(RunQuery(namespace=key.namespace, context_id=key.context_id), limit=1)).runs
    return True


def _when(ts: int) -> str:
    return datetime.datetime.fromtimestamp(ts / 1000).isoformat(" ", "milliseconds")
