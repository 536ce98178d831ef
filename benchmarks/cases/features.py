"""Tools, joins, children, folds, tracing, the assistant and asyncio."""

import asyncio
from typing import Any

import trio

from harness import TEXT, Meter, Workload
from m4trix_trio import Context, ContextFold, Tracer, agent, aio, gather, join, tool
from m4trix_trio.assistant import Answer, Prompt, ScriptedModel, assistant_network, generate
from ours import Begin, Ping, Pong, Token, chain, many_runs_from_asyncio, network_of, time_runs
from ours_model import InstantModel

from . import case, plane_on

BEGIN = Begin(0, TEXT, True)


async def time_one(meter: Meter, units: int, *agents: Any) -> None:
    async with network_of(*agents).run() as plane:
        with meter.time(units):
            await plane.execute(BEGIN)


@tool
async def add(a: int, b: int) -> int:
    """Add."""
    return a + b


@tool
def add_in_thread(a: int, b: int) -> int:
    """Add."""
    return a + b


@case("async tools", "call", 500, name="add")
@case("plain tools", "call", 500, name="add_in_thread")
async def tools(n: int, meter: Meter, name: str) -> None:
    @agent(tools=[add, add_in_thread])
    async def caller(ctx: Context[Begin]) -> None:
        for i in range(n):
            assert await ctx.tools.execute(name, {"a": i, "b": 1}) == i + 1
        ctx.complete()

    await time_one(meter, n, caller)


@case("joins", "part", 2000, gathers=False)
@case("gathers", "part", 2000, gathers=True)
async def joins(n: int, meter: Meter, gathers: bool) -> None:
    @agent
    async def source(ctx: Context[Begin, Ping | Pong]) -> None:
        for kind in Ping, Pong:
            for i in range(n // 2):
                ctx.emit(kind(i, TEXT, True))

    async def finish(ctx: Context, first: Any, second: Any) -> None:
        if len(second) == n if gathers else second.i == n // 2 - 1:
            ctx.complete()

    made = gather(Begin, Ping | Pong, count=lambda _: n) if gathers else join(Ping, Pong, key=lambda part: part.i)
    await time_one(meter, n, source, made(finish))


@case("child runs", "child", 500, store="memory", recover=False)
@case("child runs, sqlite, recovering", "child", 200, store="sqlite", recover=True)
async def children(n: int, meter: Meter, store: str, recover: bool) -> None:
    @agent
    async def parent(ctx: Context[Begin]) -> None:
        assert len(await ctx.execute_many(Ping(i, TEXT, True) for i in range(n))) == n
        ctx.complete()

    @agent
    async def child(ctx: Context[Ping]) -> None:
        ctx.report_usage(input_tokens=1, cost_usd=0.001, model="small")
        ctx.complete()

    async with plane_on(store, network_of(parent, child, name="family"), recover=recover) as plane:
        with meter.time(n):
            assert (await plane.execute(BEGIN)).usage.total_tokens == n


for store in "memory", "sqlite":

    @case(f"fold reads, {store}", "read", 300, store=store)
    async def fold_reads(n: int, meter: Meter, store: str) -> None:
        count = ContextFold("count", initial=int, state=int)
        count.on(Ping)(lambda so_far, _: so_far + 1)

        @agent(folds=[count])
        async def reader(ctx: Context[Begin, Ping]) -> None:
            for i in range(n):
                ctx.emit(Ping(i, TEXT, True))
                assert await ctx.read(count) == i + 1
            ctx.complete()

        async with plane_on(store, network_of(reader)) as plane:
            with meter.time(n):
                await plane.execute(BEGIN)


class Listening(Tracer):
    def on_event(self, run: object, event: object) -> None:
        pass


def open_telemetry() -> Tracer:
    from opentelemetry.sdk.trace import TracerProvider

    from m4trix_trio.observe.otel import OpenTelemetryTracer

    return OpenTelemetryTracer(TracerProvider())


@case("many runs", "run", 500, options=dict)
@case("many runs, with metrics", "run", 500, options=lambda: {"on_metric": lambda metric: None})
@case("many runs, with a tracer", "run", 500, options=lambda: {"tracer": Listening()})
@case("many runs, with OpenTelemetry", "run", 500, options=lambda: {"tracer": open_telemetry()})
async def traced(n: int, meter: Meter, options: Any) -> None:
    async with chain(**options()).run() as plane:
        await time_runs(plane, n, meter)


@case("agents invoked alone", "call", 500)
async def invoked(n: int, meter: Meter) -> None:
    first = chain().agent_registrations["a"].agent
    with meter.time(n):
        for _ in range(n):
            assert len(await first.invoke(BEGIN)) == 1


@case("turns of the assistant, in a session on sqlite", "turn", 50)
async def assistant(n: int, meter: Meter) -> None:
    model = ScriptedModel([{"type": "text", "text": "A short answer."}] * 2 * n)
    network = assistant_network(model, token_budget=2000)
    async with plane_on("sqlite", network) as plane, plane.open_session("chat", mode="create") as session:
        with meter.time(n):
            for _ in range(n):
                assert (await session.execute(Prompt(TEXT))).result(Answer).text


@case("generate, with two tools", "call", 100, store="memory")
@case("generate, with two tools, sqlite, recovering", "call", 30, store="sqlite")
async def generated(n: int, meter: Meter, store: str) -> None:
    @agent(tools=[add])
    async def caller(ctx: Context[Begin]) -> None:
        for _ in range(n):
            assert await generate(ctx, InstantModel(), TEXT) == "3 7"
        ctx.complete()

    async with plane_on(store, network_of(caller, name="generate"), recover=store != "memory") as plane:
        with meter.time(n):
            await plane.execute(BEGIN)


async def stream_to_asyncio(n: int, meter: Meter) -> None:
    @agent
    async def speaker(ctx: Context[Begin, Token]) -> None:
        for i in range(n):
            ctx.emit(Token(i, TEXT, True))
            await trio.lowlevel.checkpoint()
        ctx.complete()

    async with aio.open(network_of(speaker)) as plane:
        with meter.time(n):
            async with plane.stream(BEGIN, channel="work") as events:
                assert sum([each.name == "token" async for each in events]) == n


@case("from asyncio, many runs", "run", 500, workload=many_runs_from_asyncio)
@case("from asyncio, a stream", "token", 10_000, workload=stream_to_asyncio)
async def from_asyncio(n: int, meter: Meter, workload: Workload) -> None:
    await trio.to_thread.run_sync(asyncio.run, workload(n, meter))
