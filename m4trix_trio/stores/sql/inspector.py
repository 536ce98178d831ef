"""Reads for tools that look into a SQL store, such as the console. Nothing here writes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from datetime import datetime
from itertools import product
from operator import add, sub
from typing import Any

import msgspec

from ...core import checks
from ...core.envelope import StoredEvent, token_of
from ...core.usage import ModelUsage
from ..inspection import LoggedEffect, PeriodUsage
from ..interface import StoreKey
from ..run_info import STATUSES, RunInfo, RunQuery, run_cursor
from ..run_pages import page_length
from .database import Connection
from .events import SqlLog
from .listing import decode_usage, run_info
from .store import SqlStore

_ROWS_AT_ONCE = 10_000
_RUN = (
    "started, context, run_id, namespace, (SELECT context_id FROM contexts WHERE id = runs.context),"
    " ended, status, kind, parent_id, usage, own_usage, error"
)

_decode_effect = msgspec.json.Decoder(LoggedEffect).decode


class StoreInspector:
    """Reads what a SQL store has beside history: effect logs, the families of runs, and usage over time."""

    def __init__(self, store: SqlStore) -> None:
        if not isinstance(store, SqlStore):
            raise checks.refuse("store", "an open SQLite or PostgreSQL store", type(store))
        self._read = store._threads.read

    async def run(self, key: StoreKey, run_id: str) -> RunInfo | None:
        """None if there is no such run, or if it is only a copy in a fork."""
        query = f"SELECT {_RUN} FROM runs WHERE context = ? AND run_id = ?"
        rows = await self._read(lambda db: db.execute(query, SqlLog.of(db, key).id, run_id))
        return run_info(*rows[0]) if rows else None

    async def find_runs(self, run_id: str, *, limit: int = 50) -> list[RunInfo]:
        """The runs with this id, in any context. It goes through an index of all runs."""
        theirs = "SELECT context AS found FROM runs WHERE run_id = ? LIMIT ?"
        query = f"SELECT {_RUN} FROM ({theirs}) AS theirs CROSS JOIN runs WHERE context = found AND run_id = ?"
        return [run_info(*row) for row in await self._read(lambda db: db.execute(query, run_id, limit, run_id))]

    async def parent(self, key: StoreKey, run_id: str) -> RunInfo | None:
        """The run that started this one, if it is a child and that run is still stored."""

        def find(db: Connection) -> RunInfo | None:
            context = SqlLog.of(db, key).id
            child = db.execute("SELECT parent_id, started FROM runs WHERE context = ? AND run_id = ?", context, run_id)
            if not child or child[0][0] is None:
                return None
            (parent_id, started), token = child[0], token_of(_first(db, context, run_id).meta.causation_id or "")
            # A parent has mostly started just before its child, so the search widens from there.
            query = (
                f"SELECT {_RUN} FROM (SELECT context AS found FROM runs WHERE namespace = ?"
                " AND (parent_id IS NOT NULL) = ? AND status = ? AND started >= ? AND started < ? AND run_id = ?"
                f" ORDER BY started LIMIT {2**62}) AS theirs CROSS JOIN runs WHERE context = found AND run_id = ?"
            )
            high, reach = started + 60_000_000, 60_000_000  # the clocks of two servers may differ
            while high > 0:
                for each in product((False, True), STATUSES):
                    for row in db.execute(query, key.namespace, *each, started - reach, high, parent_id, parent_id):
                        if token_of(_first(db, row[1], parent_id).event_id) == token:
                            return run_info(*row)
                high, reach = started - reach, reach * 30
            return None

        return await self._read(find)

    async def children(self, key: StoreKey, run_id: str, *, limit: int = 200) -> list[RunInfo]:
        """The first runs that this one started, oldest first."""

        def find(db: Connection) -> list[RunInfo]:
            own = db.execute(
                "SELECT context, started, ended FROM runs WHERE context = ? AND run_id = ?",
                *(SqlLog.of(db, key).id, run_id),
            )
            if not own:
                return []
            token, found = token_of(_first(db, own[0][0], run_id).event_id), list[RunInfo]()
            # Other contexts may have runs of the same id, whose children are told apart by what caused them.
            query = f"SELECT {_RUN} FROM runs WHERE parent_id = ? AND started >= ? ORDER BY started LIMIT ?"
            for row in db.in_index_order(query, run_id, own[0][1] - 60_000_000, _ROWS_AT_ONCE):
                if row[3] == key.namespace and token_of(_first(db, *row[1:3]).meta.causation_id or "") == token:
                    found.append(run_info(*row))
                    if len(found) == limit:
                        break
            return found

        return await self._read(find)

    async def event(self, key: StoreKey, event_id: str) -> StoredEvent | None:
        """One event, by its id."""
        query = "SELECT body FROM events WHERE context = ? AND event_id = ?"

        def find(db: Connection) -> StoredEvent | None:
            return next((StoredEvent.from_json(b) for (b,) in db.execute(query, SqlLog.of(db, key).id, event_id)), None)

        return await self._read(find)

    async def effects(
        self, key: StoreKey, run_id: str | None = None, *, after: tuple[str, int] = ("", 0), limit: int = 1000
    ) -> list[LoggedEffect]:
        """A page of one run's effect log, or of all in a context. Only a plane with `recover` keeps one.

        `after` is the `run_id` and `position` of the last that was read. Large ones make a page shorter than `limit`.
        """
        start, end = (after, ()) if run_id is None else (max(after, (run_id, 0)), (run_id,))
        rest = (
            f"FROM effects WHERE context = ? AND (run_id, position) > (?, ?){' AND run_id <= ?' * len(end)}"
            " ORDER BY run_id, position LIMIT ?"
        )

        def read(db: Connection) -> list[LoggedEffect]:
            where = SqlLog.of(db, key).id, *start, *end
            count = page_length([size for (size,) in db.execute(f"SELECT length(body) {rest}", *where, limit)])
            return [
                msgspec.structs.replace(_decode_effect(body), run_id=id, position=position)
                for id, position, body in db.execute(f"SELECT run_id, position, body {rest}", *where, count)
            ]

        return await self._read(read)

    async def usage(
        self, start: int, end: int, period: int, *, statuses: Collection[str] = STATUSES
    ) -> dict[int, PeriodUsage]:
        """Add up the runs that started from `start` until `end`, by the start of their `period`.

        All are in seconds, and periods are counted from the epoch. It reads each of those runs, and no others.
        """
        wanted = RunQuery(statuses=statuses).statuses
        checks.count("period", period)
        return await self._read(lambda db: _add_up(_started_between(db, start, end, wanted), period))

    @staticmethod
    def cursor_at(moment: datetime) -> str:
        """As `before` in the store's `list_runs`, it gives the runs that started before this moment."""
        return run_cursor(max(RunQuery(since=moment).since_microseconds, 0), 0, "")


