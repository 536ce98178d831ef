"""m4trix_trio, through its public API: validation and history on, only max_events and max_depth lifted.

With BENCH_VARIANT=asyncio, `mailbox` and `many-runs` are called from an asyncio program, through `aio.open`.
"""

import math
import sqlite3
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import trio

import harness
from harness import CONSUMERS, IN_FLIGHT, STREAMS, TEXT, VARIANT, YIELD_EVERY, Meter, Tally
from m4trix_trio import (
    Agent,
    AgentNetwork,
    Context,
    ContextFold,
    ContextView,
    NetworkSetup,
    Plane,
    Segment,
    SegmentedFold,
    SegmentedState,
    agent,
    aio,
    event,
    strategies,
)
from m4trix_trio.stores import open_postgres_store, open_sqlite_store
from servers import Postgres

#: That of a mailbox, by default.
CAPACITY = 16


class Msg(msgspec.Struct, frozen=True):
    i: int
    text: str
    flag: bool


@event("begin")
class Begin(Msg, frozen=True): ...


@event("ping")
class Ping(Msg, frozen=True): ...


@event("pong")
class Pong(Msg, frozen=True): ...


@event("done")
class Done(Msg, frozen=True): ...


@event("token", transient=True)
class Token(Msg, frozen=True): ...


def network_of(*agents: Agent, **options: Any) -> AgentNetwork:
    def wire(net: NetworkSetup) -> None:
        work = net.create_channel("work")
        for each in agents:
            net.register_agent(each).subscribe(net.main_channel, work).publish_to(work)
        net.ends_on(Done)

    ignored = ["unconsumed-event", "terminal-event-not-emitted"]
    return AgentNetwork.setup(wire, max_events=math.inf, max_depth=math.inf, ignore_warnings=ignored, **options)


async def time_one_run(network: AgentNetwork, meter: Meter, units: int, stored: int) -> None:
    """`stored` is how many events the run's history must hold, beside its start and its end."""
    async with aio.open(network) if VARIANT == "asyncio" else network.run() as plane:
        with meter.time(units):
            outcome = await plane.execute(Begin(0, TEXT, True))
        assert len(await plane.history(outcome.context_id, run_id=outcome.run_id).run()) == stored + 2


async def deliver(n: int, meter: Meter, consumers: int) -> None:
    tallies = [Tally() for _ in range(consumers)]

    @agent
    async def producer(ctx: Context[Begin, Ping]) -> None:
        for i in range(n):
            ctx.emit(Ping(i, TEXT, True))

    def consumer(k: int, tally: Tally) -> Agent:
        @agent(id=f"consumer{k}")
        async def consume(ctx: Context[Ping]) -> None:
            tally.see(ctx.payload.i)
            if tally.count == n and all(other.count == n for other in tallies):
                ctx.complete()

        return consume

    network = network_of(producer, *(consumer(k, tally) for k, tally in enumerate(tallies)))
    await time_one_run(network, meter, n * consumers, stored=n)
    assert all(tally.count == n for tally in tallies)


async def mailbox(n: int, meter: Meter) -> None:
    await deliver(n, meter, 1)


def counter(n: int, tally: Tally) -> Agent:
    @agent
    async def consumer(ctx: Context[Ping]) -> None:
        tally.see(ctx.payload.i)
        if tally.count == n:
            ctx.complete()

    return consumer


async def back_pressure(n: int, meter: Meter) -> None:
    tally = Tally()

    @agent
    async def producer(ctx: Context[Begin, Ping]) -> None:
        for i in range(n):
            await ctx.send(Ping(i, TEXT, True))
            assert i - tally.count <= CAPACITY

    await time_one_run(network_of(producer, counter(n, tally)), meter, n, stored=n)
    assert tally.count == n


async def outside_publish(n: int, meter: Meter) -> None:
    tally = Tally()
    async with network_of(counter(n, tally)).run() as plane:
        with meter.time(n):
            run = await plane.start(Begin(0, TEXT, True))
            for i in range(n):
                await run.publish(Ping(i, TEXT, True))
            await run.wait()
    assert tally.count == n


