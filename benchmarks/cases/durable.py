"""Steps, questions, unloading, and listing and forking what is stored."""

import math

from harness import TEXT, Meter
from m4trix_trio import Context, agent
from ours import Begin, Done, Ping, Pong, chain, network_of, time_runs
from ours_waiting import approvals, in_lanes, steps, until_unloaded

from . import case, plane_on
from .storage import filler


@case("steps, memory", "step", 500, store="memory")
@case("steps, sqlite", "step", 100, store="sqlite")
async def take_steps(n: int, meter: Meter, store: str) -> None:
    async with plane_on(store, steps(n), recover=store != "memory") as plane:
        with meter.time(n):
            assert (await plane.execute(Begin(0, TEXT, True))).result(Done).i == n


@case("questions of many runs, memory", "run", 200, store="memory", options={})
@case("questions of many runs, sqlite", "run", 200, store="sqlite", options={"recover": True})
@case("questions of many runs, unloaded", "run", 200, store="sqlite", options={"recover": True, "unload_after": 0})
async def questions(n: int, meter: Meter, store: str, options: dict[str, float]) -> None:
    handles, ids = {}, {}

    async def start(i: int) -> None:
        handles[i] = await plane.start(Begin(i, TEXT, True))

    async def answer(i: int) -> None:
        await plane.answer(ids[i], Pong(3, TEXT, True))
        assert (await handles[i].wait()).result(Done).i == i + 3

    async with plane_on(store, approvals(), **options) as plane:
        with meter.time(n):
            await in_lanes(n, start)
            while len(ids) < n:
                ids = {each.decode(Ping).i: each.id async for each in plane.questions()}
            if "unload_after" in options:
                await until_unloaded(plane)
            await in_lanes(n, answer)


@case("questions of one run, sqlite", "question", 20, unload_after=math.inf)
@case("questions of one run, unloaded at each", "question", 20, unload_after=0)
async def interview(n: int, meter: Meter, unload_after: float) -> None:
    @agent
    async def asker(ctx: Context[Begin, Ping | Done]) -> None:
        answers = [await ctx.ask(Ping(i, TEXT, True), Pong, of="manager").wait(60) for i in range(n)]
        ctx.emit(Done(sum(each.payload.i for each in answers), TEXT, True))

    network = network_of(asker, name="interview")
    async with plane_on("sqlite", network, recover=True, unload_after=unload_after) as plane:
        with meter.time(n):
            run = await plane.start(Begin(0, TEXT, True))
            for _ in range(n):
                while not (ids := [each.id async for each in plane.questions()]):
                    pass
                if not unload_after:
                    await until_unloaded(plane, every=0.001)
                await plane.answer(ids[0], Pong(1, TEXT, True))
            assert (await run.wait()).result(Done).i == n


for store in "memory", "sqlite":

    @case(f"runs listed, {store}", "run", 100, store=store)  # MemoryStore keeps only so many contexts
    async def listed(n: int, meter: Meter, store: str) -> None:
        async with plane_on(store, chain()) as plane:
            await time_runs(plane, n, Meter())
            with meter.time(n):
                assert len([each async for each in plane.runs(status="completed")]) == n

    @case(f"fork of a history, {store}", "event", 5000, store=store)
    async def forked(n: int, meter: Meter, store: str) -> None:
        async with plane_on(store, network_of(filler)) as plane:
            outcome = await plane.execute(Begin(n, TEXT, True))
            with meter.time(n):
                fork = await plane.fork(outcome.context_id)
            assert len(await plane.history(fork, run_id=outcome.run_id).run()) == n + 2
