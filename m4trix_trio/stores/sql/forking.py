"""Copying the start of a context's history into a new context, in one transaction and a page at a time.

The copied runs get no rows in `runs`. They did not run in the fork, so their usage and causes stay with the source.
"""

from collections.abc import Sequence

from ...core.envelope import StoredEvent, new_id, now_ms
from ..forks import ForkCopier, between_generations
from ..interface import PAGE_EVENTS, StoreKey
from ..run_pages import page_length
from .database import Connection
from .events import SqlLog


def fork_context(db: Connection, key: StoreKey, before: str | None, fork: StoreKey) -> bool:
    """Return False if there is no such run or context. It can be repeated."""
    if SqlLog.of(db, fork).size:
        return True
    # The lock keeps the source from being deleted half way.
    db.execute(f"SELECT id FROM contexts WHERE namespace = ? AND context_id = ?{db.for_update}", *key)
    source = SqlLog.of(db, key)
    cut = source.size or None
    if before is not None:
        cut = db.execute("SELECT min(position) FROM events WHERE context = ? AND run_id = ?", source.id, before)[0][0]
    if not cut:
        return cut is not None
    insert = "INSERT INTO contexts (namespace, context_id, generation, size, written) VALUES (?, ?, ?, 0, ?)"
    [(id,)] = db.execute(f"{insert} RETURNING id", *fork, generation := new_id(), now_ms())
    copier, size = ForkCopier(fork.context_id, between_generations(source.generation, generation)), 0
    lengths = "SELECT length(body) FROM events WHERE context = ? AND position >= ? AND position < ? ORDER BY position"
    for first in range(0, cut, PAGE_EVENTS):
        sizes = [length for (length,) in db.execute(lengths, source.id, first, min(first + PAGE_EVENTS, cut))]
        while sizes:
            count = page_length(sizes)
            page = source.find(None, size, cut, count, newest=False)
            size, sizes = _insert(db, id, size, [copier.copy(event) for _, event in page]), sizes[count:]
    db.execute("UPDATE contexts SET size = ? WHERE id = ?", _insert(db, id, size, copier.ends()), id)
    return True


def _insert(db: Connection, context: int, size: int, events: Sequence[StoredEvent]) -> int:
    """Return the context's new size."""
    columns = "context, position, event_id, run_id, name, body"
    rows = [
        (context, position, event.event_id, event.stamp.run_id, event.name, event.to_json())
        for position, event in enumerate(events, size)
    ]
    db.with_rows(columns, rows, f"INSERT INTO events ({columns}) SELECT * FROM given")
    return size + len(events)
