"""G24: `ctx.send` waits for room, and never deadlocks."""

from itertools import pairwise

import pytest
import trio

from m4trix_trio import (
    EmitValidationError,
    RunEndedError,
    RunFailedError,
    RunLimitExceededError,
    ToolContext,
    join,
    tool,
)
from tests.kit import (
    COMPLETED,
    EVENTS,
    Answer,
    Ask,
    Done,
    Note,
    Start,
    Token,
    Work,
    assert_nothing_left,
    names,
    network_of,
    on,
    quiet,
    stored,
)
from tests.runtime.test_room import gated, release


def sending(*payloads, trigger=Start, **options):
    """An agent that sends these, and the list of those that it has sent."""
    sent = []

    @on(trigger, **options)
    async def sender(ctx):
        for payload in payloads:
            await ctx.send(payload)
            sent.append(payload)

    return sender, sent


def works(count):
    return [Work(n) for n in range(count)]


async def finishes(*agents, **options):
    """Run agents with mailboxes of one, until one of them emits Done. A deadlock fails the run."""
    async with network_of(*agents, max_duration=100, **options).run(capacity=1) as plane:
        outcome = await plane.execute(Start())
        assert_nothing_left(plane)
    return outcome.result(Done)


# Waiting


async def test_a_slow_agent_holds_back_a_fast_sender(autojump_clock, store):
    (sender, sent), (worker, gate, handled) = sending(*works(9)), gated(Work)
    async with network_of(sender, worker, store=store).run(capacity=2) as plane:
        run = await plane.start(Start())
        await quiet()
        assert (sent, plane.statistics().pending_events, plane.statistics().waiters) == (works(3), 2, 1)
        await release(gate)
        assert sent == works(4)
        await release(gate, 8)
        run.cancel()
    assert handled == works(9)


async def test_sends_and_outside_publishes_wait_in_one_line(autojump_clock, store):
    (sender, _), (worker, gate, handled) = sending(Work(3), Work(5), trigger=Note), gated(Work)
    async with network_of(sender, worker, store=store).run(capacity=1) as plane, trio.open_nursery() as nursery:
        run = await plane.start(Work(0))
        for payload in Work(1), Work(2), Note(), Work(4):
            nursery.start_soon(run.publish, payload)
            await quiet()
        await release(gate, 6)
        run.cancel()
    assert handled == works(6)


async def test_a_send_waits_for_room_in_all_its_mailboxes(autojump_clock):
    (sender, sent), (fast, fast_gate, handled) = sending(*works(3)), gated(Work, id="fast")
    slow, slow_gate, _ = gated(Work, id="slow")
    async with network_of(sender, fast, slow).run(capacity=1) as plane:
        run = await plane.start(Start())
        await release(fast_gate, 3)
        assert sent == handled == works(2)
        await release(slow_gate)
        assert sent == handled == works(3)
        run.cancel()


async def test_a_send_cancelled_while_it_waits_published_nothing(autojump_clock, store):
    worker, gate, handled = gated(Work)

    @on(Start)
    async def impatient(ctx):
        for payload in works(3):
            with trio.move_on_after(1):
                await ctx.send(payload)
        await ctx.send(Work(9))

    async with network_of(impatient, worker, store=store).run(capacity=1) as plane:
        run = await plane.start(Start())
        await trio.sleep(2)
        await release(gate, 4)
        assert names(await stored(plane, run)) == ["start", "work", "work", "work"]
        run.cancel()
    assert handled == [Work(0), Work(1), Work(9)]


async def test_a_sent_transient_event_waits_and_is_never_dropped(autojump_clock, store):
    tokens = [Token(n) for n in range(5)]
    (sender, sent), (worker, gate, handled) = sending(*tokens), gated(Token)
    async with network_of(sender, worker, store=store).run(capacity=1) as plane:
        run = await plane.start(Start())
        await quiet()
        await run.publish(Token(99))  # which would replace an emitted one
        assert (sent, plane.statistics().dropped_events) == (tokens[:2], 1)
        await release(gate, 6)
        assert names(await stored(plane, run)) == ["start"]
        run.cancel()
    assert handled == tokens


@pytest.mark.parametrize("last", [Answer(), Done()], ids=["an awaited reply", "a terminal event"])
async def test_a_send_that_needs_no_room_does_not_wait(autojump_clock, last):
    (sender, sent), (worker, _, _) = sending(*works(2), last, trigger=Ask), gated(Work, Answer, Done)
    async with network_of(sender, worker).run(capacity=1) as plane:
        run = await plane.start(Start())
        await run.publish_and_await(Ask(), type(last))
        await quiet()
        run.cancel()
    assert sent == [*works(2), last]


@tool
async def send_in_trio(ctx: ToolContext[Work]) -> None:
    for payload in works(5):
        await ctx.send(payload)


@tool
def send_in_a_thread(ctx: ToolContext[Work]) -> None:
    for payload in works(5):
        ctx.send(payload)


