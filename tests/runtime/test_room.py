"""G6 to G10: back-pressure, transient events, readers and fairness."""

import math

import pytest
import trio
import trio.testing

from m4trix_trio import ReaderBusyError, RunEndedError, RunLimitExceededError, SubscriberOverflowError
from tests.kit import (
    COMPLETED,
    Answer,
    Ask,
    Bag,
    Done,
    Note,
    Start,
    Token,
    WaitingStore,
    Work,
    collect,
    finisher,
    names,
    network_of,
    on,
    quiet,
    stored,
)


def gated(*triggers, id="gated"):
    """An agent that takes one event for each release of its gate."""
    gate, handled = trio.Semaphore(0), []

    @on(*triggers, id=id)
    async def wait_at_gate(ctx):
        await gate.acquire()
        handled.append(ctx.payload)

    return wait_at_gate, gate, handled


async def release(gate, times=1):
    for _ in range(times):
        gate.release()
    await quiet()


async def test_a_full_mailbox_holds_back_only_its_own_run(autojump_clock, store):
    worker, gate, handled = gated(Work)
    published = []

    async def publish(run, n):
        await run.publish(Work(n))
        published.append(n)

    async with network_of(worker, store=store).run(capacity=2) as plane, trio.open_nursery() as nursery:
        run, other = await plane.start(Start()), await plane.start(Start())
        for n in range(6):
            nursery.start_soon(publish, run, n)
            await quiet()
        assert published == [0, 1, 2]  # one in hand, and two queued
        assert (plane.statistics().pending_events, plane.statistics().waiters) == (2, 3)
        await other.publish(Work(99))
        other.cancel()
        await release(gate)
        assert published == [0, 1, 2, 3]
        await release(gate, 5)
    assert handled == [Work(n) for n in range(6)]


async def test_an_event_takes_its_room_in_all_its_mailboxes_at_once(autojump_clock, store):
    slow, slow_gate, _ = gated(Work, id="slow")
    quick, quick_gate, quick_handled = gated(Work, Note, id="quick")
    async with network_of(slow, quick, store=store).run(capacity=1) as plane, trio.open_nursery() as nursery:
        await release(quick_gate, 9)
        run = await plane.start(Start())
        for payload in Work(0), Work(1), Work(2), Note(3):
            nursery.start_soon(run.publish, payload)
            await quiet()
        assert quick_handled == [Work(0), Work(1)]
        await run.publish(Ask())  # it goes to no mailbox, so it is in no line
        await release(slow_gate, 3)
    assert quick_handled == [Work(0), Work(1), Work(2), Note(3)]


async def test_a_publish_cancelled_while_it_waits_published_nothing(autojump_clock, store):
    worker, gate, handled = gated(Work)
    async with network_of(worker, store=store).run(capacity=1) as plane, trio.open_nursery() as nursery:
        run = await plane.start(Work(0))
        await run.publish(Work(1))
        scope = trio.CancelScope()

        async def doomed():
            with scope:
                await run.publish(Work(2))

        nursery.start_soon(doomed)
        await quiet()
        nursery.start_soon(run.publish, Work(3))
        await quiet()
        gate.release()  # room and the cancellation come in the same instant
        scope.cancel()
        await release(gate, 3)
    assert handled == [Work(0), Work(1), Work(3)]


async def test_a_publish_cancelled_after_admission_still_goes_out(autojump_clock):
    worker, gate, handled = gated(Work)
    async with network_of(worker, store=WaitingStore(latency=2)).run() as plane:
        run = await plane.start(Start())
        gate.release()
        with trio.move_on_after(1) as scope:
            await run.publish(Work())
    assert (scope.cancelled_caught, handled) == (True, [Work()])


