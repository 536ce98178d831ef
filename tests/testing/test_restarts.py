"""`explore(restarts=True)`, and `invoke` with steps, questions and sleeps."""

import random

import pytest
import trio

from m4trix_trio import ArgumentError, DivergedError, ReplyTimeoutError, StepError, ToolContext, tool
from m4trix_trio.testing import StuckError, explore
from tests.kit import Answer, Ask, Done, Note, Start, Work, collect, finisher, network_of, on

DAY = 86_400


def draw() -> int:
    return random.randrange(10**9)


def test_a_value_that_varies_outside_a_step_is_found_even_if_the_scenario_checks_nothing():
    @on(Start)
    async def planner(ctx):
        ctx.emit(Note(draw()))
        await ctx.sleep(DAY)
        ctx.emit(Done())

    async def scenario():
        async with network_of(planner).run() as plane:
            await plane.start(Start())
            await trio.sleep(2 * DAY)

    with pytest.raises(DivergedError, match=r'"planner".*"note"') as caught:
        explore(scenario, restarts=True)
    assert caught.value.__notes__[-1].endswith("explore(scenario, restarts=True, seed=0)")


def test_a_side_effect_outside_a_step_is_repeated_and_the_failure_says_after_what():
    async def scenario():
        paid = []

        @on(Start)
        async def cashier(ctx):
            paid.append(1)
            ctx.emit(Done(await ctx.step("receipt", draw)))

        async with network_of(cashier).run() as plane:
            await plane.execute(Start())
        assert paid == [1]

    with pytest.raises(AssertionError) as caught:
        explore(scenario, restarts=True)
    assert caught.value.__notes__[0] == 'Restarts: 1\n  after agent "cashier" finished its step "receipt"'


def test_years_of_questions_and_sleeps_in_children_and_threads_take_few_steps_and_pay_once():
    async def scenario():
        paid, attempts = [], []

        @tool
        def approve(ctx: ToolContext[Ask]) -> int:
            ctx.sleep(365 * DAY)
            return ctx.ask(Ask(), Answer).wait().payload.n

        @on(Work, tools=[approve])
        async def child(ctx):
            ctx.emit(Done(await ctx.tools.execute(approve, {})))

        @on(Start)
        async def clerk(ctx):
            attempts.append(ctx.attempt)
            ctx.emit(Note(await ctx.step("draw", draw)))
            cents = (await ctx.execute(Work())).result(Done).n
            await ctx.step("pay", lambda: paid.append(cents))
            await ctx.sleep(DAY)
            ctx.emit(Done(cents))

        async with network_of(clerk, child).run() as plane:
            run = await plane.start(Start())
            await trio.sleep(730 * DAY)
            (question,) = await collect(plane.questions())
            await plane.answer(question.id, Answer(5))
            assert (await run.wait()).result(Done) == Done(5)
        assert (paid, round(trio.current_time() - 731 * DAY)) == ([5], 0)
        assert len(attempts) > 3

    explore(scenario, restarts=True, schedules=4, max_steps=10_000)


def test_leaving_the_block_waits_for_a_run_that_is_between_attempts():
    async def scenario():
        ends = []

        @on(Start)
        async def worker(ctx):
            with trio.move_on_after(1):
                await ctx.step("slow", trio.sleep, 5)
            await ctx.step("draw", draw)
            ends.append(ctx.attempt)
            ctx.emit(Done())

        async with network_of(worker).run() as plane:
            await plane.start(Start())
        assert len(ends) == 1
        assert ends[0] > 1

    explore(scenario, restarts=True, seed=0)


def test_a_question_that_nobody_answers_is_reported_as_stuck():
    @on(Start)
    async def asker(ctx):
        await ctx.ask(Ask(), Answer).wait()

    async def scenario():
        async with network_of(asker).run() as plane:
            await plane.execute(Start(), run_id="refund")

    with pytest.raises(StuckError, match=r"(?s)can never go on.*'refund', which is unloaded"):
        explore(scenario, restarts=True)


def test_a_scenario_with_nothing_to_interrupt_does_not_pass_for_tested():
    async def scenario():
        async with network_of(finisher).run() as plane:
            await plane.execute(Start())

    with pytest.raises(ArgumentError, match="nothing to interrupt"):
        explore(scenario, restarts=True)


async def test_invoke_runs_steps_answers_through_reply_and_does_not_sleep(autojump_clock):
    @on(Start)
    async def clerk(ctx):
        with pytest.raises(StepError, match="ZeroDivisionError"):
            await ctx.step("divide", divmod, 1, 0)
        question = ctx.ask(Ask(await ctx.step("assess", abs, -4)), Answer, of="managers")
        with pytest.raises(ReplyTimeoutError):
            await question.wait(timeout=DAY)
        await ctx.sleep(DAY)
        assert (await question.wait()).payload == (await question.wait()).payload
        ctx.emit(Done((await question.wait()).payload.n))

    replies = iter([None, Answer(7)])
    assert await clerk.invoke(Start(), reply=lambda _: next(replies)) == [Ask(4), Done(7)]
    assert trio.current_time() == 0
