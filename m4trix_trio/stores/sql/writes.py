"""Changing history in SQL tables.

A context's row is locked before its events are touched, and stays so until the commit. So its positions are
committed in order, whoever writes. Rows are locked in the order of their keys, so that writers do not deadlock.
"""

from collections.abc import Iterator, Sequence

import msgspec

from ...core.envelope import StoredEvent, new_id, now_ms
from ...core.errors import ArgumentError, ContextExpiredError, DuplicateRunError, FencedError
from ..interface import AnyHead, StoreKey
from ..ledger import Claim, Entry
from .database import Connection
from .events import EventRow, SqlLog

_BYTES_AT_ONCE = 32 * 1024 * 1024
CONTEXTS_AT_ONCE = 500
#: The claim has the run's current fence.
_CURRENT = "runs.token = given.token AND runs.fence = given.fence"


class Append(msgspec.Struct, gc=False):
    key: StoreKey
    events: Sequence[StoredEvent]
    expected_head: str | AnyHead | None
    new_run: bool
    #: For a run that can be recovered. Only then may there be no events.
    entry: Entry | None = None


class RunRecords:
    """The rows of `runs` that a group of appends changes. Changing a row also checks its fence."""

    def __init__(self, db: Connection, entries: Sequence[Entry]) -> None:
        self._db = db
        self._opened: list[tuple[object, ...]] = []
        going_on = [(*each.claim, each.progress) for each in entries if each.progress and not each.opening]
        ended = [each.claim for each in entries if each.progress is None]
        parents = [each.opening.parent for each in entries if each.opening and each.opening.parent]
        select = f"SELECT runs.token, runs.fence FROM given CROSS JOIN runs WHERE {_CURRENT}"
        update = (
            f"UPDATE runs SET progress = given.progress FROM given WHERE {_CURRENT} RETURNING runs.token, runs.fence"
        )
        delete = "DELETE FROM runs WHERE (token, fence) IN (SELECT token, fence FROM given) RETURNING token, fence"
        self._held: set[Claim] = {
            *db.with_rows("token, fence", parents, select + db.for_update),
            *db.with_rows("token, fence, progress", going_on, update),
            *db.with_rows("token, fence", ended, delete),
        }

    def admits(self, entry: Entry) -> bool:
        claim = entry.opening.parent if entry.opening else entry.claim
        return claim is None or claim in self._held

    def refusal(self, key: StoreKey, entry: Entry) -> Exception:
        query = "SELECT 1 FROM events WHERE context = ? AND event_id > ? AND event_id < ? LIMIT 1"
        token = entry.claim[0]
        if entry.opening or self._db.execute(query, SqlLog.of(self._db, key).id, token, f"{token}."):
            return FencedError("Another plane has taken the run over.")
        return ContextExpiredError(f"Context {key.context_id!r} was deleted while this run was live in it.")

    def open(self, entry: Entry, context: int, run_id: str) -> None:
        """The entry's events are new to the store."""
        if (opening := entry.opening) is not None:
            row = *entry.claim, context, run_id, opening.network, opening.family, opening.owner, opening.charter
            self._opened.append((*row, entry.progress))

    def save(self) -> None:
        columns = "token, fence, context, run_id, network, family, owner, charter, progress"
        self._db.with_rows(columns, self._opened, f"INSERT INTO runs ({columns}, deaths) SELECT *, 0 FROM given")


def append_all(db: Connection, appends: Sequence[Append]) -> list[str | Exception]:
    """Return the cursor or the refusal of each. However many there are, it usually takes three statements."""
    growth: dict[StoreKey, int] = {}
    for append in appends:
        if append.events:
            growth[append.key] = growth.get(append.key, 0) + len(append.events)
    logs = _lock(db, growth)
    _look_up(db, logs, [append for append in appends if append.events])
    records = RunRecords(db, [append.entry for append in appends if append.entry])
    results: list[str | Exception] = []
    for append in appends:
        try:
            results.append(_append(logs.get(append.key), append, records))
        except (FencedError, ContextExpiredError, DuplicateRunError, ArgumentError) as refusal:
            results.append(refusal)
    records.save()
    columns = "context, position, event_id, run_id, name, body"
    for rows in _in_parts([row for log in logs.values() for row in log.added]):
        db.with_rows(columns, rows, f"INSERT INTO events ({columns}) SELECT * FROM given")
    short = [(log.id, log.size) for key, log in logs.items() if len(log.added) < growth[key]]
    db.with_rows("id, size", short, "UPDATE contexts SET size = given.size FROM given WHERE contexts.id = given.id")
    _delete(db, [(id,) for id, size in short if not size])
    return results


