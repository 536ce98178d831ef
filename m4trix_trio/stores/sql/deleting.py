"""Deleting contexts, with all that is kept about their runs."""

from collections.abc import Sequence

from .database import Connection

CONTEXTS_AT_ONCE = 500
#: True of a context that an unfinished run needs: its own, or that of a child whose outcome it may ask for again.
#: A row names its parent by run id alone, so any unfinished run of the same principal with that id counts.
IS_IN_USE = (
    "(EXISTS (SELECT 1 FROM claims WHERE claims.context = contexts.id)"
    " OR EXISTS (SELECT 1 FROM runs CROSS JOIN claims WHERE runs.context = contexts.id AND claims.run_id = parent_id"
    " AND runs.namespace = (SELECT namespace FROM contexts AS parents WHERE parents.id = claims.context)))"
)


def delete_next(db: Connection, condition: str, parameters: Sequence[object], after: int) -> tuple[int, int] | None:
    """Delete the next contexts that meet a condition. Return how many, and the last one's id, or None if none is left.

    They go in the order of their ids, since contexts that were made together have their rows in the same pages.
    """
    query = f"SELECT id FROM contexts WHERE {condition} AND id > ? ORDER BY id LIMIT ?"
    if not (ids := [id for (id,) in db.execute(query, *parameters, after, CONTEXTS_AT_ONCE)]):
        return None
    return delete_contexts(db, f"{condition} AND id > ? AND id <= ?", (*parameters, after, ids[-1])), ids[-1]


def delete_contexts(db: Connection, condition: str, parameters: Sequence[object]) -> int:
    """Return how many. Their rows are locked in the order of their keys, as appends lock them."""
    query = f"SELECT id, namespace, context_id FROM contexts WHERE {condition} ORDER BY namespace, context_id"
    rows = db.execute(query + db.for_update, *parameters)
    keys = "(namespace, context_id) IN (SELECT namespace, name FROM given)"
    db.with_rows("namespace, name", [row[1:] for row in rows], f"DELETE FROM questions WHERE {keys}")
    for table in "claims", "runs", "effects", "events", "contexts":
        column = "id" if table == "contexts" else "context"
        db.with_rows("id", [row[:1] for row in rows], f"DELETE FROM {table} WHERE {column} IN (SELECT id FROM given)")
    return len(rows)