async def fan_out(n: int, meter: Meter) -> None:
    await deliver(n, meter, CONSUMERS)


async def ping_pong(n: int, meter: Meter) -> None:
    tally = Tally()

    def player(id: str, hears: list[type], answer: Callable[..., Msg]) -> Agent:
        @agent(id=id, listens_to=hears, emits=[answer])
        async def play(ctx) -> None:
            tally.see(ctx.payload.i)
            if tally.count < n:
                ctx.emit(answer(ctx.payload.i + 1, TEXT, True))
            else:
                ctx.complete()

        return play

    network = network_of(player("ping", [Begin, Ping], Pong), player("pong", [Pong], Ping))
    await time_one_run(network, meter, n, stored=n - 1)
    assert tally.count == n


async def request_reply(n: int, meter: Meter) -> None:
    tally = Tally()

    @agent
    async def client(ctx: Context[Begin, Ping]) -> None:
        for i in range(n):
            tally.see((await ctx.emit_and_await(Ping(i, TEXT, True), Pong)).payload.i)
        ctx.complete()

    @agent(replies=[Pong])
    async def server(ctx: Context[Ping, Pong]) -> None:
        ctx.emit(Pong(ctx.payload.i, TEXT, False))

    await time_one_run(network_of(client, server), meter, n, stored=2 * n)
    assert tally.count == n


def chain(**options: Any) -> AgentNetwork:
    @agent
    async def a(ctx: Context[Begin, Ping]) -> None:
        ctx.emit(Ping(ctx.payload.i + 1, TEXT, True))

    @agent
    async def b(ctx: Context[Ping, Pong]) -> None:
        ctx.emit(Pong(ctx.payload.i + 1, TEXT, True))

    @agent
    async def c(ctx: Context[Pong, Done]) -> None:
        ctx.emit(Done(ctx.payload.i + 1, TEXT, True))

    return network_of(a, b, c, **options)


async def time_runs(plane: Plane, n: int, meter: Meter, in_flight: int = IN_FLIGHT) -> None:
    pending, done = iter(range(n)), 0

    async def lane() -> None:
        nonlocal done
        for i in pending:
            assert (await plane.execute(Begin(i, TEXT, True))).result(Done).i == i + 3
            done += 1

    with meter.time(n):
        async with trio.open_nursery() as nursery:
            for _ in range(in_flight):
                nursery.start_soon(lane)
    assert done == n


async def many_runs(n: int, meter: Meter) -> None:
    async with chain().run() as plane:
        await time_runs(plane, n, meter)


async def many_runs_from_asyncio(n: int, meter: Meter) -> None:
    async def run(i: int) -> int:
        return (await plane.execute(Begin(i, TEXT, True))).result(Done).i

    async with aio.open(chain()) as plane:
        await harness.time_runs(n, meter, run)


async def sqlite_runs(n: int, meter: Meter, in_flight: int = IN_FLIGHT) -> None:
    """Each of a run's five events is committed, with synchronous=FULL, before anything acts on it."""
    with TemporaryDirectory() as folder:
        async with open_sqlite_store(Path(folder, "runs.db")) as store:
            async with chain(name="chain").run(store=store, recover=True) as plane:
                await time_runs(plane, n, meter, in_flight)
        with closing(sqlite3.connect(Path(folder, "runs.db"))) as db:
            assert db.execute("SELECT count(*) FROM events").fetchone() == (5 * n,)


