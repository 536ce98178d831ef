"""Appending to history in SQL tables, with the claims and rows of the runs, for many runs in one transaction.

A context's row is locked before its events or its line are touched, and stays so until the commit. So its positions
are committed in order, whoever writes. Rows are locked in the order of their keys, so that writers do not deadlock.

A few checks find the appends that may have to be refused. When they find none, no statement depends on another's
result, and PostgreSQL takes them all in one round trip. To keep it so, look at no rows before the function that
`_append_part` returns.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

from ...core.envelope import StoredEvent, new_id, now_ms
from ...core.errors import ArgumentError, ContextExpiredError, DuplicateRunError, FencedError
from ..interface import ANY, AnyHead, StoreKey, context_busy, duplicate_run
from ..ledger import NOBODY, CancelledInStoreError, Claim, ClaimLostError, Entry
from ..run_info import RunSummary
from .database import Connection
from .events import SqlLog
from .questions import write_waits_and_effects

_BYTES_AT_ONCE = 32 * 1024 * 1024
#: Joins `given` to its contexts.
_CONTEXTS = "given CROSS JOIN contexts WHERE contexts.namespace = given.namespace AND contexts.context_id = given.name"
_HELD = f"claims.token = given.token AND claims.fence = given.fence AND claims.owner <> '{NOBODY}'"
#: The place in line of a run that found its context free. Runs that never wait have the place 0.
_FIRST_PLACE = 1

_encode = msgspec.json.Encoder().encode


class Append(msgspec.Struct, gc=False):
    key: StoreKey
    events: Sequence[StoredEvent]
    expected_head: str | AnyHead | None
    new_run: bool
    #: For a run of a plane. Only then may there be no events.
    entry: Entry | None = None

    @property
    def run_id(self) -> str:
        return self.events[0].stamp.run_id if self.entry is None else self.entry.run_id

    @property
    def locks(self) -> tuple[StoreKey, ...]:
        """The contexts whose rows or claims it locks. A child's first write checks its parent's claim."""
        parent_key = self.entry and self.entry.opening and self.entry.opening.parent_key
        return (self.key, parent_key) if parent_key else (self.key,)

    @property
    def on_busy(self) -> str:
        return "parallel" if self.entry is None or self.entry.opening is None else self.entry.opening.on_busy


def append_all(db: Connection, appends: Sequence[Append]) -> list[Any]:
    """Return the refusal of each, or else its cursor, or for one that joins a line whether it is first."""
    parts = db.at_once(lambda: [_append_part(db, part) for part in _independent_parts(appends)])
    return [result for read_results in parts for result in read_results()]


def _independent_parts(appends: Sequence[Append]) -> Iterator[Sequence[Append]]:
    """Split the group wherever the check of one append must see what an earlier one wrote."""
    first, keys, runs = 0, set[StoreKey](), set[tuple[StoreKey, str]]()
    for index, append in enumerate(appends):
        looks_at_context = append.expected_head is not ANY or append.on_busy not in ("parallel", "queue")
        run = append.key, append.run_id
        if run in runs or (looks_at_context and append.key in keys):
            yield appends[first:index]
            first, keys, runs = index, set(), set()
        keys.add(append.key)
        runs.add(run)
    yield appends[first:]


def _append_part(db: Connection, appends: Sequence[Append]) -> Callable[[], list[Any]]:
    """Write, and return a function that gives the results."""
    growth = _growth(appends)
    locked = _lock_contexts(db, growth)
    results: dict[int, Any] = {}
    for index in _suspects(db, appends, growth):
        log = SqlLog.of(db, appends[index].key, less=growth.get(appends[index].key, 0))
        if (result := _examine(db, log, appends[index])) is not None:
            results[index] = result
    accepted = [append for index, append in enumerate(appends) if index not in results]
    _shrink(db, [appends[index] for index in results])
    _insert_events(db, accepted, _growth(accepted) if results else growth)
    opened = _write_claims(db, accepted)
    _write_rows(db, accepted)
    write_waits_and_effects(db, [append.entry for append in accepted if append.entry])
    gone = [append.key for index, append in enumerate(appends) if index in results or _only_withdraws(append)]
    _delete_if_empty(db, gone)

    def read_results() -> list[Any]:
        contexts, places = {row[:2]: row[2:] for row in locked}, dict(opened)
        ends = {key: size - growth[key] for key, (_, size) in contexts.items()}
        for index, append in enumerate(appends):
            if index in results:
                continue
            if append.events:
                ends[append.key] += len(append.events)
                results[index] = f"{contexts[append.key][0]}:{ends[append.key] - 1}"
            else:
                results[index] = append.entry is not None and places.get(append.entry.claim[0]) == _FIRST_PLACE
        return [results[index] for index in range(len(appends))]

    return read_results


def _only_withdraws(append: Append) -> bool:
    return not append.events and append.entry is not None and append.entry.progress is None


def _growth(appends: Sequence[Append]) -> dict[StoreKey, int]:
    """For each context that has to be locked, how many events it gets."""
    growth: dict[StoreKey, int] = {}
    for append in appends:
        if append.events or append.new_run or _only_withdraws(append):
            growth[append.key] = growth.get(append.key, 0) + len(append.events)
    return growth


def _lock_contexts(db: Connection, growth: dict[StoreKey, int]) -> Sequence[Any]:
    """Make each context's row what it will be if nothing is refused, and return its key, generation and size.

    A cursor is only ever compared within its context, so contexts that are made together can share a generation.
    """
    return db.with_rows(
        "namespace, name, growth",
        sorted((*key, count) for key, count in growth.items()),
        "INSERT INTO contexts (namespace, context_id, size, generation, written) SELECT *, ?, ? FROM given WHERE true"
        " ON CONFLICT (namespace, context_id)"
        " DO UPDATE SET size = contexts.size + excluded.size, written = excluded.written"
        " RETURNING namespace, context_id, generation, size",
        new_id(),
        now_ms(),
    )


# Checking


def _suspects(db: Connection, appends: Sequence[Append], growth: dict[StoreKey, int]) -> list[int]:
    """The indexes of the appends that are stored already, or must be refused. This locks the claims of the rest."""
    claims, events, new_runs, heads = [], [], [], []
    for index, append in enumerate(appends):
        key, entry = append.key, append.entry
        if entry and (claim := entry.opening.parent if entry.opening else entry.claim):
            claims.append((index, *claim, int(entry.unless_cancelled)))
        # A run repeats a batch only whole.
        for event in append.events[-1:] if entry else append.events:
            events.append((index, *key, event.event_id))
        if append.new_run:
            new_runs.append((index, *key, append.run_id, int(append.on_busy == "reject")))
        if (head := append.expected_head) is not ANY:
            generation, _, position = (head or ":-1").rpartition(":")
            size = int(position) + 1 if position.lstrip("-").isdecimal() and len(position) < 18 else -1
            heads.append((index, *key, generation, size + growth[key]))
    is_held = f"SELECT 1 FROM claims WHERE {_HELD} AND (given.strict = 0 OR cancel IS NULL){db.for_update}"
    is_stored = _has_event("event_id")
    has_claim = "SELECT 1 FROM claims WHERE context = contexts.id AND run_id = given.id"
    is_taken = f"{_has_event('run_id')} OR EXISTS ({has_claim})"
    first_place = "SELECT min(place) FROM claims WHERE context = contexts.id"
    queries: list[tuple[str, Sequence[Sequence[object]], str]] = [
        ("number, token, fence, strict", claims, f"given WHERE NOT EXISTS ({is_held})"),
        ("number, namespace, name, id", events, f"{_CONTEXTS} AND {is_stored}"),
        (
            "number, namespace, name, id, rejects",
            new_runs,
            f"{_CONTEXTS} AND ({is_taken} OR given.rejects = 1 AND ({first_place}) IS NOT NULL)",
        ),
        (
            "number, namespace, name, generation, size",
            heads,
            f"{_CONTEXTS} AND (contexts.size <> given.size OR given.generation NOT IN ('', contexts.generation))",
        ),
    ]
    found = [db.check(columns, rows, f"SELECT number FROM {source}") for columns, rows, source in queries if rows]
    return sorted({number for rows in found for (number,) in rows})


def _has_event(column: str) -> str:
    """True if an event of the context has `given.id` in this column. It takes one step into the index of the two.

    Given two equalities, PostgreSQL may expect few events in the context, and read them all through another index.
    Only the right index has this order.
    """
    rest = f"FROM events WHERE context = contexts.id AND {column} >= given.id"
    return f"(SELECT {column} {rest} ORDER BY {column} LIMIT 1) = given.id"


def _examine(db: Connection, log: SqlLog, append: Append) -> Any:
    """The refusal of a suspect, or its earlier result if it is a repeat. None if it may be written after all."""
    key, entry, events = append.key, append.entry, append.events
    try:
        if events and (cursor := log.cursor_of(events[-1].event_id)) is not None:
            return cursor
        if entry is not None and (result := _examine_claim(db, log, key, entry, has_events=bool(events))) is not None:
            return result
        if events:
            log.append(key, events, append.expected_head, append.new_run)
        if append.new_run:
            query = "SELECT 1 FROM claims WHERE context = ? AND run_id = ?"
            if log.has_run(append.run_id) or db.execute(query, log.id, append.run_id):
                raise duplicate_run(key, append.run_id)
    except (FencedError, DuplicateRunError, ArgumentError) as refusal:
        return refusal
    return context_busy(key) if append.on_busy == "reject" else None


def _examine_claim(db: Connection, log: SqlLog, key: StoreKey, entry: Entry, *, has_events: bool) -> Any:
    def look(token: str) -> Any:
        rows = db.execute("SELECT fence, owner, cancel, place FROM claims WHERE token = ?", token)
        return rows[0] if rows else None

    if entry.opening is not None and (made := look(entry.claim[0])):
        return made[3] == _FIRST_PLACE
    if (claim := entry.opening.parent if entry.opening else entry.claim) is None:
        return None
    if (row := look(claim[0])) and row[0] == claim[1] and row[1] != NOBODY:
        return CancelledInStoreError(row[2]) if entry.unless_cancelled and row[2] is not None else None
    query = "SELECT 1 FROM events WHERE context = ? AND event_id > ? AND event_id < ? LIMIT 1"
    if row or entry.opening or not has_events or db.execute(query, log.id, claim[0], f"{claim[0]}."):
        return ClaimLostError("Another plane has taken the run over.")
    return ContextExpiredError(f"Context {key.context_id!r} was deleted, or this run lost its place in it.")


# Writing


def _shrink(db: Connection, refused: Sequence[Append]) -> None:
    db.with_rows(
        "namespace, name, growth",
        [(*key, count) for key, count in _growth(refused).items() if count],
        "UPDATE contexts SET size = size - given.growth FROM given"
        " WHERE contexts.namespace = given.namespace AND contexts.context_id = given.name",
    )


def _insert_events(db: Connection, appends: Sequence[Append], growth: dict[StoreKey, int]) -> None:
    """Each context's size counts these events already, so their positions are counted back from it."""
    left, rows, size = dict(growth), list[tuple[object, ...]](), 0
    statement = (
        "INSERT INTO events (context, position, event_id, run_id, name, body)"
        f" SELECT contexts.id, contexts.size - back, given.id, run_id, event_name, body FROM {_CONTEXTS}"
    )
    columns = "namespace, name, back, id, run_id, event_name, body"
    for append in appends:
        (namespace, name), back = append.key, left.get(append.key, 0)
        for event in append.events:
            body = event.to_json()
            rows.append((namespace, name, back, event.event_id, event.stamp.run_id, event.name, body))
            back -= 1
            if (size := size + len(body)) > _BYTES_AT_ONCE:
                db.with_rows(columns, rows, statement)
                rows, size = [], 0
        left[append.key] = back
    db.with_rows(columns, rows, statement)


