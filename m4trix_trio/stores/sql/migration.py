"""Bringing a store up to the newest format version, inside one transaction of its caller.

Format 3 has a row for each run, which older stores only imply in their events. The runs are listed in a scratch table,
and read from there a page at a time, so memory is bounded and every step follows an index. Events are never written.
Whatever is read from them comes as hex, since a driver would fail a whole page for one value that is not UTF-8.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any, TypeVar

import msgspec

from ...core.envelope import Meta, place_of, token_of
from ...core.errors import StoreError
from ...core.lifecycle import FailureKind
from ...core.usage import Usage
from ..interface import OWN_NAMESPACES
from .database import Connection
from .schema import FORMAT_VERSION, migrations_from

T = TypeVar("T")

ROWS_AT_ONCE = 500
BYTES_AT_ONCE = 4 * 1024 * 1024
ABANDONED = "An earlier release of m4trix_trio stored no end for this run, and no record from which to recover it."

#: The first format versions with leases, and with a row for each run.
_WITH_LEASES, _WITH_ROWS = 2, 3
_END_PREFIX = "m4trix:run."
_STATUSES = "completed", "failed", "cancelled"
_LAST_MILLISECOND = 2**63 // 1000
#: The `parent_token` of a child whose start event, which alone names its parent, was transient.
_UNKNOWN_PARENT = "unknown"

_SCRATCH = """CREATE TABLE old_runs (
    id {serial} PRIMARY KEY,
    context {integer} NOT NULL,
    run_id {text} NOT NULL,
    first_event {integer} NOT NULL,
    last_event {integer} NOT NULL,
    token {text},
    parent_token {text},
    parent {integer},
    status {text},
    kind {text},
    started {integer},
    ended {integer},
    usage {text},
    own_usage {text}
)"""

_encode = msgspec.json.Encoder().encode


class _Event(msgspec.Struct):
    meta: Meta


class _Error(msgspec.Struct):
    kind: FailureKind | None = None


class _Ending(msgspec.Struct):
    error: _Error | None = None
    usage: Usage | None = None


class _EndEvent(msgspec.Struct):
    payload: _Ending


class _Invocation(msgspec.Struct):
    children: Usage | None = None


class _Progress(msgspec.Struct):
    """What is needed here of an unfinished run's record. Its `usage` leaves out the children of what is `underway`."""

    underway: dict[str, _Invocation] = {}
    usage: Usage | None = None


def migrate(db: Connection, version: int, types: dict[str, str]) -> None:
    """`types` has the database's column types, and as "hex" its expression for the hex digits of `{}`."""
    for statement in migrations_from(version, types):
        db.execute(statement)
    if 0 < version < _WITH_ROWS:
        db.execute(_SCRATCH.format(**types))
        _list_runs(db)
        _describe_runs(db, types["hex"].format)
        _find_parents(db)
        _find_own_usage(db)
        _leave_usage_to_unknown_parents(db)
        _complete_claims(db, types["hex"].format)
        _write_rows(db)
        db.execute("DROP TABLE old_runs")


def check_no_old_plane(db: Connection, version: int, store: object, now: int) -> None:
    """A live plane's runs would be taken from under it, and their work done twice. `now` is by the leases' clock."""
    if version != _WITH_LEASES:
        return
    ((expires,),) = db.execute("SELECT coalesce(max(expires), 0) FROM planes")
    if (left := expires - now) > 0:
        raise StoreError(
            f"{store} must be brought up to format version {FORMAT_VERSION}, but a server of an earlier release has a "
            "lease on it. Stop every such server, and start this one again. If they were killed, the last lease ends "
            f"in {math.ceil(left / 1000)} s. Nothing was changed."
        )


def _list_runs(db: Connection) -> None:
    """A run's last event is taken to be its end, if it has one."""
    db.execute(
        "INSERT INTO old_runs (context, run_id, first_event, last_event) SELECT context, run_id, min(position),"
        " coalesce(max(CASE WHEN name IN (?, ?, ?) THEN position END), max(position)) FROM events"
        f" WHERE (SELECT substr(namespace, 1, {len(OWN_NAMESPACES)}) FROM contexts WHERE id = context) <> ?"
        " GROUP BY context, run_id",
        *(_END_PREFIX + status for status in _STATUSES),
        OWN_NAMESPACES,
    )


