"""One context's events in SQL tables, for the length of one transaction."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, Self

from ...core.envelope import StoredEvent
from ..interface import StoreKey
from ..log import ContextLog
from ..run_pages import page_length
from .database import Connection

#: SQLite takes at most 500 selects in one compound statement.
_NAMES_AT_ONCE = 200


class SqlLog(ContextLog):
    """Its `append` only checks. `writes.py` inserts the rows, for many contexts at once."""

    __slots__ = ("_db", "_generation", "_size", "id")

    def __init__(self, db: Connection, id: int, generation: str, size: int) -> None:
        self._db = db
        self.id, self._generation, self._size = id, generation, size

    @classmethod
    def of(cls, db: Connection, key: StoreKey, *, less: int = 0) -> Self:
        """`less` is how many events its size counts that are not inserted yet."""
        rows = db.execute("SELECT id, generation, size FROM contexts WHERE namespace = ? AND context_id = ?", *key)
        return cls(db, rows[0][0], rows[0][1], rows[0][2] - less) if rows else cls(db, -1, "", 0)

    def as_of(self, cursor: str) -> Self:
        """The log as it was when it ended at this cursor."""
        position = self._position(cursor)
        return type(self)(self._db, self.id, self._generation, 0 if position is None else position + 1)

    @property
    def generation(self) -> str:
        return self._generation

    @property
    def size(self) -> int:
        return self._size

    def position_of(self, event_id: str) -> int | None:
        rows = self._db.execute("SELECT position FROM events WHERE context = ? AND event_id = ?", self.id, event_id)
        return int(rows[0][0]) if rows else None

    def has_run(self, run_id: str) -> bool:
        query = "SELECT min(position) FROM events WHERE context = ? AND run_id = ?"
        return self._db.execute(query, self.id, run_id)[0][0] is not None

    def run(self, run_id: str) -> list[StoredEvent]:
        query = "SELECT body FROM events WHERE context = ? AND run_id = ? AND position < ? ORDER BY position"
        return [StoredEvent.from_json(body) for (body,) in self._db.execute(query, self.id, run_id, self._size)]

    def run_page(self, run_id: str, after: str | None, limit: int, backward: bool) -> list[StoredEvent] | None:
        low, high, order = 0, self._size, "DESC" * backward
        if after is not None:
            query = "SELECT position, run_id FROM events WHERE context = ? AND event_id = ?"
            rows = self._db.execute(query, self.id, after)
            if not rows or rows[0][1] != run_id:
                return None
            low, high = (low, rows[0][0]) if backward else (rows[0][0] + 1, high)

        def select(column: str, count: int) -> list[Any]:
            arm, parameters = self._db.select_named(self.id, run_id, low, high, order, count, "run_id")
            query = f"SELECT {column} FROM ({arm}) AS page ORDER BY position {order} LIMIT ?"
            return [value for (value,) in self._db.execute(query, *parameters, count)]

        # The sizes come first, so that no body beyond the page is fetched.
        length = 1 if limit == 1 else page_length(select("length(body)", limit))
        return [StoredEvent.from_json(body) for body in select("body", length)] if length else []

    def find(
        self, names: Sequence[str] | None, low: int, high: int, count: int, *, newest: bool
    ) -> list[tuple[int, StoredEvent]]:
        order, rows = "DESC" * newest, []
        if names is None:
            query = "SELECT position, body FROM events WHERE context = ? AND position >= ? AND position < ?"
            rows = self._db.execute(f"{query} ORDER BY position {order} LIMIT ?", self.id, low, high, count)
        # A select for each name lets the database merge ranges of the index, where `IN` would scan or sort.
        selects = [self._db.select_named(self.id, name, low, high, order, count) for name in set(names or ())]
        for first in range(0, len(selects), _NAMES_AT_ONCE):
            texts, parameters = zip(*selects[first : first + _NAMES_AT_ONCE], strict=True)
            query = f"{' UNION ALL '.join(texts)} ORDER BY position {order} LIMIT ?"
            rows += self._db.execute(query, *chain(*parameters), count)
        rows.sort()
        return [
            (position, StoredEvent.from_json(body)) for position, body in (rows[-count:] if newest else rows[:count])
        ]

    def extend(self, events: Sequence[StoredEvent]) -> bool:
        return all(self.position_of(event.event_id) is None for event in events)


def list_keys(db: Connection, namespace: str | None) -> list[StoreKey]:
    where, parameters = ("", ()) if namespace is None else ("AND namespace = ?", (namespace,))
    query = f"SELECT namespace, context_id FROM contexts WHERE size > 0 {where} ORDER BY namespace, context_id"
    return [StoreKey(*row) for row in db.execute(query, *parameters)]
