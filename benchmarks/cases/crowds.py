"""Many agents, runs, readers and waiters."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

import msgspec
import trio

from harness import TEXT, Meter
from m4trix_trio import Agent, Context, Run, agent, event
from ours import Begin, Done, Ping, Pong, deliver, network_of

from . import case

BEGIN = Begin(0, TEXT, True)


async def at_once(n: int, work: Callable[[], Awaitable[object]]) -> None:
    async with trio.open_nursery() as nursery:
        for _ in range(n):
            nursery.start_soon(work)


@agent
async def echo(ctx: Context[Ping, Pong]) -> None:
    ctx.emit(Pong(ctx.payload.i, TEXT, True))


def relay(n: int) -> list[Agent]:
    """Each has an event of its own."""
    steps = [Begin, *(event(f"step{k}")(msgspec.defstruct("Step", [], bases=(Ping,))) for k in range(n - 1)), Done]

    def runner(k: int) -> Agent:
        @agent(id=f"runner{k}", listens_to=[steps[k]], emits=[steps[k + 1]])
        async def run(ctx: Context) -> None:
            ctx.emit(steps[k + 1](ctx.payload.i + 1, TEXT, True))

        return run

    return [runner(k) for k in range(n)]


@case("agents that all hear each event, from 5", "delivery", 5)
@case("agents that all hear each event", "delivery", 50)
async def listeners(n: int, meter: Meter) -> None:
    await deliver(200, meter, n)


@case("agents in a chain", "hop", 50)
async def hops(n: int, meter: Meter) -> None:
    async with network_of(*relay(n)).run() as plane:
        with meter.time(20 * n):
            for _ in range(20):
                assert (await plane.execute(BEGIN)).result(Done).i == n


@case("agents to set up", "agent", 50)
async def set_up(n: int, meter: Meter) -> None:
    with meter.time(n):
        assert len(network_of(*relay(n)).agent_registrations) == n


@case("live runs, from 10", "run", 10)
@case("live runs", "run", 10_000)
async def live_runs(n: int, meter: Meter) -> None:
    """Each is started, asked once and ended, while all the others are live."""
    async with network_of(echo, idle_timeout=600).run() as plane:
        with meter.time(n):
            runs = [await plane.start(BEGIN) for _ in range(n)]
            for run in runs:
                await run.publish_and_await(Ping(1, TEXT, True), Pong)
            assert plane.statistics().active_runs == n
            await plane.drain(0)


@case("subscribers", "delivery", 300, subscribe=True)
@case("readers of one run", "delivery", 300, subscribe=False)
async def readers(n: int, meter: Meter, subscribe: bool) -> None:
    async def read() -> None:
        events = opened.pop()
        async for envelope in events:
            if envelope.name == "done":
                return

    async with network_of().run() as plane, AsyncExitStack() as stack:
        run = await plane.start(BEGIN)
        with meter.time(50 * n):
            enter = stack.enter_async_context
            opened = [await enter(plane.subscribe("main") if subscribe else run.events()) for _ in range(n)]
            async with trio.open_nursery() as nursery:
                nursery.start_soon(at_once, n, read)
                for payload in *[Ping(0, TEXT, True)] * 49, Done(0, TEXT, True):
                    await run.publish(payload)
            await stack.aclose()


@case("waiters for an outcome", "waiter", 1000, wait=Run.wait)
@case("waiters for a reply", "waiter", 1000, wait=lambda run: run.publish_and_await(Ping(1, TEXT, True), Pong))
@case("waiters for room", "waiter", 1000, wait=lambda run: run.publish(Ping(1, TEXT, True)))
async def waiters(n: int, meter: Meter, wait: Callable[[Run], Awaitable[object]]) -> None:
    async with network_of(echo).run() as plane, trio.open_nursery() as nursery:
        run = await plane.start(BEGIN)
        if wait is Run.wait:
            nursery.start_soon(run.publish, Done(0, TEXT, True))
        with meter.time(n):
            await at_once(n, lambda: wait(run))
        run.cancel()


@case("waiters for a context's turn", "run", 1000, concurrency=float("inf"), context_id="one")
@case("waiters for a permit", "run", 1000, concurrency=2, context_id=None)
async def turns(n: int, meter: Meter, concurrency: float, context_id: str | None) -> None:
    @agent(concurrency=concurrency)
    async def finisher(ctx: Context[Begin, Done]) -> None:
        await trio.lowlevel.checkpoint()
        ctx.emit(Done(0, TEXT, True))

    async with network_of(finisher).run() as plane:
        with meter.time(n):
            await at_once(n, lambda: plane.execute(BEGIN, context_id=context_id, on_busy="queue"))
