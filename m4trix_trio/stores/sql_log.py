"""One context's events in SQL tables, for the length of one transaction. `docs/storage.md` describes the tables."""

from collections.abc import Sequence
from typing import Any, Protocol

from ..core.envelope import StoredEvent, new_id, now_ms
from .interface import StoreKey
from .log import ContextLog

#: SQLite takes at most 500 selects in one compound statement.
_NAMES_AT_ONCE = 200


class Connection(Protocol):
    def execute(self, statement: str, parameters: Sequence[Any], /) -> Any: ...

    def executemany(self, statement: str, rows: Sequence[Sequence[Any]], /) -> Any: ...


class SqlLog(ContextLog):
    _id: int | None
    _generation: str
    _size: int

    def __init__(self, db: Connection, key: StoreKey) -> None:
        self._db = db
        self._key = key
        row = self._one("SELECT id, generation, size FROM contexts WHERE namespace = ? AND context_id = ?", *key)
        self._id, self._generation, self._size = row or (None, new_id(), 0)

    @property
    def generation(self) -> str:
        return self._generation

    @property
    def size(self) -> int:
        return self._size

    def position_of(self, event_id: str) -> int | None:
        row = self._one("SELECT position FROM events WHERE context = ? AND event_id = ?", self._id, event_id)
        return None if row is None else int(row[0])

    def has_run(self, run_id: str) -> bool:
        return bool(self._one("SELECT 1 FROM events WHERE context = ? AND run_id = ? LIMIT 1", self._id, run_id))

    def run(self, run_id: str) -> list[StoredEvent]:
        query = "SELECT body FROM events WHERE context = ? AND run_id = ? ORDER BY position"
        return [StoredEvent.from_json(body) for (body,) in self._db.execute(query, (self._id, run_id))]

    def find(
        self, names: Sequence[str] | None, low: int, high: int, count: int, *, newest: bool
    ) -> list[tuple[int, StoredEvent]]:
        # A select for each name lets the database merge ranges of the index, where `IN` would scan or sort.
        select = "SELECT position, body FROM events WHERE context = ? AND position >= ? AND position < ?"
        selects = [(select, ())] if names is None else [(f"{select} AND name = ?", (name,)) for name in set(names)]
        rows: list[tuple[int, bytes]] = []
        for first in range(0, len(selects), _NAMES_AT_ONCE):
            some = selects[first : first + _NAMES_AT_ONCE]
            query = f"{' UNION ALL '.join(text for text, _ in some)} ORDER BY position {'DESC' * newest} LIMIT ?"
            rows += self._db.execute(
                query, [*(each for _, name in some for each in (self._id, low, high, *name)), count]
            )
        rows.sort()
        return [
            (position, StoredEvent.from_json(body)) for position, body in (rows[-count:] if newest else rows[:count])
        ]

    def extend(self, events: Sequence[StoredEvent]) -> bool:
        first, size = self._size, self._size + len(events)
        if is_new := self._id is None:
            insert = "INSERT INTO contexts (namespace, context_id, generation, size, updated) VALUES (?, ?, ?, ?, ?)"
            (self._id,) = self._one(f"{insert} RETURNING id", *self._key, self._generation, size, now_ms())
        added = self._db.executemany(
            "INSERT INTO events (context, position, event_id, run_id, name, body) VALUES (?, ?, ?, ?, ?, ?)"
            " ON CONFLICT (context, event_id) DO NOTHING",
            [
                (self._id, position, event.meta.event_id, event.stamp.run_id, event.name, event.to_json())
                for position, event in enumerate(events, first)
            ],
        ).rowcount
        if added < len(events):
            self._db.execute("DELETE FROM events WHERE context = ? AND position >= ?", (self._id, first))
            return False
        if not is_new:
            self._db.execute("UPDATE contexts SET size = ?, updated = ? WHERE id = ?", (size, now_ms(), self._id))
        self._size = size
        return True

    def delete(self) -> None:
        self._db.execute("DELETE FROM events WHERE context = ?", (self._id,))
        self._db.execute("DELETE FROM contexts WHERE id = ?", (self._id,))

    def _one(self, query: str, *parameters: object) -> Any:
        rows = self._db.execute(query, parameters).fetchall()
        return rows[0] if rows else None


def list_keys(db: Connection, namespace: str | None) -> list[StoreKey]:
    where, parameters = ("", ()) if namespace is None else ("WHERE namespace = ?", (namespace,))
    query = f"SELECT namespace, context_id FROM contexts {where} ORDER BY namespace, context_id"
    return [StoreKey(*row) for row in db.execute(query, parameters)]
