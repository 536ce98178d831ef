"""The time from an emit to its handler, and the time that an import takes.

    python benchmarks/latency.py [SAMPLES [STORE...]]

Exits with 1 if a goal is missed.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from tempfile import TemporaryDirectory

import psycopg
import trio

from cases import plane_on
from harness import TEXT
from m4trix_trio import Context, Plane, agent
from ours import Begin, Done, Ping, Pong, Token, network_of
from servers import Postgres

STORES = "memory", "sqlite", "postgres"
P99_GOAL_MS = 5
IMPORT_GOAL = 1.5
FLOOD_EVENTS = 20_000
#: Of 16 MiB each, which is more than a flood here writes.
LOG_FILES = 24
#: How many events the flooding agent emits without awaiting.
LOADS = {
    "idle": 0,
    "beside a flood, 100 emits at a time": 100,
    f"beside a flood, {FLOOD_EVENTS:,} at a time": FLOOD_EVENTS,
}


class UsedPostgres(Postgres):
    """It has log files to reuse, as any server in use has. A new one holds up commits while it makes each."""

    def start(self) -> None:
        super().start()
        with psycopg.connect(self.url, autocommit=True) as db:
            for _ in range(LOG_FILES):
                db.execute("SELECT pg_logical_emit_message(true, '', ''), pg_switch_wal()")
            db.execute("CHECKPOINT")


async def milliseconds(store: str, burst: int, samples: int) -> list[float]:
    seen: list[float] = []

    @agent
    async def prober(ctx: Context[Token, Ping]) -> None:
        for _ in range(samples):
            await trio.sleep(0.002)
            ctx.emit(Ping(time.perf_counter_ns(), TEXT, True))

    @agent
    async def probed(ctx: Context[Ping]) -> None:
        seen.append((time.perf_counter_ns() - ctx.payload.i) / 1e6)
        if len(seen) == samples:
            ctx.complete()

    @agent
    async def flooder(ctx: Context[Begin, Pong]) -> None:
        for i in range(1, FLOOD_EVENTS + 1):
            ctx.emit(Pong(i, TEXT, True))
            if i % burst == 0:
                await ctx.flush()

    @agent
    async def flooded(ctx: Context[Pong, Done]) -> None:
        if ctx.payload.i == FLOOD_EVENTS:
            ctx.emit(Done(0, TEXT, True))

    async def flood(plane: Plane) -> None:
        while burst:
            assert (await plane.execute(Begin(0, TEXT, True))).result(Done)

    network = network_of(prober, probed, flooder, flooded)
    async with plane_on(store, network, server=UsedPostgres) as plane, trio.open_nursery() as nursery:
        nursery.start_soon(flood, plane)
        await plane.execute(Token(0, TEXT, True))
        nursery.cancel_scope.cancel()
    return seen


def import_seconds(modules: str, cache: str) -> float:
    """From compiled bytecode, as an installed package is."""
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
    program = f"import time; began = time.perf_counter(); import {modules}; print(time.perf_counter() - began)"
    return float(subprocess.check_output([sys.executable, "-c", program], env=environment))


def main(samples: int, stores: Sequence[str]) -> None:
    if samples < 2 or not set(stores) <= set(STORES):
        sys.exit(f"Give at least 2 samples, and then any of the stores {', '.join(STORES)}.")
    print("| Store | Load | p50, ms | p99, ms | Longest, ms |\n|---|---|--:|--:|--:|")
    missed = False
    for store in stores:
        for load, burst in LOADS.items():
            seen = trio.run(milliseconds, store, burst, samples)
            cuts = statistics.quantiles(seen, n=100, method="inclusive")
            missed |= cuts[98] >= P99_GOAL_MS
            print(f"| {store} | {load} | {cuts[49]:.2f} | {cuts[98]:.2f} | {max(seen):.1f} |", flush=True)
    with TemporaryDirectory() as cache:
        rivals = "m4trix_trio", "trio, msgspec, attrs"
        pairs = [[import_seconds(each, cache) for each in rivals] for _ in range(samples // 100 + 2)]
    ours, base = map(statistics.median, zip(*pairs[1:], strict=True))
    print(f"\n`import m4trix_trio` takes {ours * 1000:.0f} ms: {ours / base:.2f}x importing Trio, msgspec and attrs.")
    sys.exit(missed or ours / base > IMPORT_GOAL)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2000, sys.argv[2:] or STORES)
