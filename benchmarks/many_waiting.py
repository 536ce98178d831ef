"""What a plane costs while a great many runs wait for an answer.

    python benchmarks/many_waiting.py {sqlite,postgres} [RUNS]

A few runs are real, and SQL copies the rows of one of them. A million take about 4 GB of disk. The tables are analysed
while they are empty, and measured; then analysed again, and measured again. Each time the plane is in a new process.
Exits with 1 if a goal is missed.
"""

import argparse
import multiprocessing
import os
import sqlite3
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import trio

from harness import TEXT, resident_bytes
from m4trix_trio import Principal
from m4trix_trio.stores import StoreKey, open_postgres_store, open_sqlite_store
from ours import Begin, Pong
from ours_waiting import approvals, until_unloaded
from servers import Postgres

REAL_RUNS = 20
TRIES = 5
IDLE_SECONDS = 2
GOALS = {"open, ms": 1000, "memory, MB": 150, "idle, % of a core": 2}
#: A call that read a million rows would take far longer.
CALL_GOAL_MS = 50
#: For each table, the column that names the context, and the texts that must differ between the copies.
COPIED = {
    "contexts": ("id", ["context_id"]),
    "events": ("context", []),
    "effects": ("context", []),
    "runs": ("context", []),
    "claims": ("context", ["token", "family", "run_id"]),
    "questions": (None, ["id", "token", "context_id"]),
}


def open_store(place: str) -> Any:
    return open_postgres_store(place) if "://" in place else open_sqlite_store(place)


@contextmanager
def database(kind: str) -> Iterator[tuple[str, Any]]:
    """The place of an empty store, and a plain connection to it."""

    async def create(place: str) -> None:
        async with open_store(place):
            pass

    if kind == "sqlite":
        with TemporaryDirectory() as folder:
            trio.run(create, path := str(Path(folder, "runs.db")))
            with closing(sqlite3.connect(path, isolation_level=None)) as db:
                db.execute("PRAGMA cache_size = -500000")
                yield path, db
    else:
        import psycopg

        with Postgres() as server, psycopg.connect(server.url, autocommit=True) as db:
            trio.run(create, server.url)
            db.execute("SET search_path = m4trix")
            for table in COPIED:
                db.execute(f"ALTER TABLE {table} SET (autovacuum_enabled = false)")
            yield server.url, db


async def start_real_runs(place: str) -> None:
    async with open_store(place) as store, approvals().run(store=store, recover=True, unload_after=0) as plane:
        for i in range(REAL_RUNS):
            await plane.start(Begin(i, TEXT, True), context_id=f"real {i}", on_busy="queue")
        await until_unloaded(plane)


def copy_first_run(db: Any, copies: int) -> None:
    """The copies are older than the real runs, so whatever reads in order of time meets them first."""
    is_sqlite = isinstance(db, sqlite3.Connection)
    suffix = "n" if is_sqlite else "convert_to(n::text, 'UTF8')"
    numbers = f"WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {copies})"
    [(first,)] = db.execute("SELECT id FROM contexts WHERE context_id = 'real 0'").fetchall()
    for table, (context, texts) in COPIED.items():
        changed = {"asked": "asked - n", context: "-n"} | {name: f"{name} || '/' || {suffix}" for name in texts}
        columns = [changed.get(name, name) for name, *_ in db.execute(f"SELECT * FROM {table} LIMIT 0").description]
        of_first = f"{context} = {first}" if context else "context_id = 'real 0'"
        rows = f"SELECT {', '.join(columns)} FROM {table} CROSS JOIN numbers WHERE {of_first}"
        db.execute(f"{numbers} INSERT INTO {table} {'' if is_sqlite else 'OVERRIDING SYSTEM VALUE'} {rows}")


async def measure(place: str, first_to_answer: int) -> dict[str, float]:
    async def first_of(listing: Any) -> Any:
        async for each in listing:
            return each
        return None

    async def answer() -> None:
        question = await first_of(plane.questions(context_id=f"real {next(to_answer)}"))
        run = await plane.attach(question.run_id, context_id=question.context_id)
        await plane.answer(question.id, Pong(3, TEXT, True))
        assert (await run.wait()).status == "completed"

    began, to_answer = time.perf_counter(), iter(range(first_to_answer, REAL_RUNS))
    async with open_store(place) as store, approvals().run(store=store, recover=True) as plane:
        figures = {"open, ms": 1000 * (time.perf_counter() - began)}
        await trio.sleep(0.5)
        began = time.process_time()
        await trio.sleep(IDLE_SECONDS)
        figures["idle, % of a core"] = 100 * (time.process_time() - began) / IDLE_SECONDS
        ledger, key, last = store.ledger, StoreKey.of("real 0"), f"real {REAL_RUNS - 1}"
        manager, clerk = (Principal("ada", claims={"roles": [role]}) for role in ("manager", "clerk"))
        calls: dict[str, Callable[[], Awaitable[object]]] = {
            "poll for runs to take": lambda: ledger.available("plane", "approvals", True, 200, int(time.time() * 1000)),
            "poll for dead planes": lambda: ledger.release_dead("plane", "approvals", True),
            "poll for cancellations": lambda: ledger.cancellations("plane"),
            "poll for answers": lambda: ledger.answers("plane"),
            "poll for turns": lambda: ledger.firsts_in_line([key]),
            "questions": lambda: first_of(plane.questions()),
            "questions of a role": lambda: first_of(plane.questions(by=manager)),
            "questions of another role": lambda: first_of(plane.questions(by=clerk)),
            "questions of a context": lambda: first_of(plane.questions(context_id=last)),
            "questions of a role and a context": lambda: first_of(plane.questions(by=manager, context_id=last)),
            "runs of a context": lambda: first_of(plane.runs(context_id=last)),
            "answer and finish a run": answer,
        }
        for name, call in calls.items():
            times = []
            for _ in range(TRIES):
                began = time.perf_counter()
                await call()
                times.append(time.perf_counter() - began)
            figures[f"{name}, ms"] = 1000 * min(times)
        figures["memory, MB"] = resident_bytes(os.getpid()) / 1e6
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure a plane while many runs wait.")
    parser.add_argument("database", choices=["sqlite", "postgres"])
    parser.add_argument("runs", type=int, nargs="?", default=1_000_000)
    arguments = parser.parse_args()
    if arguments.runs <= REAL_RUNS:
        parser.error(f"there must be more than {REAL_RUNS} runs")
    columns = []
    with database(arguments.database) as (place, db):
        db.execute("ANALYZE")
        trio.run(start_real_runs, place)
        copy_first_run(db, arguments.runs - REAL_RUNS)
        for first_to_answer in 1, 1 + TRIES:
            if columns:
                db.execute("ANALYZE")
            with multiprocessing.get_context("spawn").Pool(1) as process:
                columns.append(process.apply(trio.run, (measure, place, first_to_answer)))
    print("| Figure | Analysed while empty | Analysed when full | Goal |\n|---|--:|--:|---|")
    missed = [name for name in columns[0] if max(each[name] for each in columns) > GOALS.get(name, CALL_GOAL_MS)]
    for name in columns[0]:
        goal = f"≤ {GOALS.get(name, CALL_GOAL_MS)}" + ", missed" * (name in missed)
        print(f"| {name} | {columns[0][name]:.1f} | {columns[1][name]:.1f} | {goal} |")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
