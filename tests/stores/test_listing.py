"""A page of runs reads no more of a large table than of a small one."""

import itertools
import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import pytest

from m4trix_trio.stores import RunQuery, open_postgres_store
from m4trix_trio.stores.run_info import STATUSES, read_run_cursor
from m4trix_trio.stores.sql import listing, schema, sqlite

PAGE = 5
QUERIES = [
    RunQuery(statuses=statuses, namespace=namespace, context_id=context_id, since=since, children=children)
    for statuses, namespace, context_id, since, children in itertools.product(
        [STATUSES, "failed", "completed"],
        [None, "busy", "quiet"],
        [None, "long", "short"],
        [None, datetime.fromtimestamp(0, UTC)],
        [False, True],
    )
]
PLACES = read_run_cursor(None, PAGE), (400, 0, "")


def fill(db, first, last):
    """Past the first 500, every run is one that some filter has to avoid: completed, busy, and mostly a child."""
    if not first:
        names = [("busy", "long"), ("busy", "short"), ("quiet", "long"), ("quiet", "short")]
        insert = (
            "INSERT INTO contexts (namespace, context_id, generation, size, written) SELECT *, '0', 0, 0 FROM given"
        )
        db.with_rows("namespace, name", names, insert)
    rows = []
    for n in range(first, last):
        context, is_child = (1 + n % 4, n % 3 == 0) if n < 500 else (1, n % 100 != 0)
        status = "failed" if n < 500 and n % 5 == 0 else "completed"
        rows.append((context, str(n), "busy" if context < 3 else "quiet", "parent" * is_child, status, n))
    db.with_rows(
        "context, id, namespace, parent, status, started",
        rows,
        "INSERT INTO runs (context, run_id, namespace, parent_id, status, started)"
        " SELECT context, id, namespace, nullif(parent, ''), status, started FROM given",
    )


@pytest.mark.parametrize("analysed", [False, True])
def test_sqlite_takes_as_many_steps_among_many_runs(analysed):
    def steps():
        if analysed:
            raw.execute("ANALYZE")
        counts = []
        for query, place in itertools.product(QUERIES, PLACES):
            counter = itertools.count()
            raw.set_progress_handler(lambda counter=counter: next(counter) < 0, 10)
            assert len(listing.list_runs(db, query, place, PAGE).runs) == PAGE
            counts.append(next(counter))
        return counts

    with closing(sqlite3.connect(":memory:")) as raw:
        for statement in schema.migrations_from(0, sqlite._TYPES):
            raw.execute(statement)
        fill(db := sqlite._Connection(raw), 0, 1000)
        few = steps()
        fill(db, 1000, 30_000)
        assert [pair for pair in zip(few, steps(), strict=True) if pair[1] > 1.5 * pair[0]] == []


@pytest.mark.parametrize("analysed", ["never", "while small", "when large"])
async def test_postgres_reads_a_few_rows_for_a_page_among_many_runs(dsn, analysed):
    def too_costly(db):
        read = (
            "SELECT sum(pg_stat_get_xact_tuples_returned(oid))::bigint FROM pg_class"
            " WHERE relname = 'runs' OR relname LIKE 'runs\\_%'"
        )
        fill(db, 0, 500)
        if analysed == "while small":
            db.execute("ANALYZE runs")
        fill(db, 500, 20_000)
        if analysed == "when large":
            db.execute("ANALYZE runs")
        found = []
        for query, place in itertools.product(QUERIES, PLACES):
            before = db.execute(read)[0][0]
            listing.list_runs(db, query, place, PAGE)
            if not PAGE <= (rows := db.execute(read)[0][0] - before) <= 12 * (PAGE + 1):
                found.append((rows, query))
        return found

    async with open_postgres_store(dsn) as store:
        assert await store._threads.write(too_costly) == []