def _write_claims(db: Connection, appends: Sequence[Append]) -> Sequence[Any]:
    """Return the token and the place of each new claim."""
    ahead: dict[StoreKey, int] = {}  # the new claims of each context so far, which one statement does not see
    opened, going_on, over, interrupting = [], [], [], []
    for append in appends:
        if (entry := append.entry) is None:
            continue
        if (new := entry.opening) is not None and entry.progress is not None:
            fixed = entry.run_id, new.network, new.family, new.owner, int(new.is_recoverable), new.start
            waits = int(new.on_busy != "parallel")
            ahead[append.key] = (behind := ahead.get(append.key, 0)) + 1
            opened.append((*append.key, waits, behind, entry.claim[0], *fixed, entry.progress, int(entry.is_decided)))
            if new.on_busy == "interrupt":
                interrupting.append(append.key)
        elif entry.progress is not None:
            going_on.append((entry.claim[0], entry.progress, int(entry.is_decided)))
        elif new is None:
            over.append(entry.claim[:1])
    db.with_rows("token", over, "DELETE FROM claims WHERE token IN (SELECT token FROM given)")
    db.with_rows(
        "token, progress, decided",
        going_on,
        "UPDATE claims SET progress = given.progress, decided = given.decided FROM given"
        " WHERE claims.token = given.token",
    )
    db.with_rows(
        "namespace, name",
        interrupting,
        f"{CANCEL} AND place IS NOT NULL AND context IN (SELECT contexts.id FROM {_CONTEXTS})",
        "interrupted",
    )
    columns = "token, run_id, network, family, owner, recoverable, start, progress, decided"
    next_place = f"SELECT coalesce(max(place) + 2, {_FIRST_PLACE}) FROM claims WHERE context = contexts.id"
    return db.with_rows(
        f"namespace, name, waits, behind, {columns}",
        opened,
        f"INSERT INTO claims (context, place, fence, deaths, due, {columns})"
        f" SELECT contexts.id, CASE waits WHEN 0 THEN 0 ELSE ({next_place}) + 2 * behind END, 0, 0, 0, {columns}"
        f" FROM {_CONTEXTS} RETURNING token, place",
    )


