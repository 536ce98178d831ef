"""The soak command, run small."""

import re

from benchmarks.servers import Redis
from benchmarks.soak import EXPECTED
from tests.kit import needs_server
from tests.test_examples import run

#: Each `execute` leaks a little, and the first one also leaves a task and a subscription.
#: History loses its start events, and `drain` does nothing.
PLANTED = """
import sys, trio
from benchmarks import soak
from m4trix_trio import Plane
from m4trix_trio.stores import MemoryStore

execute, read_run, kept = Plane.execute, MemoryStore.read_run, []

async def linger(plane):
    async with plane.subscribe("ends"):
        await trio.sleep_forever()

async def leaky(plane, payload, **options):
    if not kept:
        trio.lowlevel.spawn_system_task(linger, plane)
    kept.append([object() for _ in range(200)])
    return await execute(plane, payload, **options)

async def headless(store, key, run_id):
    history = await read_run(store, key, run_id)
    return history[1:] if trio.lowlevel.current_task().name.endswith("watch") else history

async def idle(plane, timeout): ...

Plane.execute, Plane.drain, MemoryStore.read_run = leaky, idle, headless
soak.LEAST_WARM_UP = 500
sys.exit(soak.main())
"""


def test_a_small_soak_ends_in_every_way_and_leaves_nothing():
    result = run("-W", "error", "benchmarks/soak.py", 1000)
    assert (result.returncode, result.stderr) == (0, "")
    assert set(re.findall(r"^ +[1-9][\d,]*  ([a-z].*)$", result.stdout, re.MULTILINE)) == EXPECTED


def test_the_soak_fails_on_a_planted_leak_and_names_each_other_planted_fault():
    result = run("-c", PLANTED, 1000)
    problems = dict(line.split(": ", 1) for line in result.stderr.splitlines())
    assert result.returncode == 1
    assert {"Memory grew after warm-up", "Statistics are not back at zero", "Tasks remain"} <= problems.keys()
    assert problems["An ending never occurred"] == "cancelled drained"
    assert any(problem.startswith("A history breaks G") for problem in problems)


def test_a_short_soak_on_sqlite_and_redis_hands_runs_over_and_leaves_nothing():
    needs_server(Redis)
    result = run("benchmarks/soak_sql.py", "sqlite", 0.1)
    assert (result.returncode, result.stderr, "10 handing over" in result.stdout) == (0, "", True)
