"""G11: requests and replies."""

import pytest
import trio

from m4trix_trio import ArgumentError, ReplyTimeoutError, RunEndedError, RunFailedError
from tests.kit import Answer, Ask, Done, Note, Start, Work, assert_nothing_left, network_of, on, quiet


@on(Ask)
async def doubler(ctx):
    ctx.emit(Answer(2 * ctx.payload.n))


async def test_the_reply_is_the_first_later_event_with_the_id_the_type_and_where(autojump_clock, store):
    @on(Start)
    async def asker(ctx):
        ctx.emit(Ask(100))  # not a request, so its answer has no correlation id
        reply = await ctx.emit_and_await(Ask(1), Answer | Ask, where=lambda reply: reply.payload.n > 0)
        ctx.emit(Done(reply.payload.n))

    @on(Ask)
    async def delegate(ctx):
        ctx.emit(Work(ctx.payload.n))

    @on(Work)
    async def worker(ctx):
        for payload in Note(9), Answer(0), Answer(ctx.payload.n + 1), Answer(8):
            ctx.emit(payload)

    async with network_of(asker, delegate, worker, store=store).run() as plane:
        assert (await plane.execute(Start())).result(Done) == Done(2)
        assert_nothing_left(plane)


async def test_concurrent_and_nested_requests_get_their_own_replies(autojump_clock, store):
    @on(Work)
    async def middle(ctx):
        ctx.emit(Note((await ctx.emit_and_await(Ask(ctx.payload.n), Answer)).payload.n))

    replies = {}

    async def ask(run, n):
        replies[n] = await run.publish_and_await(Work(n), Note)

    async with network_of(middle, doubler, store=store).run() as plane, trio.open_nursery() as nursery:
        run = await plane.start(Start())
        for n in range(40):
            nursery.start_soon(ask, run, n)
    assert {n: reply.payload.n for n, reply in replies.items()} == {n: 2 * n for n in range(40)}
    assert len({reply.meta.correlation_id for reply in replies.values()}) == 40


async def test_an_agent_cannot_answer_its_own_request_and_the_timeout_says_so(autojump_clock, store):
    @on(Start, Ask)
    async def lonely(ctx):
        await ctx.emit_and_await(Ask(), Answer)

    async with network_of(lonely, store=store).run() as plane:
        with pytest.raises(RunFailedError, match="cannot answer its own request") as raised:
            await plane.execute(Start())
    assert isinstance(raised.value.__cause__, ReplyTimeoutError)
    assert trio.current_time() == pytest.approx(30, abs=0.1)


async def test_an_outside_request_times_out_and_the_run_goes_on(autojump_clock, store):
    async with network_of(doubler, store=store).run() as plane:
        run = await plane.start(Start())
        ids = {"run_id": run.id, "context_id": run.context_id}
        with pytest.raises(ReplyTimeoutError, match="No agent listens"):
            await plane.publish_and_await(Work(), Answer, timeout=2, **ids)
        assert plane.statistics().waiters == 0
        assert (await plane.publish_and_await(Ask(2), Answer, **ids)).payload == Answer(4)


async def test_a_reply_admitted_before_the_end_reaches_an_outside_waiter(autojump_clock, store):
    @on(Ask)
    async def closer(ctx):
        ctx.emit(Answer(1))
        ctx.emit(Done(2))

    async with network_of(closer, store=store).run() as plane:
        for reply_type in Answer, Done:
            run = await plane.start(Start())
            assert type((await run.publish_and_await(Ask(), reply_type)).payload) is reply_type
        with pytest.raises(RunEndedError):
            await (await plane.start(Start())).publish_and_await(Ask(), Note)


async def test_an_agent_whose_reply_ends_the_run_is_cancelled(autojump_clock, store, caplog):
    went_on = []

    @on(Start)
    async def asker(ctx):
        went_on.append(await ctx.emit_and_await(Ask(), Done))

    @on(Ask)
    async def closer(ctx):
        ctx.emit(Done())

    async with network_of(asker, closer, store=store).run() as plane:
        await plane.execute(Start())
    assert (went_on, caplog.records) == ([], [])


async def test_a_failing_where_raises_in_the_waiter_alone(autojump_clock, store):
    async with network_of(doubler, store=store).run() as plane:
        run = await plane.start(Start())
        with pytest.raises(ZeroDivisionError):
            await run.publish_and_await(Ask(), Answer, where=lambda reply: 1 / 0)
        await quiet()
        assert run.outcome is None


async def test_a_person_answers_from_outside(autojump_clock, store):
    @on(Start)
    async def asker(ctx):
        ctx.emit(Done((await ctx.emit_and_await(Ask(), Answer)).payload.n))

    async with network_of(asker, store=store).run() as plane, plane.stream(Start()) as events:
        start, request = await anext(events), await anext(events)
        with pytest.raises(ArgumentError, match="not a request"):
            await events.run.reply(start, Answer())
        with pytest.raises(ArgumentError, match="that run"):
            await (await plane.start(Note())).reply(request, Answer())
        await events.run.reply(request, Answer(5))
        assert (await events.run.wait()).result(Done) == Done(5)


async def test_a_wait_that_is_cancelled_just_before_a_quick_reply_is_cancelled(autojump_clock):
    scope = trio.CancelScope()

    @on(Start)
    async def asker(ctx):
        with scope:
            await ctx.emit_and_await(Ask(1), Answer)
        ctx.emit(Done(int(scope.cancelled_caught)))

    @on(Ask)
    async def canceller(ctx):
        scope.cancel()
        ctx.emit(Answer(2))

    async with network_of(asker, canceller).run() as plane:
        assert (await plane.execute(Start())).result(Done) == Done(1)
        assert_nothing_left(plane)
