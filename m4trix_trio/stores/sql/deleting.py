"""Deleting contexts, with all that is kept about their runs."""

from collections.abc import Sequence

from ..interface import StoreKey
from .database import Connection

CONTEXTS_AT_ONCE = 500
#: True of a context that an unfinished run needs: its own, or that of a child whose outcome it may ask for again.
#: A row names its parent by run id alone, so any unfinished run of the same principal with that id counts.
IS_IN_USE = (
    "(EXISTS (SELECT 1 FROM claims WHERE claims.context = contexts.id)"
    " OR EXISTS (SELECT 1 FROM runs CROSS JOIN claims WHERE runs.context = contexts.id AND claims.run_id = parent_id"
    " AND runs.namespace = (SELECT namespace FROM contexts AS parents WHERE parents.id = claims.context)))"
)


def delete_contexts(db: Connection, condition: str, parameters: Sequence[object]) -> list[StoreKey]:
    """Delete the first `CONTEXTS_AT_ONCE` that meet a condition, and return their keys."""
    query = f"SELECT id, namespace, context_id FROM contexts WHERE {condition} ORDER BY namespace, context_id LIMIT ?"
    rows = db.execute(query + db.for_update, *parameters, CONTEXTS_AT_ONCE)
    keys = "(namespace, context_id) IN (SELECT namespace, name FROM given)"
    db.with_rows("namespace, name", [row[1:] for row in rows], f"DELETE FROM questions WHERE {keys}")
    for table in "claims", "runs", "effects", "events", "contexts":
        column = "id" if table == "contexts" else "context"
        db.with_rows("id", [row[:1] for row in rows], f"DELETE FROM {table} WHERE {column} IN (SELECT id FROM given)")
    return [StoreKey(*row[1:]) for row in rows]
