import math

import pytest
import trio

from m4trix_trio import ConcurrencyDeadlockError, EventValidationError, InvocationError, Principal, RunFailedError
from m4trix_trio.testing import check_history
from tests.kit import Done, Note, Start, Work, assert_nothing_left, network_of, on, stored


@on(Work)
async def job(ctx):
    await trio.sleep(10)
    ctx.report_usage(total_tokens=3, model="m")
    ctx.emit(Done(100 // ctx.payload.n))


async def parent_does(script, *others, start=None, **options):
    """The parent run's outcome, and what `await script(ctx)` returned in it."""
    results = []

    @on(Start)
    async def parent(ctx):
        results.append(await script(ctx))
        ctx.complete()

    async with network_of(parent, job, *others, **options).run() as plane:
        outcome = await (await plane.start(Start(), **start or {})).wait()
        assert_nothing_left(plane)
    return outcome, results[0] if results else None


async def test_a_child_has_the_callers_principal_a_fresh_context_and_a_depth_that_goes_on(autojump_clock, store):
    outcome, child = await parent_does(
        lambda ctx: ctx.execute(Work(4)), start={"principal": Principal("ada")}, store=store
    )
    history = await store.read_run(("principal:ada", child.context_id), child.run_id)
    assert (child.result(Done), child.context_id != outcome.context_id) == (Done(25), True)
    assert ([each.meta.depth for each in history[:2]], check_history(history)) == ([1, 2], [])
    assert outcome.usage == child.usage


async def test_a_child_bypasses_on_busy_and_a_closing_plane(autojump_clock, store):
    async def script(ctx):
        await trio.sleep(1)
        return await ctx.execute(Work(1), context_id="chat")

    @on(Start)
    async def parent(ctx):
        ctx.emit((await script(ctx)).result(Done))

    async with network_of(parent, job, store=store, on_busy="reject").run() as plane:
        run = await plane.start(Start(), context_id="chat")
    assert run.outcome.result(Done) == Done(100)


async def test_a_childs_failure_is_raised_in_its_caller_and_its_limits_are_its_own(autojump_clock, store, caplog):
    async def script(ctx):
        with pytest.raises(RunFailedError) as raised:
            await ctx.execute(Work(1), max_duration=2)
        with pytest.raises(RunFailedError, match="max_depth=0"):
            await ctx.execute(Work(1), max_depth=0)
        return raised.value.outcome.kind

    outcome, kind = await parent_does(script, store=store)
    assert (outcome.status, kind, caplog.records) == ("completed", "max-duration", [])


async def test_childrens_usage_counts_against_the_parents_budget_at_once(autojump_clock, store):
    outcome, _ = await parent_does(
        lambda ctx: ctx.execute_many([Work(1)] * 9, limit=1), start={"max_tokens": 7}, store=store
    )
    assert (outcome.limit, outcome.usage.total_tokens, round(trio.current_time())) == ("tokens", 9, 30)


@on(Note)
async def recursive(ctx):
    await ctx.execute(Note(ctx.payload.n + 1)) if ctx.payload.n < 400 else await trio.sleep_forever()


async def test_recursion_is_bounded_by_depth(autojump_clock, store):
    outcome, _ = await parent_does(lambda ctx: ctx.execute(Note()), recursive, store=store)
    generations = 0
    while isinstance(outcome.error, RunFailedError):
        outcome, generations = outcome.error.outcome, generations + 1
    assert (outcome.limit, generations) == ("depth", 25)


async def test_four_hundred_generations_are_cancelled_together(autojump_clock):
    start = {"max_depth": math.inf}
    async with network_of(recursive).run(**start) as plane:
        with trio.move_on_after(1):
            await plane.execute(Note())
        assert_nothing_left(plane)
        assert plane.statistics().remembered_runs == 401


async def test_two_hundred_ten_second_jobs_take_a_hundred_seconds_and_come_back_in_order(autojump_clock, store, caplog):
    _, outcomes = await parent_does(lambda ctx: ctx.execute_many(map(Work, range(200))), store=store)
    assert trio.current_time() == pytest.approx(100, abs=0.1)
    assert [each.result(Done).n for each in outcomes[1:]] == [100 // n for n in range(1, 200)]
    assert (type(outcomes[0].error), len(caplog.records)) == (ZeroDivisionError, 1)


async def test_five_thousand_jobs_work_under_the_default_limits(autojump_clock):
    outcome, outcomes = await parent_does(lambda ctx: ctx.execute_many([Work(1)] * 5000))
    assert (outcome.usage.total_tokens, {each.status for each in outcomes}) == (15_000, {"completed"})


async def test_one_bad_payload_starts_no_child(autojump_clock):
    outcome, _ = await parent_does(lambda ctx: ctx.execute_many([Work(1), Work("two")]))
    assert (type(outcome.error), trio.current_time()) == (EventValidationError, 0)
    assert (await parent_does(lambda ctx: ctx.execute_many([])))[1] == []


@pytest.mark.parametrize(("permits", "fails"), [(3, False), (2, True)])
async def test_a_child_that_would_wait_for_its_ancestors_permit_fails_at_once(autojump_clock, store, permits, fails):
    @on(Note, concurrency=permits)
    async def capped(ctx):
        if ctx.payload.n < 2:
            await ctx.execute(Note(ctx.payload.n + 1))
        ctx.complete()

    async with network_of(capped, store=store).run() as plane:
        outcome = await (await plane.start(Note())).wait()
        assert check_history(await stored(plane, outcome)) == []
    while isinstance(outcome.error, RunFailedError):
        outcome = outcome.error.outcome
    assert (isinstance(outcome.error, ConcurrencyDeadlockError), trio.current_time() < 1) == (fails, True)


async def test_under_invoke_reply_stands_in_for_child_runs():
    @on(Start)
    async def parent(ctx):
        ctx.emit((await ctx.execute(Work(5))).result(Done))
        ctx.emit(Note([each.status for each in await ctx.execute_many([Work(0), Work(1)])].index("failed")))

    assert await parent.invoke(Start(), reply=lambda work: Done(100 // work.n)) == [Done(20), Note(0)]
    with pytest.raises(InvocationError, match="reply="):
        await parent.invoke(Start())


async def test_so_does_one_whose_ancestor_holds_the_permit_while_it_waits_for_a_reply(autojump_clock):
    @on(Note, concurrency=1)
    async def capped(ctx):
        await ctx.emit_and_await(Start(), Done)

    async with network_of(capped, on(Start)(lambda ctx: ctx.execute(Note()))).run() as plane:
        with pytest.raises(RunFailedError, match="ConcurrencyDeadlockError"):
            await plane.execute(Note())
    assert trio.current_time() == 0
