"""A page of the table `runs`, at a cost that does not grow with the table.

Each of the three indexes `runs_by_*` is in order of time within one status and one kind of run, child or not. So a page
is merged from at most ten ranges of one index, and no row is read only to be passed over.
"""

from itertools import product
from typing import Any

import msgspec

from ...core.usage import Usage
from ..interface import StoreKey
from ..run_info import RunInfo, RunPage, RunQuery, RunSummary, run_cursor
from .database import Connection, Select

#: If more principals than this have a context of one id, their runs are picked from among everyone's.
_CONTEXTS_MERGED = 32
_NEWEST_FIRST = "ORDER BY started DESC, context DESC, run_id DESC LIMIT ?"

decode_usage = msgspec.json.Decoder(Usage | None).decode


def list_runs(db: Connection, query: RunQuery, before: tuple[int, int, str], limit: int) -> RunPage:
    rows = []
    for scope in _scopes(db, query) if query.statuses else ():
        statement, parameters = _select(scope, query, before, limit + 1)  # one more tells whether an older page exists
        rows += db.execute(statement, *parameters)
    rows.sort(key=lambda row: row[:3], reverse=True)
    cursor = run_cursor(*rows[limit - 1][:3]) if len(rows) > limit else None
    return RunPage([run_info(*row) for row in rows[:limit]], cursor)


def _scopes(db: Connection, query: RunQuery) -> list[Select]:
    """Conditions that each choose an index. They end with a test for a child, whose parameter is left to add.

    `runs_by_status` words that test in its own way. Otherwise a planner that takes every principal to be as busy as
    the average would look for a quiet one's runs among everyone's.
    """
    everyone, is_child = "(parent_id IS NULL) = (NOT ?)", "(parent_id IS NOT NULL) = ?"
    if query.context_id is None:
        return [(everyone, ()) if query.namespace is None else (f"namespace = ? AND {is_child}", (query.namespace,))]
    find = "SELECT id FROM contexts WHERE context_id = ?"
    if query.namespace is not None:
        contexts = db.execute(f"{find} AND namespace = ?", query.context_id, query.namespace)
    else:
        contexts = db.execute(f"{find} LIMIT ?", query.context_id, _CONTEXTS_MERGED + 1)
    if len(contexts) > _CONTEXTS_MERGED:
        return [(f"(SELECT context_id FROM contexts WHERE id = runs.context) = ? AND {everyone}", (query.context_id,))]
    return [(f"context = ? AND {is_child}", (id,)) for (id,) in contexts]


def _select(scope: Select, query: RunQuery, before: tuple[int, int, str], count: int) -> Select:
    arm = (
        f"SELECT * FROM (SELECT started, context, run_id FROM runs WHERE {scope[0]} AND status = ? AND started >= ?"
        f" AND (started, context, run_id) < (?, ?, ?) {_NEWEST_FIRST}) AS arm"
    )
    ranges = list(product((False, True) if query.children else (False,), query.statuses))
    parameters = [value for each in ranges for value in (*scope[1], *each, query.since_microseconds, *before, count)]
    statement = (
        "SELECT page.*, runs.namespace, (SELECT context_id FROM contexts WHERE id = page.context),"
        " ended, status, kind, parent_id, usage, own_usage, error"
        f" FROM ({' UNION ALL '.join([arm] * len(ranges))} {_NEWEST_FIRST}) AS page CROSS JOIN runs"
        " WHERE runs.context = page.context AND runs.run_id = page.run_id"
    )
    return statement, (*parameters, count)


def run_info(started: int, context: int, run_id: str, namespace: str, context_id: str, *rest: Any) -> RunInfo:
    ended, status, kind, parent_id, usage, own_usage, error = rest
    usages = decode_usage(usage or "null"), decode_usage(own_usage or "null")
    summary = RunSummary(status, kind, parent_id, *usages, error)
    return RunInfo._from_summary(StoreKey(namespace, context_id), run_id, started, ended, summary)