@pytest.mark.parametrize("sender", [send_in_trio, send_in_a_thread], ids=["async", "threaded"])
async def test_a_tool_waits_for_room_too(sender):
    gate, handled = trio.Event(), []

    @on(Start, tools=[sender])
    async def caller(ctx):
        await ctx.tools.execute(sender.name, {})
        await ctx.emit_and_await(Ask(), Answer)
        ctx.emit(Done())

    @on(Work, Ask)
    async def worker(ctx):
        await gate.wait()
        handled.append(ctx.payload)
        ctx.emit(Answer())

    async with network_of(caller, worker, max_duration=60).run(capacity=1) as plane:
        run = await plane.start(Start())
        while not plane.statistics().waiters and run.outcome is None:  # noqa: ASYNC110  A send has no hook.
            await trio.sleep(0.001)
        assert names(await stored(plane, run)) == ["start", "work", "work"]
        gate.set()
    assert handled == [*works(5), Ask()]


# Cycles


async def test_a_send_to_the_sender_itself_passes_the_bound(autojump_clock):
    handled = []

    @on(Start, Work)
    async def loner(ctx):
        handled.append(ctx.payload)
        for payload in {Start(): works(5), Work(4): [Done()]}.get(ctx.payload, ()):
            await ctx.send(payload)

    await finishes(loner)
    assert handled == [Start(), *works(5)]


async def test_of_two_agents_that_send_to_each_other_the_later_passes_the_bound(autojump_clock):
    sent = []

    @on(Start, Note)
    async def first(ctx):
        if ctx.payload == Start():
            for payload in works(3):
                await ctx.send(payload)
                sent.append(payload)
            ctx.emit(Done())

    @on(Work)
    async def second(ctx):
        await trio.sleep(1)
        for n in range(3):
            await ctx.send(Note(n))
            sent.append(Note(n))

    await finishes(first, second)
    assert sent[:4] == [*works(2), Note(0), Note(1)]  # and Work(2) only once it has been overtaken twice


async def test_a_send_to_an_agent_that_awaits_the_senders_reply_passes_the_bound(autojump_clock):
    @on(Start, Work)
    async def asker(ctx):
        ctx.emit(Done((await ctx.emit_and_await(Ask(), Answer)).payload.n))

    answerer, _ = sending(*works(3), Answer(7), trigger=Ask)
    assert await finishes(asker, answerer) == Done(7)


async def test_a_waiting_send_passes_the_bound_when_a_request_closes_the_cycle(autojump_clock):
    @on(Start, Ask)
    async def sender(ctx):
        for payload in works(4) if ctx.payload == Start() else [Answer(round(trio.current_time()))]:
            await ctx.send(payload)

    @on(Work)
    async def late_asker(ctx):
        await trio.sleep(5)
        ctx.emit(Done((await ctx.emit_and_await(Ask(), Answer)).payload.n))

    assert await finishes(sender, late_asker) == Done(5)


async def test_a_send_in_line_behind_a_publish_that_waits_for_the_sender_passes_it(autojump_clock):
    listener, _, _ = gated(Work, Note)

    @on(Start, Work)
    async def sender(ctx):
        await trio.sleep(1)
        await ctx.send(Note())
        ctx.emit(Done())

    async with network_of(sender, listener, max_duration=100).run(capacity=1) as plane:
        run = await plane.start(Start())
        await run.publish(Work(0))  # the sender's mailbox is now full, and the listener's is not
        with pytest.raises(RunEndedError):
            await run.publish(Work(1))
        assert names(await stored(plane, run))[:4] == ["start", "work", "note", "done"]


async def test_a_cycle_through_a_join_lets_the_send_pass(autojump_clock):
    @on(Start, Token)
    async def asker(ctx):
        ctx.emit(Done((await ctx.emit_and_await(Ask(), Answer)).payload.n))

    @join(Ask, Note, key=lambda _: None, emits=EVENTS)
    async def both(ctx, ask, note):
        await ctx.send(Answer(note.n))

    other_part, _ = sending(Token(), Token(), Token(), Note(7), trigger=Ask)
    assert await finishes(asker, both, other_part) == Done(7)


async def test_an_asker_whose_request_is_at_a_join_waits_for_whoever_leads_to_the_other_part(autojump_clock):
    """The sender has had no event of the request, so only the join links the two."""

    @on(Start, Token)
    async def asker(ctx):
        await ctx.emit_and_await(Ask(), Answer)

    @join(Ask, Note, key=lambda _: None, emits=EVENTS)
    async def both(ctx, ask, note):
        ctx.emit(Done(round(trio.current_time())))

    other_part, _ = sending(Token(), Token(), Token(), Note())
    assert await finishes(asker, both, other_part) == Done(0)


