"""Steps, sleeps and questions across restarts, on a virtual clock."""

import pytest
import trio

from m4trix_trio import (
    ContextFold,
    Principal,
    QuestionClosedError,
    ReplyTimeoutError,
    ToolContext,
    UnknownQuestionError,
    tool,
)
from tests.kit import COMPLETED, Answer, Ask, Done, Note, Start, Work, assert_nothing_left, names, on

from .kit import Process, crash
from .test_resuming import hang_once, named, recovered

IDS = {"run_id": "run", "context_id": "chat"}


async def listed(plane, **which):
    return [each async for each in plane.questions(**which)]


@pytest.mark.parametrize("in_step", [True, False])
async def test_a_plan_is_kept_if_it_was_made_in_a_step_and_otherwise_the_run_diverges(autojump_clock, disk, in_step):
    cities = iter([1, 2])

    async def choose() -> int:
        return next(cities)

    @on(Start)
    async def planner(ctx):
        city = await (ctx.step("choose", choose) if in_step else choose())
        ctx.emit(Note(city))
        await hang_once(ctx)
        ctx.emit(Done(city))

    outcome, history = await recovered(disk, network := named(planner), await crash(disk, network, Start()))
    assert [each.payload["n"] for each in history[1:-1]] == ([1, 1] if in_step else [1])
    assert outcome.kind == (None if in_step else "diverged")


async def test_a_rerun_reads_the_balance_that_it_read_before(autojump_clock, disk):
    balance = ContextFold("balance", initial=lambda: 1000)
    balance.on(Note)(lambda _, each: each.payload.n)

    @on(Start, folds=[balance])
    async def debit(ctx):
        ctx.emit(Note(await ctx.read(balance) - 300))
        seen = len(await ctx.history.run()), len((await ctx.history.context()).events)
        ctx.emit(Work(sum(seen)))
        await hang_once(ctx)
        ctx.emit(Done(await ctx.read(balance)))

    outcome, history = await recovered(disk, network := named(debit), await crash(disk, network, Start()))
    assert (outcome.result(Done), names(history)) == (Done(700), ["start", "note", "work", "done", COMPLETED])


async def test_of_two_equal_tool_calls_only_the_approved_one_pays_after_a_deploy(autojump_clock, disk):
    paid = []

    @tool
    async def pay(ctx: ToolContext[Ask], cents: int) -> bool:
        """Pay."""
        if approved := bool((await ctx.ask(Ask(cents), Answer).wait()).payload.n):
            paid.append(ctx.idempotency_key)
        return approved

    @on(Start, tools=[pay])
    async def clerk(ctx):
        async def call(index):
            ctx.emit(Note(10 * index + await ctx.tools.execute(pay, {"cents": 10}, tool_call_id="call_0")))

        async with trio.open_nursery() as nursery:
            for index in range(2):
                nursery.start_soon(call, index)
        ctx.emit(Done())

    network = named(clerk)
    async with Process(disk).running(network) as plane:
        await plane.start(Start(), **IDS)
        await trio.sleep(1)
        await plane.answer((await listed(plane))[0].id, Answer(1))
        await trio.sleep(1)
    async with Process(disk).running(network) as plane:
        (second,) = await listed(plane)
        await plane.answer(second.id, Answer(0))
        assert (await (await plane.attach(**IDS)).wait()).status == "completed"
        history = await plane.history(**IDS).run()
    assert (len(paid), names(history).count("ask"), names(history).count("note")) == (1, 2, 2)


