"""m4trix_trio's steps and questions, with recover=True.

A run that waits is unloaded at once, with unload_after=0, where by default that takes a minute.
With BENCH_VARIANT=loaded, the runs of `answer-runs` stay in memory, as those of DBOS do.
"""

import math
from collections.abc import Awaitable, Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import trio

import harness
from harness import IN_FLIGHT, TEXT, TWO_DAYS, VARIANT, Meter
from m4trix_trio import AgentNetwork, Context, Plane, agent
from m4trix_trio.stores import open_postgres_store, open_sqlite_store
from ours import Begin, Done, Msg, Ping, Pong, network_of
from servers import Postgres


async def add_one(message: Msg) -> Msg:
    return Msg(message.i + 1, TEXT, True)


def steps(n: int) -> AgentNetwork:
    @agent
    async def stepper(ctx: Context[Begin, Done]) -> None:
        message = Msg(0, TEXT, True)
        for _ in range(n):
            message = await ctx.step("add one", add_one, message)
        ctx.emit(Done(message.i, TEXT, True))

    return network_of(stepper, name="steps")


async def sqlite_steps(n: int, meter: Meter) -> None:
    """One run takes n steps. Each result is committed, with synchronous=FULL, before the next step begins."""
    with TemporaryDirectory() as folder:
        async with (
            open_sqlite_store(Path(folder, "runs.db")) as store,
            steps(n).run(store=store, recover=True) as plane,
        ):
            with meter.time(n):
                assert (await plane.execute(Begin(0, TEXT, True))).result(Done).i == n


def approvals() -> AgentNetwork:
    @agent
    async def approval(ctx: Context[Begin, Ping | Done]) -> None:
        answer = await ctx.ask(Ping(ctx.payload.i, TEXT, True), Pong, of="manager").wait(TWO_DAYS)
        ctx.emit(Done(ctx.payload.i + answer.payload.i, TEXT, True))

    return network_of(approval, name="approvals")


async def in_lanes(n: int, job: Callable[[int], Awaitable[object]]) -> None:
    pending = iter(range(n))

    async def lane() -> None:
        for i in pending:
            await job(i)

    async with trio.open_nursery() as nursery:
        for _ in range(IN_FLIGHT):
            nursery.start_soon(lane)


async def until_unloaded(plane: Plane, every: float = 0.01) -> None:
    while plane.statistics().active_runs:
        await trio.sleep(every)


async def waiting_runs(n: int, meter: Meter) -> None:
    """What n more waiting runs add to n. Each is only rows in the store, and no caller keeps its handle."""

    async def start_waiting() -> None:
        await in_lanes(n, lambda i: plane.start(Begin(i, TEXT, True)))
        await until_unloaded(plane)

    with TemporaryDirectory() as folder:
        async with (
            open_sqlite_store(Path(folder, "runs.db")) as store,
            approvals().run(store=store, recover=True, unload_after=0) as plane,
        ):
            await start_waiting()
            with meter.memory(n):
                await start_waiting()
            assert sum([1 async for _ in plane.questions()]) == 2 * n


async def answer_runs(n: int, meter: Meter) -> None:
    """Each caller answers a question, and awaits the outcome on its handle. Each run is first loaded from the store."""
    handles, ids, stay_loaded = {}, {}, VARIANT == "loaded"

    async def start(i: int) -> None:
        handles[i] = await plane.start(Begin(i, TEXT, True))

    async def answer(i: int) -> None:
        await plane.answer(ids[i], Pong(3, TEXT, True))
        assert (await handles[i].wait()).result(Done).i == i + 3

    with Postgres() as server:
        async with (
            open_postgres_store(server.url) as store,
            approvals().run(store=store, recover=True, unload_after=math.inf if stay_loaded else 0) as plane,
        ):
            await in_lanes(n, start)
            while len(ids) < n:
                ids = {each.decode(Ping).i: each.id async for each in plane.questions()}
            if not stay_loaded:
                await until_unloaded(plane)
            with meter.time(n):
                await in_lanes(n, answer)


if __name__ == "__main__":
    workloads = {"sqlite-steps": sqlite_steps, "waiting-runs": waiting_runs, "answer-runs": answer_runs}
    harness.main("m4trix_trio", workloads, trio.run)