async def test_waiting_publishes_learn_of_a_limit_and_of_the_end(autojump_clock, store):
    worker, gate, _ = gated(Work)

    async def refused(run, error):
        with pytest.raises(error):
            await run.publish(Work())

    async with network_of(worker, store=store).run(capacity=1, max_events=2) as plane, trio.open_nursery() as nursery:
        run = await plane.start(Work())
        await run.publish(Work())
        for error in RunLimitExceededError, RunEndedError:
            nursery.start_soon(refused, run, error)
            await quiet()
        gate.release()
    assert run.outcome.limit == "events"


async def test_an_awaited_reply_and_a_terminal_event_do_not_wait_for_room(autojump_clock, store):
    got = []

    @on(Start, Work, Answer, Done)
    async def asker(ctx):
        got.append(await ctx.emit_and_await(Ask(), Answer, where=lambda reply: reply.payload.n == 7))
        await trio.sleep_forever()

    async with network_of(asker, store=store).run(capacity=1) as plane, plane.stream(Start()) as events:
        await events.run.publish(Work())
        while (request := await anext(events)).name != "ask":
            pass
        with trio.move_on_after(1) as not_awaited:
            await events.run.reply(request, Answer(6))
        await events.run.reply(request, Answer(7))
        await quiet()
        await events.run.publish(Done())
    assert (not_awaited.cancelled_caught, got[0].payload, events.run.outcome.status) == (True, Answer(7), "completed")


async def test_emits_queue_past_the_bound_in_order(autojump_clock, store):
    worker, gate, handled = gated(Work)

    @on(Start)
    async def flood(ctx):
        for first in 0, 50:
            for n in range(first, first + 50):
                ctx.emit(Work(n))
            await release(gate, 3)

    async with network_of(flood, worker, store=store).run(capacity=4) as plane:
        await plane.start(Start())
        await trio.sleep(1)
        assert plane.statistics().pending_events == 93
        await release(gate, 94)
    assert handled == [Work(n) for n in range(100)]


async def test_flush_paces_an_agent_to_its_stream(autojump_clock, store):
    emitted = []

    @on(Start)
    async def speaker(ctx):
        for n in range(50):
            ctx.emit(Token(n))
            emitted.append(n)
            await ctx.flush()
        ctx.emit(Done())

    async with network_of(speaker, store=store).run(capacity=4) as plane, plane.stream(Start()) as events:
        await quiet()
        assert len(emitted) == 4  # with the start event, that is one more than the capacity
        await anext(events)
        await quiet()
        assert len(emitted) == 5
        assert len(await collect(events)) == 52


async def test_flush_does_not_wait_for_a_reader_that_waits_for_room(autojump_clock, store):
    @on(Work)
    async def speaker(ctx):
        for _ in range(5):
            ctx.emit(Token())
        await ctx.flush()

    async with network_of(speaker, store=store).run(capacity=1) as plane, plane.stream(Start()) as events:
        with trio.fail_after(1):
            for _ in range(6):
                await events.run.publish(Work())
        assert names(await stored(plane, events.run)).count("work") == 6


async def test_in_a_full_mailbox_the_oldest_transient_event_gives_way(autojump_clock, store):
    worker, gate, handled = gated(Work, Token)
    async with network_of(worker, store=store).run(capacity=3) as plane:
        async with plane.stream(Work(0)) as events:
            for payload in Token(1), Work(2), Token(3), Token(4), Token(5):
                await events.run.publish(payload)
            await release(gate, 4)
            await events.run.publish(Done())
            assert names(await collect(events)).count("token") == 4
        assert "token" not in names(await stored(plane, events.run))
        assert plane.statistics().dropped_events == 2
    assert handled == [Work(0), Work(2), Token(4), Token(5)]


async def test_a_transient_event_is_dropped_when_only_durable_ones_are_queued(autojump_clock, store):
    worker, gate, handled = gated(Work, Token)
    async with network_of(worker, store=store).run(capacity=1) as plane:
        run = await plane.start(Work(0))
        await run.publish(Work(1))
        await run.publish(Token())
        await release(gate, 3)
        assert (handled, plane.statistics().dropped_events) == ([Work(0), Work(1)], 1)


