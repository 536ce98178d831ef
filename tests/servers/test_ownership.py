"""Real processes on SQLite that are stopped with many runs, killed by one run, or see the clock step."""

import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import pytest
import trio

from m4trix_trio.stores import open_sqlite_store
from tests.kit import Note, Start, Work
from tests.test_examples import ENVIRONMENT, ROOT

from .crowd import network

UNFINISHED = "SELECT count(*) FROM claims"
ENDINGS = "SELECT status, kind, count(*) FROM runs GROUP BY 1, 2 ORDER BY 1, 2"
#: Runs `m4trix` with a time of day that is off by the number of seconds in a file.
WITH_A_CLOCK = """
import os, pathlib, runpy, time
step, real = pathlib.Path(os.environ["CLOCK_STEP"]), time.time
time.time = lambda: real() + float(step.read_text() or 0)
time.time_ns = lambda: int(time.time() * 1e9)
runpy.run_module("m4trix_trio.cli", run_name="__main__")
"""


@pytest.fixture
def db(tmp_path):
    return tmp_path / "runs.db"


@contextmanager
def server(db, *options, entry=("-m", "m4trix_trio.cli"), **variables):
    arguments = "serve", "tests.servers.crowd:app", "--port", "0", "--db", db, "--recover", *options
    with db.with_name("log").open("a") as log:
        process = subprocess.Popen(
            [sys.executable, *entry, *arguments], cwd=ROOT, env=ENVIRONMENT | variables, stderr=log
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def query(db, statement):
    with closing(sqlite3.connect(db, timeout=60)) as connection:
        return connection.execute(statement).fetchall()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def leave_runs(db, payloads):
    """Start these runs, and hand them over."""

    async def leave():
        async with open_sqlite_store(db) as store, network.run(store=store, recover=True, idle_timeout=3600) as plane:
            async with trio.open_nursery() as nursery:
                for payload in payloads:
                    nursery.start_soon(plane.start, payload)
            await plane.drain(0)

    trio.run(leave)


def test_three_sigterms_hand_over_ten_thousand_waiting_runs_and_count_no_death(db):
    leave_runs(db, [Work()] * 10_000)
    for deploy in 1, 2, 3:
        with server(db) as process:
            wait_until(lambda: query(db, "SELECT min(fence) FROM claims") == [(deploy,)])  # noqa: B023
            wait_until(lambda: db.with_name("log").read_text().count("Serving on") == deploy)  # noqa: B023
            process.send_signal(signal.SIGTERM)
            process.wait(120)
        assert query(db, "SELECT owner, deaths, count(*) FROM claims GROUP BY 1, 2") == [("", 0, 10_000)]
    assert query(db, ENDINGS) == [("running", None, 10_000)]


def test_a_run_that_kills_its_process_fails_alone_among_twenty_slow_ones(db):
    leave_runs(db, [*[Start(4)] * 10, Note(), *[Start(4)] * 10])
    for _ in range(8):
        with server(db, "--lease", "1") as process:
            wait_until(lambda: process.poll() is not None or query(db, UNFINISHED) == [(0,)])
        if query(db, UNFINISHED) == [(0,)]:
            break
    assert query(db, ENDINGS) == [("completed", None, 20), ("failed", "crash-loop", 1)]


@pytest.mark.parametrize("seconds", [20, -3600])
def test_a_step_of_the_clock_moves_no_live_run_and_strands_no_dead_one(db, seconds):
    (step := db.with_name("step")).write_text("0")
    options = {"entry": ("-c", WITH_A_CLOCK), "CLOCK_STEP": str(step)}
    leave_runs(db, [Work()])
    with server(db, "--lease", "3", **options) as owner:
        wait_until(lambda: query(db, "SELECT fence FROM claims") == [(1,)])
        with server(db, "--lease", "3", **options):
            wait_until(lambda: query(db, "SELECT count(*) FROM planes") == [(2,)])
            step.write_text(str(seconds))
            renewals = set()
            wait_until(lambda: renewals.update(query(db, "SELECT id, renewed FROM planes")) or len(renewals) >= 8)
            assert query(db, "SELECT fence, deaths FROM claims") == [(1, 0)]
            owner.kill()
            wait_until(lambda: query(db, "SELECT fence, deaths FROM claims") == [(2, 1)])
    assert query(db, ENDINGS) == [("running", None, 1)]