async def take_over(n: int, meter: Meter) -> None:
    """From opening a plane until it has finished n runs that another left in the middle of an invocation."""
    finished = 0

    @agent
    async def worker(ctx: Context[Begin, Ping | Done]) -> None:
        nonlocal finished
        ctx.emit(Ping(0, TEXT, True))
        if ctx.attempt == 1:
            await trio.sleep_forever()
        finished += 1
        ctx.emit(Done(0, TEXT, True))

    async def lane() -> None:
        for i in pending:
            await plane.start(Begin(i, TEXT, True))

    network, pending = network_of(worker, name="take-over"), iter(range(n))
    with TemporaryDirectory() as folder:
        async with open_sqlite_store(Path(folder, "runs.db")) as store:
            async with network.run(store=store, recover=True) as plane:
                async with trio.open_nursery() as nursery:
                    for _ in range(IN_FLIGHT):
                        nursery.start_soon(lane)
                await plane.drain(0)
            with meter.time(n):
                async with network.run(store=store, recover=True):
                    pass
        with closing(sqlite3.connect(Path(folder, "runs.db"))) as db:
            assert (finished, *db.execute("SELECT count(*) FROM events").fetchone()) == (n, 4 * n)


async def postgres_runs(n: int, meter: Meter, in_flight: int = IN_FLIGHT) -> None:
    """Each of a run's five events is committed, with synchronous_commit on, before anything acts on it."""
    with Postgres() as server:
        async with (
            open_postgres_store(server.url) as store,
            chain(name="chain").run(store=store, recover=True) as plane,
        ):
            await time_runs(plane, n, meter, in_flight)
            keys = await store.list_contexts()
            assert (len(keys), len((await store.read_context(keys[-1])).events)) == (n, 5)