@pytest.mark.parametrize(("payload", "emits", "kept"), [(Token(), 100_010, 100_000), (Bag("x" * 2**23), 18, 17)])
async def test_a_reader_too_far_behind_gets_what_was_buffered_then_an_error(autojump_clock, payload, emits, kept):
    @on(Start)
    async def flood(ctx):
        for _ in range(emits):
            ctx.emit(payload)
        ctx.emit(Done())

    async with network_of(flood).run() as plane, plane.subscribe("main") as events:
        assert (await plane.execute(Start())).status == "completed"
        for _ in range(kept):
            await anext(events)
        with pytest.raises(SubscriberOverflowError, match="flush"):
            await anext(events)


async def test_two_tasks_cannot_wait_on_one_reader(autojump_clock):
    async with network_of(finisher).run() as plane, plane.subscribe("main") as events, trio.open_nursery() as nursery:
        nursery.start_soon(events.__anext__)
        await quiet()
        with pytest.raises(ReaderBusyError):
            await anext(events)
        await plane.execute(Start())


@pytest.mark.parametrize(("seconds_each", "longest"), [(0, 64), (0.0004, 3)])
@pytest.mark.parametrize("loop", ["mailbox", "reader"])
async def test_a_busy_loop_yields_every_64_events_or_every_millisecond(mock_clock, loop, seconds_each, longest):
    steps = []

    class CountSteps(trio.abc.Instrument):
        def before_task_step(self, task):
            steps.append(0)

    def handle(where):
        if where == loop:
            steps[-1] += 1
            mock_clock.jump(seconds_each)

    @on(Start, Work)
    async def worker(ctx):
        if ctx.trigger.name == "start":
            for n in range(500):
                ctx.emit(Work(n))
        handle("mailbox")
        if ctx.payload.n == 499:
            ctx.emit(Done())

    trio.lowlevel.add_instrument(CountSteps())
    async with network_of(worker).run() as plane, plane.stream(Start()) as events:
        async for _ in events:
            handle("reader")
    assert max(steps) == longest


async def test_loops_notice_cancellation_at_the_very_next_event(autojump_clock, store):
    handled, read, scope = [], [], trio.CancelScope()

    @on(Start, Work)
    async def worker(ctx):
        handled.append(ctx.payload.n)
        if ctx.trigger.name == "start":
            for n in range(1, 20):
                ctx.emit(Work(n))
        elif ctx.payload.n == 5:
            scope.cancel()

    async with network_of(worker, store=store).run() as plane, plane.subscribe("main") as events:
        with scope:
            await plane.execute(Start())
        with trio.CancelScope() as reading:
            async for envelope in events:
                read.append(envelope.payload.n)
                reading.cancel()
        assert (handled, read, (await anext(events)).payload.n) == ([0, 1, 2, 3, 4, 5], [0], 1)


async def test_every_other_public_await_is_a_full_checkpoint(autojump_clock, store):
    async def check(awaitable):
        with trio.testing.assert_checkpoints():
            return await awaitable

    @on(Start)
    async def caller(ctx):
        for awaitable in ctx.flush(), ctx.history.run(), ctx.history.context(), ctx.history.latest([]):
            await check(awaitable)
        await check(ctx.emit_and_await(Ask(), Answer))
        ctx.emit(Done())

    @on(Ask)
    async def server(ctx):
        ctx.emit(Answer())

    async with network_of(caller, server, store=store, idle_timeout=math.inf).run() as plane:
        assert (await check(plane.execute(Start()))).status == "completed"
        run = await check(plane.start(Note()))
        await check(run.publish(Token()))
        await check(run.publish_and_await(Ask(), Answer))
        await check(plane.attach(run.id, context_id=run.context_id))
        await check(run.publish(Done()))
        await check(run.wait())
        await check(run.wait())
        await check(plane.drain(0))
        assert names(await check(stored(plane, run)))[-1] == COMPLETED
