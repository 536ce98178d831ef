"""Filling a store with SQL, to try the console on a large one. `python -m tests.cli.console.large DB` makes one."""

import sqlite3
import sys
import time
from contextlib import closing

import psycopg

from .kit import start


def sql(db, *statements):
    """`bytes(...)` marks a text that is put together, which PostgreSQL stores as `bytea`."""
    if "://" in db:
        with psycopg.connect(db, options="-c search_path=m4trix") as connection:
            for each in statements:
                connection.execute(each.replace("bytes(", "textsend("))
    else:
        with closing(sqlite3.connect(db)) as connection, connection:
            for each in statements:
                connection.execute(each.replace("bytes(", "("))


def _numbers(count):
    rest = f"SELECT n + 1 FROM numbers WHERE n < {count}"
    return f"WITH RECURSIVE numbers (n) AS (SELECT CAST(1 AS bigint) UNION ALL {rest})"


def add_runs(db, count, every):
    """`run-N` started N times `every` seconds ago, and used 150 tokens, 30 of them with no model. It has no events."""
    share = '"inputTokens":100,"outputTokens":20,"totalTokens":120,"costUsd":0.001'
    total = '"inputTokens":130,"outputTokens":20,"totalTokens":150,"costUsd":0.001'
    usage = f"""bytes('{{{total},"byModel":{{"model-' || (n % 3) || '":{{{share}}}}}}}')"""
    started = f"{int(time.time() * 1e6)} - n * {int(every * 1e6)}"
    sql(
        db,
        f"{_numbers(count // 10 + 1)} INSERT INTO contexts (namespace, context_id, generation, size, written)"
        " SELECT bytes('principal:user-' || (n % 100)), bytes('session-' || n), 'g', 0, 0 FROM numbers",
        f"{_numbers(count)} INSERT INTO runs (context, run_id, namespace, status, started, ended, usage, own_usage)"
        " SELECT id, bytes('run-' || n), namespace, bytes(CASE n % 50 WHEN 7 THEN 'failed' ELSE 'completed' END),"
        f" {started}, {started} + 1000, {usage}, {usage}"
        " FROM numbers CROSS JOIN contexts WHERE context_id = bytes('session-' || (n / 10 + 1))",
    )


def add_long_run(db, count):
    """The run `long` of the session `long`, in which three agents pass an item on and on."""
    now, of_context = int(time.time() * 1000) - 10 * count, "contexts WHERE context_id = 'long'"
    body = (
        """'{"name":"item","payload":{"number":' || n || '},"meta":{"runId":"long","contextId":"long","depth":1,"""
        f""""eventId":"long-' || n || '","causationId":"long-' || (n - 1) || '","ts":' || ({now} + 10 * n) || ',"""
        """"agentId":"agent-' || (n % 3) || '"}}'"""
    )
    sql(
        db,
        "INSERT INTO contexts (namespace, context_id, generation, size, written)"
        f" VALUES ('anonymous', 'long', '{'0' * 32}', {count}, 0)",
        f"{_numbers(count)} INSERT INTO events (context, position, event_id, run_id, name, body)"
        f" SELECT id, n - 1, bytes('long-' || n), 'long', 'item', bytes({body}) FROM numbers CROSS JOIN {of_context}",
        "INSERT INTO runs (context, run_id, namespace, status, started)"
        f" SELECT id, 'long', namespace, 'running', {now * 1000} FROM {of_context}",
    )


if __name__ == "__main__":
    start(sys.argv[1], "work")
    add_runs(sys.argv[1], 1_000_000, every=2.5)
    add_long_run(sys.argv[1], 100_000)
    sql(sys.argv[1], "ANALYZE")