async def token_stream(n: int, meter: Meter, streams: int = 1, burst: int = YIELD_EVERY) -> None:
    each, tallies = max(n // streams, 1), [Tally() for _ in range(streams)]

    @agent
    async def speaker(ctx: Context[Begin, Token]) -> None:
        for i in range(each):
            ctx.emit(Token(i, TEXT, True))
            if (i + 1) % burst == 0:
                await trio.lowlevel.checkpoint()
        ctx.complete()

    async def listen(tally: Tally) -> None:
        async with plane.stream(Begin(0, TEXT, True), channel="work") as events:
            async for envelope in events:
                if envelope.name == "token":
                    tally.see(envelope.payload.i)

    async with network_of(speaker).run() as plane:
        with meter.time(streams * each):
            async with trio.open_nursery() as nursery:
                for tally in tallies:
                    nursery.start_soon(listen, tally)
    assert all(tally.count == each for tally in tallies)


async def parked_runs(n: int, meter: Meter) -> None:
    """Each run has a caller that waits for its outcome, as the peers' do."""
    parked, released = 0, trio.Event()

    @agent
    async def parker(ctx: Context[Begin]) -> None:
        nonlocal parked
        parked += 1
        await released.wait()
        ctx.complete()

    async with network_of(parker).run() as plane, trio.open_nursery() as nursery:
        with meter.memory(n):
            for i in range(n):
                nursery.start_soon(plane.execute, Begin(i, TEXT, True))
                while ((i + 1) % IN_FLIGHT == 0 or i + 1 == n) and parked <= i:
                    await trio.lowlevel.checkpoint()
        assert parked == n == plane.statistics().active_runs
        released.set()


async def chat(n: int, meter: Meter, assistant: Agent) -> None:
    async with network_of(assistant).run() as plane:

        async def turn(t: int) -> int:
            return (await plane.execute(Begin(2 * t, TEXT, True), context_id="chat")).result(Done).i + 1

        await harness.time_turns(n, meter, turn)


async def long_chat(n: int, meter: Meter) -> None:
    """The conversation is a tuple, which readers share, or with the variant "list" one that each gets a copy of."""
    if VARIANT == "list":
        messages = ContextFold("messages", initial=list, state=list[Msg])
        messages.on(Begin | Done)(lambda state, envelope: [*state, envelope.payload])
    else:
        messages = ContextFold("messages", initial=tuple, state=tuple[Msg, ...])
        messages.on(Begin | Done)(lambda state, envelope: (*state, envelope.payload))

    @agent(folds=[messages])
    async def assistant(ctx: Context[Begin, Done]) -> None:
        ctx.emit(Done(len(await ctx.read(messages)), TEXT, False))

    await chat(n, meter, assistant)


def conversation() -> SegmentedFold[Msg, int]:
    """A segment for each turn, which its answer replaces. The summary is how many turns are gone."""
    turns = SegmentedFold("turns", data=Msg, summary=int)
    turns.open(Begin)(lambda envelope: Segment(str(envelope.payload.i), Msg(envelope.payload.i, TEXT, True)))
    turns.attach(Done, to=lambda envelope: str(envelope.payload.i - 1))(lambda data, _: Msg(data.i, TEXT, False))
    return turns


async def compacted_chat(n: int, meter: Meter) -> None:
    """long-chat through a view, compacted about every 25 turns."""
    turns = conversation()
    view = ContextView(turns, strategies=[strategies.drop_oldest()], count=lambda _: 20)

    @agent(folds=[turns])
    async def assistant(ctx: Context[Begin, Done]) -> None:
        result = await ctx.compact(
            turns, view=view, budget=1000, summarize=lambda gone, older: (gone or 0) + len(older)
        )
        ctx.emit(Done(2 * ((result.state.summary or 0) + len(result.state.segments)) - 1, TEXT, False))

    await chat(n, meter, assistant)


def alone(one: Agent) -> AgentNetwork:
    return AgentNetwork.setup(
        lambda net: net.register_agent(one).subscribe("main").publish_to("main"), max_events=math.inf
    )


async def cold_read(n: int, meter: Meter) -> None:
    """The first read of a segmented fold, over a history of n events."""
    turns = conversation()

    @agent(folds=[turns])
    async def assistant(ctx: Context[Ping, Begin | Done]) -> None:
        for i in range(0, n, 2):
            ctx.emit(Begin(i, TEXT, True))
            ctx.emit(Done(i + 1, TEXT, True))
        with meter.time(n):
            state = await ctx.read(turns)
        assert [segment.data.flag for segment in state.segments] == [False] * (n // 2)
        ctx.complete()

    async with alone(assistant).run() as plane:
        await plane.execute(Ping(0, TEXT, True))


async def resume_session(n: int, meter: Meter) -> None:
    """Open the file and the session, and take a turn, in a compacted session that began with n events."""
    turns, resumes = conversation(), 30

    @agent(folds=[turns])
    async def assistant(ctx: Context[Ping, Begin | Done]) -> None:
        for i in range(0, ctx.payload.i, 2):
            ctx.emit(Begin(i, TEXT, True))
            ctx.emit(Done(i + 1, TEXT, True))
        if ctx.payload.i:
            await ctx.compact(turns, lambda state: SegmentedState(len(state.segments) - 5, state.segments[-5:]))
        assert (await ctx.read(turns)).summary == n // 2 - 5
        ctx.complete()

    async def turn(mode: str, events: int) -> None:
        async with (
            open_sqlite_store(Path(folder, "session.db")) as store,
            alone(assistant).run(store=store) as plane,
            plane.open_session("chat", mode=mode) as session,
        ):
            await session.execute(Ping(events, TEXT, True))

    with TemporaryDirectory() as folder:
        await turn("create", n)
        with meter.time(resumes):
            for _ in range(resumes):
                await turn("resume", 0)


if __name__ == "__main__" and VARIANT == "asyncio":
    harness.main("m4trix_trio", {"mailbox": mailbox, "many-runs": many_runs_from_asyncio})
elif __name__ == "__main__":
    harness.main(
        "m4trix_trio",
        {
            "mailbox": mailbox,
            "back-pressure": back_pressure,
            "outside-publish": outside_publish,
            "ping-pong": ping_pong,
            "fan-out": fan_out,
            "request-reply": request_reply,
            "many-runs": many_runs,
            "token-stream": token_stream,
            "token-trickle": partial(token_stream, streams=STREAMS, burst=1),
            "parked-runs": parked_runs,
            "sqlite-runs": sqlite_runs,
            "sqlite-one-run": partial(sqlite_runs, in_flight=1),
            "take-over": take_over,
            "postgres-runs": postgres_runs,
            "postgres-one-run": partial(postgres_runs, in_flight=1),
            "resume-session": resume_session,
            "long-chat": long_chat,
            "compacted-chat": compacted_chat,
            "cold-read": cold_read,
        },
        trio.run,
    )
