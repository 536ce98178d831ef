"""G1 to G3: order within a run, and independence between runs."""

import threading

import pytest
import trio

from m4trix_trio import AgentNetwork, ContextBusyError, DuplicateRunError, EventValidationError, RunCancelledError
from m4trix_trio.runtime.run.run import LiveRun
from tests.kit import (
    CANCELLED,
    COMPLETED,
    Answer,
    Done,
    Note,
    Start,
    Token,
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


async def test_history_mailboxes_and_readers_see_one_order(autojump_clock, store):
    heard = []

    def speaker(name, first):
        @on(Start, id=name)
        async def speak(ctx):
            for n in range(first, first + 4):
                ctx.emit(Work(n))
                ctx.emit(Token(n))
                await trio.lowlevel.checkpoint()

        return speak

    @on(Work, Token)
    async def listener(ctx):
        heard.append(ctx.trigger)
        if len(heard) == 16:
            ctx.emit(Done())

    network = network_of(speaker("a", 0), speaker("b", 10), listener, store=store)
    async with network.run() as plane, plane.stream(Start()) as events:
        read = await collect(events)
        history = await stored(plane, events.run)
    assert read[1:-2] == heard
    assert [each.meta for each in read if each.name != "token"] == [each.meta for each in history]
    assert names(heard) == ["work", "token"] * 8


async def test_an_agent_handles_one_event_of_a_run_at_a_time(autojump_clock, store):
    steps = []

    @on(Work)
    async def worker(ctx):
        steps.append(("in", ctx.payload.n))
        await trio.sleep(3 - ctx.payload.n)
        steps.append(("out", ctx.payload.n))

    async with network_of(worker, store=store).run() as plane:
        run = await plane.start(Start())
        for n in range(3):
            await run.publish(Work(n))
    assert steps == [(step, n) for n in range(3) for step in ("in", "out")]


async def test_an_event_on_two_channels_arrives_once_and_lifecycle_events_never_do(autojump_clock, store):
    heard = []

    @on()
    async def catch_all(ctx):
        heard.append(ctx.trigger.name)
        if ctx.trigger.name == "work":
            raise ValueError

    def wire(net):
        net.register_agent(catch_all).subscribe(net.main_channel, net.create_channel("side")).publish_to("side")

    network = AgentNetwork.setup(wire, store=store, on_agent_error="continue")
    async with network.run() as plane:
        run = await plane.start(Start())
        await run.publish(Work(), channel=["main", "side"])
        await run.wait()
        assert "m4trix:agent.error" in names(await stored(plane, run))
    assert heard == ["start", "work"]


async def test_meta_links_each_event_to_its_cause(autojump_clock, store):
    async with network_of(finisher, store=store).run() as plane:
        outcome = await plane.execute(Start(), context_id="chat", run_id="turn")
        start, done, end = (each.meta for each in await stored(plane, outcome))
    assert (start.depth, start.causation_id, start.agent_id) == (0, None, None)
    assert (done.depth, done.causation_id, done.agent_id) == (1, start.event_id, "finisher")
    assert {(meta.run_id, meta.context_id) for meta in (start, done, end)} == {("turn", "chat")}
    assert len({start.event_id, done.event_id, end.event_id}) == 3
    assert 1.7e12 < start.ts <= done.ts <= end.ts
    assert outcome.event.meta == done


async def test_a_slow_run_does_not_delay_another(autojump_clock, store):
    async with network_of(sleeper, store=store).run() as plane:
        await plane.start(Start(50))
        await plane.execute(Start(1))
        assert trio.current_time() == pytest.approx(1, abs=0.1)


async def test_a_cap_is_first_come_first_served_over_all_planes(autojump_clock, store):
    began = []

    @on(Start, concurrency=2)
    async def capped(ctx):
        began.append((ctx.payload.n, round(trio.current_time() / 100)))
        await trio.sleep(100)  # longer than the idle timeout, which does not run while waiting for a cap
        ctx.emit(Done())

    network = network_of(capped, store=store)
    async with network.run() as first, network.run() as second:
        runs = [await (first, second)[n % 2].start(Start(n)) for n in range(5)]
    assert sorted(began) == [(0, 0), (1, 0), (2, 1), (3, 1), (4, 2)]
    assert {run.outcome.status for run in runs} == {"completed"}


async def test_a_run_cancelled_as_it_gets_a_permit_passes_it_on(autojump_clock, store):
    runs, began = [], []

    @on(Start, concurrency=1)
    async def capped(ctx):
        began.append(ctx.payload.n)
        await trio.sleep(1)
        ctx.emit(Done())

    async with network_of(capped, store=store).run() as plane:
        runs += [await plane.start(Start(n)) for n in range(4)]
        await quiet()
        runs[0].cancel()
        runs[1].cancel()
        await trio.lowlevel.checkpoint()
        runs[2].cancel()
    assert (began[0], began[-1], runs[3].outcome.status) == (0, 3, "completed")


def test_a_network_serves_several_trio_runs_and_threads_under_one_cap():
    inside, peaks, results = [], [], []

    @on(Start, concurrency=1)
    async def capped(ctx):
        inside.append(ctx)
        peaks.append(len(inside))
        await trio.to_thread.run_sync(int)
        inside.pop()
        ctx.emit(Done())

    network = network_of(capped)

    async def main():
        async with network.run() as plane:
            results.extend([(await plane.execute(Start())).status for _ in range(20)])

    threads = [threading.Thread(target=trio.run, args=[main]) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    trio.run(main)
    assert (results, set(peaks)) == (["completed"] * 80, {1})


async def test_a_queued_turn_sees_the_answer_of_the_turn_before(autojump_clock, store):
    @on(Start)
    async def chat(ctx):
        earlier = await ctx.history.context(names=[Answer])
        await trio.sleep(50)
        ctx.emit(Answer())
        ctx.emit(Done(len(earlier.events)))

    seen = []

    async def turn(plane):
        seen.append((await plane.execute(Start(), context_id="chat", max_duration=51)).result(Done).n)

    async with network_of(chat, store=store, on_busy="queue").run() as plane:
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(turn, plane)
        page = await plane.history("chat").context()
    assert seen == [0, 1, 2]
    assert names(page.events) == ["start", "answer", "done", COMPLETED] * 3


async def test_each_end_wakes_one_of_ten_thousand_queued_turns(autojump_clock, monkeypatch):
    waits, original = [], LiveRun.wait_for_turn
    monkeypatch.setattr(LiveRun, "wait_for_turn", lambda *args: waits.append(None) or original(*args))

    async def turn(plane):
        await plane.execute(Start(), context_id="chat", on_busy="queue")

    async with network_of(finisher).run() as plane, trio.open_nursery() as nursery:
        for _ in range(10_000):
            nursery.start_soon(turn, plane)
    assert len(waits) == 9_999


async def test_a_cancelled_waiter_leaves_nothing(autojump_clock, store):
    async with network_of(sleeper, store=store, on_busy="queue").run() as plane:
        await plane.start(Start(10), context_id="chat")
        with trio.move_on_after(1):
            await plane.execute(Start(1), context_id="chat", run_id="second")
        assert plane.statistics().waiters == 0
        await plane.execute(Start(2), context_id="chat", run_id="second")
        page = await plane.history("chat").context(names=[Start])
    assert [each.payload["n"] for each in page.events] == [10, 2]


async def test_reject_refuses_until_the_end_is_written(autojump_clock, store):
    async with network_of(sleeper, store=store, on_busy="reject").run() as plane:
        async with plane.stream(Start(1), context_id="chat") as events:
            with pytest.raises(ContextBusyError, match="chat"):
                await plane.start(Start(), context_id="chat")
            while (await anext(events)).name != COMPLETED:
                pass
            assert (await plane.execute(Start(), context_id="chat")).status == "completed"
        assert_nothing_left(plane)


async def test_interrupt_cancels_the_live_run_and_those_waiting(autojump_clock, store):
    async def queued(plane):
        with pytest.raises(RunCancelledError, match="interrupted"):
            await plane.start(Start(5), context_id="chat", on_busy="queue")

    async with network_of(sleeper, store=store).run() as plane, trio.open_nursery() as nursery:
        first = await plane.start(Start(10), context_id="chat")
        nursery.start_soon(queued, plane)
        await quiet()
        await plane.execute(Start(1), context_id="chat", on_busy="interrupt")
        page = await plane.history("chat").context()
    assert first.outcome.reason == "interrupted"
    assert names(page.events) == ["start", CANCELLED, "start", "done", COMPLETED]


async def test_a_refused_start_interrupts_nothing(autojump_clock, store):
    async with network_of(sleeper, store=store, on_busy="interrupt").run() as plane:
        await plane.execute(Start(), context_id="chat", run_id="used")
        live = await plane.start(Start(10), context_id="chat", run_id="live")
        with pytest.raises(EventValidationError):
            await plane.start(Start("one"), context_id="chat")
        for run_id in "used", "live":
            with pytest.raises(DuplicateRunError, match=run_id):
                await plane.start(Start(), context_id="chat", run_id=run_id)
        assert (await live.wait()).status == "completed"


@pytest.mark.parametrize("start", [Note(), Token()])
@pytest.mark.parametrize("how", ["execute", "start", "stream"])
async def test_a_used_run_id_is_refused_on_any_plane_and_nobody_hears_of_it(autojump_clock, store, how, start, caplog):
    network = network_of(finisher, store=store)
    async with network.run() as plane:
        first = await plane.execute(Start(), context_id="chat", run_id="once")
    async with network.run() as plane, plane.subscribe("main") as heard:

        async def again():
            attempt = getattr(plane, how)(start, context_id="chat", run_id="once")
            await (attempt.__aenter__() if how == "stream" else attempt)

        with pytest.raises(DuplicateRunError):
            await again()
        await plane.drain(1)
        assert await collect(heard) == []
        assert names(await stored(plane, first)) == ["start", "done", COMPLETED]
    assert not caplog.records


async def test_of_two_planes_that_start_one_run_id_at_once_one_wins(autojump_clock, store):
    network, results = network_of(finisher, store=store), []

    async def attempt():
        async with network.run() as plane:
            try:
                results.append((await (await plane.start(Start(), context_id="c", run_id="r")).wait()).status)
            except DuplicateRunError:
                results.append("duplicate")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(attempt)
        nursery.start_soon(attempt)
    assert sorted(results) == ["completed", "duplicate"]


async def test_a_transient_event_waits_behind_a_durable_one_that_is_being_written(autojump_clock):
    @on(Start)
    async def speaker(ctx):
        ctx.emit(Token(0))
        ctx.emit(Work())
        ctx.emit(Token(1))

    network = network_of(speaker, store=WaitingStore(latency=1))
    async with network.run() as plane, plane.stream(Start()) as events:
        arrivals = [((await anext(events)).name, trio.current_time()) for _ in range(4)]
    assert arrivals == [("start", 1), ("token", 1), ("work", 2), ("token", 2)]
