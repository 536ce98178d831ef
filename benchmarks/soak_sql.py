"""The soak for a deployment: two recovering planes that share a SQL store and Redis, on the real clock.

    python benchmarks/soak_sql.py {sqlite,postgres} [SECONDS]

Runs take steps, start children, ask questions and are unloaded. Either plane answers, cancels or follows them, and a
third plane keeps handing runs over. The planes are idle between rounds, so each measurement sees only what was kept.
The first half of the rounds is the warm-up. It must fill the bounded tables, such as the last 1,000 outcomes of each
plane, which takes some 5,000 calls. Exits with 1 if anything is left behind.
"""

import argparse
import gc
import logging
import random
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import trio

from harness import TEXT, TWO_DAYS
from m4trix_trio import Context, Plane, Run, RunFailedError, agent
from m4trix_trio.stores import open_postgres_store, open_sqlite_store
from m4trix_trio.transports import open_redis_transport
from ours import Begin, Done, Msg, Ping, Pong, Token, network_of
from ours_waiting import add_one
from servers import Postgres, Redis
from soak import AT_REST, SPARE_BLOCKS, SPARE_MIB, Memory, count_tasks, measure

LANES, ROUNDS = 50, 12
#: For one caller. One that waits longer has lost its run.
PATIENCE_SECONDS = 60
OpenPlane = Callable[[], AbstractAsyncContextManager[Plane]]


@agent
async def worker(ctx: Context[Begin, Begin | Token | Ping | Done]) -> None:
    await ctx.step("add one", add_one, Msg(0, TEXT, True))
    ctx.emit(Token(0, TEXT, True))
    match ctx.payload.text:
        case "raise":
            raise ValueError("It went wrong on purpose.")
        case "child":
            await ctx.execute(job("finish"))
        case "ask":
            await ctx.ask(Ping(0, TEXT, True), Pong, of="manager").wait(TWO_DAYS)
        case "hang" if ctx.attempt == 1:
            await trio.sleep_forever()
    ctx.emit(Done(0, TEXT, True))


def job(plan: str) -> Begin:
    return Begin(0, plan, True)


async def executing(here: Plane, _: Plane) -> None:
    await here.execute(job(random.choice(["finish", "child"])))


async def failing(here: Plane, _: Plane) -> None:
    try:
        await here.execute(job("raise"))
    except RunFailedError:
        return
    raise AssertionError("A run whose agent raised did not fail.")


async def following(here: Plane, there: Plane) -> None:
    run = await here.start(job("child"))
    async with (await there.attach(run.id, context_id=run.context_id)).events() as events:
        assert [each.name async for each in events][-1] == "m4trix:run.completed"


async def until_asked(plane: Plane) -> tuple[Run, str]:
    run = await plane.start(job("ask"))
    while True:
        await trio.sleep(0.05)
        async for question in plane.questions(context_id=run.context_id):
            return run, question.id


async def answering(here: Plane, there: Plane) -> None:
    run, question = await until_asked(here)
    await there.answer(question, Pong(0, TEXT, True))
    assert (await run.wait()).status == "completed"


async def cancelling(here: Plane, there: Plane) -> None:
    run, _ = await until_asked(here)
    await there.cancel(run.id, context_id=run.context_id)
    assert (await run.wait()).status == "cancelled"


CALLERS = [executing] * 4 + [answering] * 2 + [failing, following, cancelling]


async def play_round(planes: list[Plane], open_plane: OpenPlane, seconds: float, calls: Counter[str]) -> None:
    async def lane() -> None:
        while trio.current_time() < until:
            with trio.fail_after(PATIENCE_SECONDS):
                await (caller := random.choice(CALLERS))(*random.choices(planes, k=2))
            calls[caller.__name__] += 1

    async with open_plane() as leaving:
        left = [await leaving.start(job("hang")) for _ in range(5)]
        await leaving.drain(0.05)
    until = trio.current_time() + seconds
    async with trio.open_nursery() as nursery:
        for _ in range(LANES):
            nursery.start_soon(lane)
    with trio.fail_after(PATIENCE_SECONDS):
        for run in left:
            assert (await (await planes[0].attach(run.id, context_id=run.context_id)).wait()).status == "completed"
            calls["handing over"] += 1
        while any(getattr(plane.statistics(), name) for plane in planes for name in AT_REST):
            await trio.sleep(0.05)


@asynccontextmanager
async def deployed(open_store: Callable[[], AbstractAsyncContextManager], redis_url: str) -> AsyncIterator[Plane]:
    network = network_of(worker, name="soak", logger=logging.Logger("soak", logging.CRITICAL))
    async with (
        open_store() as store,
        open_redis_transport(redis_url) as transport,
        network.run(store=store, transport=transport, recover=True, unload_after=0) as plane,
    ):
        yield plane


async def soak(open_plane: OpenPlane, seconds: float) -> list[str]:
    """Return the problems."""
    calls, memory, tasks = Counter[str](), list[Memory](), list[int]()
    rounds, began = min(ROUNDS, max(2, int(seconds))), time.monotonic()
    print(f"{'calls':>10} {'seconds':>8} {'resident MiB':>13} {'blocks':>10} {'tasks':>6}")
    async with open_plane() as one, open_plane() as other:
        for _ in range(rounds):
            await play_round([one, other], open_plane, seconds / rounds, calls)
            memory.append(now := measure())
            tasks.append(count_tasks())
            elapsed = time.monotonic() - began
            print(f"{calls.total():10,} {elapsed:8.0f} {now[0]:13.1f} {now[1]:10,} {tasks[-1]:6}", flush=True)
    print("\n" + ", ".join(f"{count:,} {name}" for name, count in sorted(calls.items())))
    warm, problems = rounds // 2 - 1, []
    mib, blocks = now.resident_mib - memory[warm].resident_mib, now.blocks - memory[warm].blocks
    if mib > SPARE_MIB or blocks > SPARE_BLOCKS:
        problems.append(f"Memory grew after warm-up: by {mib:.1f} MiB and {blocks:,} blocks")
    if tasks[-1] > tasks[warm] + LANES:  # a plane's own tasks come and go
        problems.append(f"Tasks remain: {tasks[-1] - tasks[warm]} more than after the warm-up")
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(description="Check that durable runs on a SQL store leave nothing behind.")
    parser.add_argument("database", choices=["sqlite", "postgres"])
    parser.add_argument("seconds", type=float, nargs="?", default=180)
    arguments = parser.parse_args()
    if not 0 < arguments.seconds < float("inf"):
        parser.error("seconds must be a positive number")
    random.seed(0)
    gc.freeze()
    with ExitStack() as stack:
        if arguments.database == "sqlite":
            open_store = partial(open_sqlite_store, Path(stack.enter_context(TemporaryDirectory()), "runs.db"))
        else:
            open_store = partial(open_postgres_store, stack.enter_context(Postgres()).url)
        open_plane = partial(deployed, open_store, stack.enter_context(Redis()).url)
        sys.exit("\n".join(trio.run(soak, open_plane, arguments.seconds)) or None)


if __name__ == "__main__":
    main()