async def test_a_cycle_through_the_caps_of_two_runs_lets_a_send_pass(autojump_clock):
    """Each agent holds its only permit in one run, and there sends to the other agent, which is in line for its own."""

    def capped(own, other):
        @on(own, id=own.__name__, concurrency=1)
        async def holder(ctx):
            if ctx.payload.n:
                await trio.sleep(1)
                for payload in other(), other(), other(), Done():
                    await ctx.send(payload)

        return holder

    async with network_of(capped(Work, Note), capped(Note, Work), max_duration=100).run(capacity=1) as plane:
        runs = [await plane.start(Work(1)), await plane.start(Note(1))]
        assert [(await run.wait()).status for run in runs] == ["completed"] * 2


async def test_a_cycle_through_a_child_run_lets_the_send_pass(autojump_clock):
    """The sender waits for the parent, the parent for its child, and the child for the sender's permit."""

    @on(Start, Ask, concurrency=1)
    async def sender(ctx):
        for payload in works(4) if ctx.payload == Start() else [Done(7)]:
            await ctx.send(payload)

    @on(Work)
    async def parent(ctx):
        await trio.sleep(1)
        ctx.emit((await ctx.execute(Ask())).result(Done))

    assert await finishes(sender, parent) == Done(7)


async def test_a_send_to_an_agent_that_waits_for_someone_else_keeps_to_the_bound(autojump_clock):
    (sender, sent), (answerer, _, _) = sending(*works(5)), gated(Ask)

    @on(Work)
    async def asker(ctx):
        await ctx.emit_and_await(Ask(), Answer)

    async with network_of(sender, asker, answerer).run(capacity=1) as plane:
        run = await plane.start(Start())
        await trio.sleep(10)
        run.cancel()
    assert sent == works(2)


# Fairness, limits and endings


async def test_sends_with_room_yield_every_64_events_and_notice_cancellation_at_once(autojump_clock):
    sent, seen = [], []

    async def watch():
        while True:
            seen.append(len(sent))
            await trio.lowlevel.checkpoint()

    @on(Start)
    async def sender(ctx):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch)
            for n in range(500):
                if n == 300:
                    nursery.cancel_scope.cancel()
                await ctx.send(Token(n))
                sent.append(n)
        ctx.emit(Done(len(sent)))

    assert await finishes(sender) == Done(300)
    # Trio may run the watcher last in one round and first in the next, so it can miss a turn.
    assert 0 < max(later - earlier for earlier, later in pairwise([0, *seen, 300])) <= 2 * 64


async def test_the_runs_end_cancels_a_waiting_send_and_leaves_nothing(autojump_clock, store):
    (sender, sent), (worker, _, _) = sending(*works(3)), gated(Work)
    async with network_of(sender, worker, store=store).run(capacity=1) as plane:
        run = await plane.start(Start())
        await quiet()
        await run.publish(Done())
        await run.wait()
        assert (sent, names(await stored(plane, run))) == (works(2), ["start", "work", "work", "done", COMPLETED])
        assert_nothing_left(plane)


async def test_a_send_after_the_runs_end_is_ignored(autojump_clock, store):
    sender, sent = sending(Done(), *works(3))
    async with network_of(sender, gated(Work)[0], store=store).run(capacity=1) as plane:
        outcome = await plane.execute(Start())
        assert (len(sent), names(await stored(plane, outcome))) == (4, ["start", "done", COMPLETED])


async def test_a_send_that_passes_max_events_when_its_turn_comes_fails_the_run(autojump_clock):
    (sender, sent), (worker, gate, _) = sending(*works(3)), gated(Work)
    async with network_of(sender, worker, max_events=3).run(capacity=1) as plane:
        run = await plane.start(Start())
        await quiet()
        assert run.outcome is None
        await release(gate)
    assert (sent, run.outcome.limit, type(run.outcome.error)) == (works(2), "events", RunLimitExceededError)


async def test_an_invalid_send_fails_the_run(autojump_clock):
    with pytest.raises(RunFailedError) as raised:
        await finishes(sending(Work("one"))[0])
    assert isinstance(raised.value.__cause__, EmitValidationError)


async def test_under_invoke_sends_are_returned_like_emits():
    assert await sending(*works(40))[0].invoke(Start()) == works(40)
    assert await send_in_trio.invoke({}) == await send_in_a_thread.invoke({}) == (None, works(5))


async def test_a_producer_does_not_starve_a_consumer_that_sends_back_to_it(autojump_clock):
    leads, consumed = [], []

    @on(Start, Note)
    async def producer(ctx):
        for n in range(200 * isinstance(ctx.payload, Start)):
            await trio.sleep(1 if n < 5 else 0)  # so the consumer is the first to wait
            await ctx.send(Work(n))
            leads.append(n - len(consumed))
        ctx.complete()

    @on(Work)
    async def consumer(ctx):
        await trio.sleep(0.5)
        await ctx.send(Note())
        consumed.append(ctx.payload.n)

    async with network_of(producer, consumer).run(capacity=2) as plane:
        await plane.execute(Start())
    assert max(leads) < 8