def _first(db: Connection, context: int, run_id: str) -> StoredEvent:
    arm, parameters = db.select_named(context, run_id, 0, 2**62, "", 1, "run_id")
    rows = db.execute(f"SELECT body FROM ({arm}) AS page ORDER BY position LIMIT 1", *parameters)
    return StoredEvent.from_json(rows[0][0]) if rows else _DELETED


_DELETED = StoredEvent.from_json(
    b'{"name":"","payload":null,"meta":{"runId":"","contextId":"","eventId":"","ts":0,"depth":0}}'
)


def _started_between(db: Connection, start: int, end: int, statuses: Collection[str]) -> Iterator[Any]:
    query = (
        "SELECT started, context, run_id, status, own_usage FROM runs WHERE (parent_id IS NULL) = ? AND status = ?"
        " AND (started, context, run_id) > (?, ?, ?) AND started < ? ORDER BY started, context, run_id LIMIT ?"
    )
    for each in product((False, True), statuses):
        after = start * 1_000_000, -1, ""
        while rows := db.execute(query, *each, *after, end * 1_000_000, _ROWS_AT_ONCE):
            yield from rows
            if len(rows) < _ROWS_AT_ONCE:
                break
            after = rows[-1][:3]


def _add_up(rows: Iterator[Any], period: int) -> dict[int, PeriodUsage]:
    """It adds plain tuples, since `ModelUsage.plus` is too slow for a million runs."""
    counts, zero = Counter[tuple[int, str]](), msgspec.structs.astuple(ModelUsage())
    sums = defaultdict[tuple[int, str | None], tuple[Any, ...]](lambda: zero)
    for started, _, _, status, stored in rows:
        start = started // 1_000_000 // period * period
        counts[start, status] += 1
        if stored and (usage := decode_usage(stored)):
            rest = msgspec.structs.astuple(usage)[:-1]
            for model, share in usage.by_model.items():
                figures = msgspec.structs.astuple(share)
                sums[start, model] = tuple(map(add, sums[start, model], figures))
                rest = zero if rest == figures else tuple(map(sub, rest, figures))
            if any(rest[:-1]) or rest[-1] > 1e-12:
                sums[start, None] = tuple(map(add, sums[start, None], rest))
    periods = defaultdict[int, PeriodUsage](PeriodUsage)
    for (start, status), count in counts.items():
        periods[start].runs[status] = count
    for (start, name), figures in sums.items():
        periods[start].by_model[name] = ModelUsage(*figures)
    return dict(periods)