def _of_event(value: str, which: str) -> str:
    return f"(SELECT {value} FROM events WHERE events.context = old_runs.context AND position = {which}_event)"


def _of_claim(value: str) -> str:
    its_own = "claims.context = old_runs.context AND claims.run_id = old_runs.run_id"
    return f"(SELECT {value} FROM claims WHERE {its_own} LIMIT 1)"


def _describe_runs(db: Connection, in_hex: Callable[[str], str]) -> None:
    sizes = f"{_of_event('length(body)', 'first')} + {_of_event('length(body)', 'last')}"
    ending = _of_event("CASE name WHEN ? THEN 0 WHEN ? THEN 1 WHEN ? THEN 2 END", "last")
    query = (
        f"SELECT id, {_of_event(in_hex('body'), 'first')}, {_of_event(in_hex('body'), 'last')}, {ending},"
        f" {_of_claim(in_hex('progress'))}, (SELECT written FROM contexts WHERE contexts.id = context)"
        " FROM old_runs WHERE id >= ? AND id <= ?"
    )
    columns = "token", "parent_token", "status", "kind", "started", "ended", "usage"
    changes = ", ".join(f"{name} = given.{name}" for name in columns)
    for low, high in _pages(_rows_in_order(db, "id", sizes)):
        rows = db.execute(query, *(_END_PREFIX + status for status in _STATUSES), low, high)
        db.with_rows(
            f"id, {', '.join(columns)}",
            [(id, *_describe(*rest)) for id, *rest in rows],
            f"UPDATE old_runs SET {changes}, own_usage = given.usage FROM given WHERE old_runs.id = given.id",
        )


def _describe(first: str, last: str, ending: int | None, record: str | None, written: int) -> tuple[object, ...]:
    """An empty value stands for NULL. For the time of a damaged event there is the other's, or else its context's."""
    start, end = (event and event.meta for event in (_read(first, _Event), _read(last, _Event)))
    times = [meta.ts for meta in (start, end) if meta and 0 <= meta.ts < _LAST_MILLISECOND] or [written]
    known = start or end
    token, parent_token = token_of(known.event_id) if known else "", _parent_token(start) if start else ""
    kind, usage, ended = None, None, times[-1] * 1000
    if ending is not None:
        payload = (_read(last, _EndEvent) or _EndEvent(_Ending())).payload
        status, kind, usage = _STATUSES[ending], payload.error.kind if payload.error else None, payload.usage
    elif record is not None:
        progress = _read(record, _Progress) or _Progress()
        status, usage, ended = "running", progress.usage, 0
        for each in progress.underway.values():
            usage = each.children.merged(usage) if each.children else usage
    else:
        status, kind = "failed", "abandoned"
    return token, parent_token, status, kind or "", times[0] * 1000, ended, _text(usage)


def _parent_token(first: Meta) -> str:
    """In a run that no agent started, an event's depth is at most the place of its cause. A child begins deeper."""
    cause = first.causation_id or ""
    if token_of(cause) != token_of(first.event_id):
        return token_of(cause)
    return _UNKNOWN_PARENT if first.depth > place_of(cause) else ""


def _find_parents(db: Connection) -> None:
    """The event that caused a child may have been transient, so the parent is found by the token in that event's id."""
    db.execute("CREATE INDEX old_runs_by_token ON old_runs (token, id)")
    parent = "SELECT other.id FROM old_runs AS other WHERE other.token = old_runs.parent_token ORDER BY other.token"
    db.execute(f"UPDATE old_runs SET parent = ({parent}, other.id LIMIT 1) WHERE parent_token <> ''")
    db.execute("CREATE INDEX old_runs_by_parent ON old_runs (parent, id)")


def _find_own_usage(db: Connection) -> None:
    """A run's own usage is what it used beyond its children."""
    parents_usage = "(SELECT other.usage FROM old_runs AS other WHERE other.id = old_runs.parent)"
    children = _rows_in_order(db, "parent, id", f"{parents_usage}, usage")
    rows: list[tuple[int, str]] = []
    update = "UPDATE old_runs SET own_usage = given.own_usage FROM given WHERE old_runs.id = given.id"
    for (parent, whole), family in groupby(children, lambda row: (row[0], row[2])):
        rows.append((parent, _text(_beyond(_usage(whole), (row[3] for row in family)))))
        if len(rows) == ROWS_AT_ONCE:
            db.with_rows("id, own_usage", rows, update)
            rows = []
    db.with_rows("id, own_usage", rows, update)


