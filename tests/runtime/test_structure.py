"""G14 and G16: nothing outlives its run, and runs nest as Trio's tasks do."""

import contextvars
import gc
import sys
from contextlib import asynccontextmanager, suppress

import pytest
import trio

from m4trix_trio import PlaneClosedError, RunCancelledError, RunEndedError, RunFailedError, UnknownRunError
from m4trix_trio.stores import MemoryStore
from tests.kit import (
    CANCELLED,
    Answer,
    Ask,
    Done,
    Note,
    Start,
    WaitingStore,
    Work,
    assert_nothing_left,
    collect,
    finisher,
    names,
    network_of,
    on,
    quiet,
    sleeper,
    stored,
)


def tasks_living():
    return trio.lowlevel.current_statistics().tasks_living


async def test_a_model_stream_is_closed_before_the_run_end_event(autojump_clock, store):
    steps = []

    @asynccontextmanager
    async def model_stream():
        try:
            yield
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(3)
            steps.append("closed")

    @on(Start)
    async def talker(ctx):
        async with model_stream():
            await trio.sleep_forever()

    before = tasks_living()
    async with network_of(talker, store=store).run() as plane:
        async with plane.stream(Start()) as events:
            await quiet()
            events.run.cancel()
            async for envelope in events:
                steps.append(envelope.name)
        assert tasks_living() == before
        assert_nothing_left(plane)
    assert steps == ["start", "closed", CANCELLED]