def rejoin_lines(db: Connection, runs: Sequence[tuple[StoreKey, Claim]]) -> list[bool | None]:
    """Put each run at the end of its line, and return whether it is first. None means that its claim is stale."""
    last = "SELECT max(place) FROM claims AS others WHERE others.context = claims.context"
    ahead, rows = dict.fromkeys((key for key, _ in runs), 0), []
    for key, claim in runs:
        rows.append((*claim, 2 * ahead[key]))
        ahead[key] += 1

    def rejoin() -> Sequence[Any]:
        _lock_contexts(db, dict.fromkeys(ahead, 0))
        return db.with_rows(
            "token, fence, behind",
            rows,
            f"UPDATE claims SET place = coalesce(place, coalesce(({last}) + 2, {_FIRST_PLACE}) + behind) FROM given"
            f" WHERE {_HELD} RETURNING claims.token, place",
        )

    found = dict(db.at_once(rejoin))
    return [found[token] == _FIRST_PLACE if token in found else None for _, (token, _) in runs]


#: Stores the reason for cancelling some runs. One that has no owner is then due, even if planes have refused it.
CANCEL = "UPDATE claims SET cancel = ?, due = 0, refused_by = NULL WHERE cancel IS NULL AND decided = 0"


def _write_rows(db: Connection, appends: Sequence[Append]) -> None:
    rows = [_row(each, each.entry.summary) for each in appends if each.entry and each.entry.summary]
    changing = "status", "kind", "ended", "usage", "own_usage", "error"
    db.with_rows(
        "namespace, name, run_id, parent_id, started, status, kind, ended, usage, own_usage, error",
        rows,
        f"INSERT INTO runs (context, namespace, run_id, parent_id, started, {', '.join(changing)})"
        " SELECT contexts.id, given.namespace, run_id, nullif(parent_id, ''), started, status, nullif(kind, ''),"
        f" nullif(ended, 0), nullif(usage, ''), nullif(own_usage, ''), nullif(error, '') FROM {_CONTEXTS}"
        f" ON CONFLICT (context, run_id) DO UPDATE SET {', '.join(f'{name} = excluded.{name}' for name in changing)}",
    )


def _row(append: Append, summary: RunSummary) -> tuple[object, ...]:
    """A column of nothing but NULLs would have no type, so each has an empty value that stands for NULL."""
    started = _microseconds(append.events[0]) if append.events else 0
    ended = 0 if summary.status in ("running", "waiting") else _microseconds(append.events[-1])
    usages = ("" if usage is None else _encode(usage).decode() for usage in (summary.usage, summary.own_usage))
    known = append.run_id, summary.parent_id or "", started, summary.status, summary.kind or "", ended
    return *append.key, *known, *usages, summary.error or ""


def _microseconds(event: StoredEvent) -> int:
    return int(event.time * 1_000_000) or event.stamp.ts * 1000


def _delete_if_empty(db: Connection, keys: Sequence[StoreKey]) -> None:
    is_in_use = "SELECT 1 FROM claims WHERE context = contexts.id"
    empty = f"SELECT contexts.id FROM {_CONTEXTS} AND size = 0 AND NOT EXISTS ({is_in_use})"
    db.with_rows("namespace, name", keys, f"DELETE FROM contexts WHERE id IN ({empty})")