def _leave_usage_to_unknown_parents(db: Connection) -> None:
    """An unknown parent's own usage still includes its child's whole family, which must not count it again."""
    db.execute(
        "WITH RECURSIVE family (id) AS (SELECT id FROM old_runs WHERE parent_token = ?"
        " UNION SELECT old_runs.id FROM family JOIN old_runs ON old_runs.parent = family.id)"
        " UPDATE old_runs SET own_usage = '' WHERE id IN (SELECT id FROM family)",
        _UNKNOWN_PARENT,
    )


def _complete_claims(db: Connection, in_hex: Callable[[str], str]) -> None:
    """Give each unfinished run what format 2 did not record: its own usage, and whether its ending is decided."""
    query = (
        f"SELECT id, {_of_claim(in_hex('progress'))}, own_usage FROM old_runs"
        " WHERE id >= ? AND id <= ? AND status = 'running'"
    )
    update = (
        "UPDATE claims SET progress = given.progress, decided = given.decided FROM given"
        f" WHERE claims.token = (SELECT {_of_claim('claims.token')} FROM old_runs WHERE old_runs.id = given.id)"
    )
    for low, high in _pages(_rows_in_order(db, "id", _of_claim("length(progress)"))):
        rows = []
        for id, record, own_usage in db.execute(query, low, high):
            if (fields := _read(record, dict[str, msgspec.Raw])) is not None:  # else the plane that takes it reports it
                rows.append((id, _encode({**fields, "ownUsage": _usage(own_usage)}), int("ending" in fields)))
        db.with_rows("id, progress, decided", rows, update)


def _write_rows(db: Connection) -> None:
    db.execute(
        "INSERT INTO runs"
        " (context, run_id, namespace, parent_id, status, kind, started, ended, usage, own_usage, error)"
        " SELECT context, run_id, (SELECT namespace FROM contexts WHERE contexts.id = context),"
        " (SELECT other.run_id FROM old_runs AS other WHERE other.id = old_runs.parent), status, nullif(kind, ''),"
        " started, nullif(ended, 0), nullif(usage, ''), nullif(own_usage, ''), CASE kind WHEN 'abandoned' THEN ? END"
        " FROM old_runs",
        ABANDONED,
    )


def _rows_in_order(db: Connection, key: str, values: str) -> Iterator[Any]:
    """The scratch table's rows by an indexed key, which begins each. Those with a NULL in the key are left out."""
    after = [-1] * len(key.split(","))
    marks = ", ".join("?" * len(after))
    query = f"SELECT {key}, {values} FROM old_runs WHERE ({key}) > ({marks}) ORDER BY {key} LIMIT {ROWS_AT_ONCE}"
    while rows := db.execute(query, *after):
        yield from rows
        after = rows[-1][: len(after)]


def _pages(sizes: Iterator[tuple[int, int | None]]) -> Iterator[tuple[int, int]]:
    """The first and last id of each page. Rows with no size are passed over, and the row that fills a page ends it."""
    ids, total = list[int](), 0
    for id, size in sizes:
        if size is not None:
            ids.append(id)
            if (total := total + size) >= BYTES_AT_ONCE or len(ids) == ROWS_AT_ONCE:
                yield ids[0], ids[-1]
                ids, total = [], 0
    if ids:
        yield ids[0], ids[-1]


def _read(digits: str, shape: type[T]) -> T | None:
    """None if it is damaged."""
    with suppress(ValueError, msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(bytes.fromhex(digits), type=shape)
    return None


def _beyond(whole: Usage | None, parts: Iterator[str]) -> Usage | None:
    """What is left of a usage without these parts, with only the models that still have a share. None if nothing is."""
    if whole is None:
        return None
    for part in filter(None, map(_usage, parts)):
        whole = whole.beyond(part)
    shares = {model: share for model, share in whole.by_model.items() if any(msgspec.structs.astuple(share))}
    left = msgspec.structs.replace(whole, by_model=shares)
    return None if left == Usage() else left


def _usage(text: str) -> Usage | None:
    return msgspec.json.decode(text, type=Usage) if text else None


def _text(usage: Usage | None) -> str:
    return "" if usage is None else _encode(usage).decode()