async def test_after_fifty_thousand_mixed_endings_everything_is_back_where_it_began(autojump_clock):
    @on(Start, concurrency=30)
    async def moody(ctx):
        match ctx.payload.n % 5:
            case 0:
                ctx.emit(Done())
            case 1:
                raise ValueError
            case 2:
                ctx.emit(Note("invalid"))
            case 3:
                await ctx.emit_and_await(Ask(), Answer)

    async def lane(plane, runs):
        for n in range(runs):
            with suppress(RunFailedError), trio.move_on_after(20):
                await plane.execute(Start(n), idle_timeout=1)

    async def blocks_after(plane, runs):
        async with trio.open_nursery() as nursery:
            for _ in range(50):
                nursery.start_soon(lane, plane, runs // 50)
        await trio.sleep(100)
        gc.collect()
        return sys.getallocatedblocks()

    before = tasks_living()
    async with network_of(moody).run() as plane:
        warm = await blocks_after(plane, 3_000)
        assert await blocks_after(plane, 47_000) - warm < 10_000
        assert (tasks_living(), plane.statistics().remembered_runs) == (before, 1000)
        assert_nothing_left(plane)


async def test_publishing_to_an_ended_or_unknown_run_never_starts_one(autojump_clock):
    async with network_of(finisher, store=MemoryStore(max_contexts=2000)).run() as plane:
        first, *_, last = [await plane.execute(Start()) for _ in range(1001)]
        with pytest.raises(RunEndedError):
            await plane.publish(Start(), run_id=last.run_id, context_id=last.context_id)
        for run_id in first.run_id, "never":
            with pytest.raises(UnknownRunError):
                await plane.publish(Start(), run_id=run_id, context_id=first.context_id)
        assert len((await plane.history(first.context_id).context()).events) == 3
        assert_nothing_left(plane)


async def test_cancelling_the_caller_of_execute_cancels_the_run(autojump_clock, store):
    async with network_of(sleeper, store=store).run() as plane:
        with trio.move_on_after(1), pytest.raises(trio.Cancelled):
            await plane.execute(Start(9), context_id="chat")
        assert_nothing_left(plane)
        end = (await plane.history("chat").context()).events[-1]
    assert (end.name, end.payload) == (CANCELLED, {"reason": "caller-cancelled"})


async def test_a_call_in_a_cancelled_scope_starts_nothing(autojump_clock, store):
    async with network_of(finisher, store=store).run() as plane:
        with trio.CancelScope() as scope:
            scope.cancel()
            await plane.execute(Start(), context_id="chat")
        assert (await plane.history("chat").context()).events == []


async def test_a_reader_that_breaks_after_one_event_cancels_the_run_and_leaves_nothing(autojump_clock, store):
    async with network_of(sleeper, store=store).run() as plane:
        async with plane.stream(Start(9)) as events:
            async for _ in events:
                break
        gc.collect()
        assert events.run.outcome.reason == "stream-closed"
        assert_nothing_left(plane)


async def test_a_start_cancelled_before_it_returns_cancels_its_run(autojump_clock):
    async with network_of(sleeper, store=WaitingStore(latency=2)).run() as plane:
        with trio.move_on_after(1):
            await plane.start(Start(), context_id="chat")
        await trio.sleep(10)
        assert names((await plane.history("chat").context()).events) == ["start", CANCELLED]


async def test_a_started_run_outlives_its_callers_scope_and_the_plane_waits_for_it(autojump_clock, store):
    async with network_of(sleeper, store=store).run() as plane:
        with trio.move_on_after(1):
            run = await plane.start(Start(9))
            await run.wait()
    assert (run.outcome.status, round(trio.current_time())) == ("completed", 9)


async def test_a_closing_plane_waits_for_runs_that_other_tasks_hold(autojump_clock, store):
    results = []

    async def outsider(plane):
        async with plane.subscribe("main") as everything:
            async with plane.stream(Note()) as events:
                await trio.sleep(5)
                with pytest.raises(PlaneClosedError):
                    await plane.start(Start())
                await events.run.publish(Done())
            results.extend(names(await collect(everything)))

    async with trio.open_nursery() as nursery:
        async with network_of(store=store).run() as plane:
            nursery.start_soon(outsider, plane)
            await quiet()
        assert round(trio.current_time()) == 5
    assert results == ["note", "done", "m4trix:run.completed"]
    with pytest.raises(PlaneClosedError):
        await plane.subscribe("main").__aenter__()


@pytest.mark.parametrize("how", ["exception", "cancellation"])
async def test_an_exception_or_a_cancellation_cancels_every_run_of_the_plane(autojump_clock, store, how):
    async def outsider(plane, on_busy):
        with pytest.raises(RunCancelledError, match="plane-closed"):
            await plane.execute(Start(9), context_id="chat", on_busy=on_busy)

    async with trio.open_nursery() as nursery:
        with suppress(KeyError), trio.move_on_after(1):
            async with network_of(sleeper, store=store).run() as plane:
                run = await plane.start(Start(9), context_id="chat")
                nursery.start_soon(outsider, plane, "parallel")
                nursery.start_soon(outsider, plane, "queue")
                await quiet()
                if how == "exception":
                    raise KeyError
        assert_nothing_left(plane)
    assert names(await stored(plane, run)) == ["start", CANCELLED]
    assert trio.current_time() < 2


@pytest.mark.parametrize("error", [KeyError("mine"), ExceptionGroup("mine", [KeyError()]), KeyboardInterrupt()])
async def test_a_lone_exception_comes_out_of_our_blocks_as_itself(autojump_clock, store, error):
    async def body():
        async with (
            network_of(sleeper, store=store).run() as plane,
            plane.subscribe("main"),
            plane.stream(Start(9)) as events,
            events.run.events(),
        ):
            await plane.start(Start(9))
            raise error

    with pytest.raises(type(error)) as raised:
        await body()
    assert (repr(raised.value), raised.value.__context__) == (repr(error), None)


async def test_drain_waits_then_cancels_the_rest(autojump_clock, store):
    async with network_of(sleeper, store=store).run() as plane:
        quick, slow = await plane.start(Start(1)), await plane.start(Start(9))
        await plane.drain(5)
        assert (quick.outcome.status, slow.outcome.reason, round(trio.current_time())) == ("completed", "drained", 5)
        with pytest.raises(PlaneClosedError):
            await plane.execute(Start())


async def test_agents_see_the_context_variables_of_the_caller_that_started_the_run(autojump_clock, store):
    variable, seen = contextvars.ContextVar("variable"), []

    @on(Start)
    async def first(ctx):
        seen.append(variable.get())
        variable.set("first agent")
        ctx.emit(Work())

    @on(Work)
    async def second(ctx):
        seen.append(variable.get())

    @on(Note)
    async def third(ctx):
        seen.append(variable.get())

    variable.set("plane")
    async with network_of(first, second, third, store=store).run() as plane:
        variable.set("caller")
        run = await plane.start(Start())
        variable.set("publisher")
        await run.publish(Note())
    assert seen == ["caller"] * 3


async def test_an_agent_that_drains_its_own_plane_is_cancelled_with_the_rest(autojump_clock, store):
    @on(Start)
    async def drainer(ctx):
        await plane.drain(5)

    async with network_of(drainer, store=store).run() as plane:
        assert (await (await plane.start(Start())).wait()).reason == "drained"
