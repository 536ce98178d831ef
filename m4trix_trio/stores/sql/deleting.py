"""Deleting contexts, with all that is kept about their runs."""

from collections.abc import Sequence

from ..interface import StoreKey
from .database import Connection

CONTEXTS_AT_ONCE = 500
#: True of a context that an unfinished run needs: its own, or that of a child whose outcome it may ask for again.
IS_IN_USE = "EXISTS (SELECT 1 FROM claims WHERE claims.context = contexts.id)"


def delete_contexts(db: Connection, condition: str, parameters: Sequence[object]) -> list[StoreKey]:
    """Delete the first `CONTEXTS_AT_ONCE` that meet a condition, and return their keys."""
    query = f"SELECT id, namespace, context_id FROM contexts WHERE {condition} ORDER BY namespace, context_id LIMIT ?"
    rows = db.execute(query + db.for_update, *parameters, CONTEXTS_AT_ONCE)
    for table, column in ("claims", "context"), ("runs", "context"), ("events", "context"), ("contexts", "id"):
        db.with_rows("id", [row[:1] for row in rows], f"DELETE FROM {table} WHERE {column} IN (SELECT id FROM given)")
    return [StoreKey(*row[1:]) for row in rows]