def _append(log: SqlLog | None, append: Append, records: RunRecords) -> str:
    entry, events = append.entry, append.events
    # The record goes with the run's end, so an end that is repeated finds none.
    if entry and not records.admits(entry) and (entry.progress or not log or events[-1].event_id not in log.positions):
        raise records.refusal(append.key, entry)
    if log is None or not events:
        return ""
    size, cursor = log.size, log.append(append.key, events, append.expected_head, append.new_run)
    if entry is not None and log.size > size:
        records.open(entry, log.id, events[0].stamp.run_id)
    return cursor


def _lock(db: Connection, growth: dict[StoreKey, int]) -> dict[StoreKey, SqlLog]:
    """Make each context's row what it will be if nothing is refused, and return its log as it was.

    A cursor is only ever compared within its context, so those made together can share a generation.
    """
    rows = db.with_rows(
        "namespace, context_id, growth",
        sorted((*key, count) for key, count in growth.items()),
        "INSERT INTO contexts (namespace, context_id, size, generation, updated) SELECT *, ?, ? FROM given WHERE true"
        " ON CONFLICT (namespace, context_id)"
        " DO UPDATE SET size = contexts.size + excluded.size, updated = excluded.updated"
        " RETURNING namespace, context_id, id, generation, size",
        new_id(),
        now_ms(),
    )
    return {row[:2]: SqlLog(db, row[2], row[3], row[4] - growth[row[:2]]) for row in rows}


def _look_up(db: Connection, logs: dict[StoreKey, SqlLog], appends: Sequence[Append]) -> None:
    """Tell each log which of the events and new runs it has already."""
    known = [(logs[append.key], append) for append in appends if logs[append.key].size]
    by_id = {log.id: log for log, _ in known}
    events = [(log.id, event.event_id) for log, append in known for event in append.events]
    position = "SELECT position FROM events WHERE context = given.context AND event_id = given.id"
    query = f"SELECT context, id, ({position}) FROM given WHERE ({position}) IS NOT NULL"
    for context, event_id, found in db.with_rows("context, id", events, query):
        by_id[context].positions[event_id] = found
    runs = [(log.id, append.events[0].stamp.run_id) for log, append in known if append.new_run]
    first = "SELECT min(position) FROM events WHERE context = given.context AND run_id = given.id"
    for context, run_id in db.with_rows(
        "context, id", runs, f"SELECT context, id FROM given WHERE ({first}) IS NOT NULL"
    ):
        by_id[context].runs.add(run_id)


def _in_parts(rows: list[EventRow]) -> Iterator[list[EventRow]]:
    first = size = 0
    for index, row in enumerate(rows):
        if (size := size + len(row[-1])) > _BYTES_AT_ONCE:
            yield rows[first:index]
            first, size = index, len(row[-1])
    yield rows[first:]


def delete_contexts(db: Connection, condition: str, parameters: Sequence[object]) -> list[StoreKey]:
    """Delete the first `CONTEXTS_AT_ONCE` that meet a condition, and return their keys."""
    query = f"SELECT id, namespace, context_id FROM contexts WHERE {condition} ORDER BY namespace, context_id LIMIT ?"
    rows = db.execute(query + db.for_update, *parameters, CONTEXTS_AT_ONCE)
    _delete(db, [row[:1] for row in rows])
    return [StoreKey(*row[1:]) for row in rows]


def _delete(db: Connection, ids: Sequence[tuple[int]]) -> None:
    for table, column in ("runs", "context"), ("events", "context"), ("contexts", "id"):
        db.with_rows("id", ids, f"DELETE FROM {table} WHERE {column} IN (SELECT id FROM given)")