async def test_a_waiting_run_holds_no_memory_turn_or_time_and_keeps_its_deadlines(autojump_clock, disk):
    @on(Start)
    async def parent(ctx):
        ctx.emit(Done((await ctx.execute(Work())).result(Done).n if ctx.payload.n else 0))

    async def now() -> int:
        return round(trio.current_time())

    @on(Work)
    async def child(ctx):
        question = ctx.ask(Ask(), Answer, of="managers")
        try:
            await question.wait(timeout=100)
        except ReplyTimeoutError:
            ctx.emit(Note(await ctx.step("now", now)))
        await ctx.sleep(50)
        answer = await question.wait()
        ctx.emit(Done(answer.payload.n * (answer.meta.answered_by == "max")))

    network, manager = named(parent, child, on_busy="queue", max_duration=5), Principal("max", {"roles": ["managers"]})
    async with Process(disk).running(network, unload_after=10) as plane:
        run = await plane.start(Start(1), **IDS)
        await trio.sleep(20)
        assert_nothing_left(plane)
        assert [each.status async for each in plane.runs(children=True)] == ["waiting"] * 2
        await plane.execute(Start(0), context_id="chat")
        await trio.sleep(200)
        (question,) = await listed(plane, by=manager)
        assert (question.run_id, await listed(plane, by=Principal("ada"))) == ("run", [])
        with pytest.raises(UnknownQuestionError):
            await run.publish(Answer(1), correlation_id=question.id)
        await plane.answer(question.id, Answer(7), by=manager)
        with pytest.raises(QuestionClosedError):
            await plane.answer(question.id, Answer(8), by=manager)
        assert (await run.wait()).result(Done) == Done(7)
        assert names(await plane.history(**IDS).run()) == ["start", "ask", "done", COMPLETED]
        (own,) = [each async for each in plane.runs(children=True) if each.parent_id]
        assert (await plane.history(own.context_id).context(names=[Note])).events[0].payload == {"n": 100}


async def test_a_wait_of_a_second_times_out_at_a_second_through_any_number_of_deploys(autojump_clock, disk):
    @on(Start)
    async def asker(ctx):
        with pytest.raises(ReplyTimeoutError):
            await ctx.emit_and_await(Ask(), Answer, timeout=1)
        ctx.emit(Done(round(10 * trio.current_time())))

    network = named(asker)
    for number in range(3):
        async with Process(disk).running(network) as plane:
            if not number:
                await plane.start(Start(), **IDS)
            await plane.drain(0.6)
    assert (await recovered(disk, network, IDS))[0].result(Done) == Done(10)


async def test_without_recovery_a_run_asks_in_memory_and_gives_up_its_turn(autojump_clock):
    @on(Start)
    async def clerk(ctx):
        ctx.emit(Done((await ctx.ask(Ask(), Answer).wait()).payload.n if ctx.payload.n else 0))

    async with named(clerk, on_busy="queue", max_duration=5).run() as plane:
        run = await plane.start(Start(1), **IDS)
        await plane.execute(Start(0), context_id="chat")
        await trio.sleep(1000)
        await plane.answer((await listed(plane))[0].id, Answer(3))
        assert ((await run.wait()).result(Done), await listed(plane)) == (Done(3), [])
        assert_nothing_left(plane)


@pytest.mark.parametrize("sibling", ["asks", "sleeps", "pays"])
async def test_a_parallel_call_whose_arguments_have_changed_is_not_made(autojump_clock, disk, sibling):
    paid = []

    @tool
    async def pay(cents: int) -> None:
        """Pay."""
        paid.append(cents)

    @on(Start, tools=[pay])
    async def clerk(ctx):
        async def beside():
            if sibling == "asks":
                await ctx.ask(Ask(), Answer).wait(timeout=3)
            if sibling == "pays":
                await ctx.tools.execute(pay, {"cents": ctx.attempt})
            await trio.sleep(5)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(ctx.tools.execute, pay, {"cents": 10 * ctx.attempt})
            nursery.start_soon(beside)
        await hang_once(ctx)
        ctx.complete()

    outcome, _ = await recovered(disk, network := named(clerk), await crash(disk, network, Start()))
    assert (outcome.status, sorted(paid)) == ("failed", [1, 10] if sibling == "pays" else [10])
