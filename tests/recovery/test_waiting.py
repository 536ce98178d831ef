"""What a waiting run holds and how it wakes: in memory, on SQL without recovery, and with it."""

import gc
from contextlib import asynccontextmanager, suppress

import pytest
import trio

from m4trix_trio import (
    ContextBusyError,
    EventValidationError,
    Principal,
    QuestionClosedError,
    ReplyTimeoutError,
    ToolContext,
    UnknownQuestionError,
    tool,
)
from m4trix_trio.runtime import questions
from m4trix_trio.runtime.run.run import LiveRun
from m4trix_trio.runtime.run.waiting import Waiting
from m4trix_trio.testing import explore
from m4trix_trio.testing.disk import DiskAccess, new_disk
from tests.kit import Answer, Ask, Done, Note, Start, Token, Work, assert_nothing_left, collect, network_of, on

from .kit import Process, crash

HOUR = 3600
MODES = "memory", "sql", "recover"


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


@asynccontextmanager
async def opened(mode, *agents, **options):
    with new_disk() as disk:
        store = None if mode == "memory" else DiskAccess(disk, polls=False).store
        network = network_of(*agents, name="test", **options)
        with trio.fail_after(100 * HOUR):
            async with network.run(store=store, recover=mode == "recover", lease=86_400) as plane:
                yield plane


async def statuses(plane):
    return [each.status async for each in plane.runs()]


async def answer_all(plane):
    for each in await collect(plane.questions()):
        await plane.answer(each.id, Answer(1))


async def ask(ctx, n=0):
    return (await ctx.ask(Ask(n), Answer).wait()).payload.n


@on(Start)
async def clerk(ctx):
    """Asks if its number is 0, and otherwise sleeps for that long."""
    await (ctx.sleep(ctx.payload.n) if ctx.payload.n else ask(ctx))
    ctx.emit(Done(round(trio.current_time())))


@tool
async def asking(ctx: ToolContext[Ask], n: int) -> int:
    return await ask(ctx, n)


@tool
def asking_in_thread(ctx: ToolContext[Ask]) -> int:
    return ctx.ask(Ask(), Answer).wait().payload.n


@on(Work)
async def helper(ctx):
    ctx.emit(Done(await ask(ctx)) if ctx.payload.n else Note(await ask(ctx)))


async def in_parallel_tools(ctx):
    async with trio.open_nursery() as nursery:
        for n in range(2):
            nursery.start_soon(ctx.tools.execute, asking, {"n": n})


WAYS = {
    "parallel tools": in_parallel_tools,
    "a threaded tool": lambda ctx: ctx.tools.execute(asking_in_thread, {}),
    "children": lambda ctx: ctx.execute_many([Work(1), Work(2)]),
    "a request": lambda ctx: ctx.emit_and_await(Work(0), Note, timeout=2 * HOUR),
    "a step": lambda ctx: ctx.step("ask", ask, ctx, timeout=5),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_run_waits_and_frees_its_turn_and_its_time_wherever_its_question_is(mode, way):
    @on(Start, tools=[asking, asking_in_thread])
    async def caller(ctx):
        if ctx.payload.n:
            await WAYS[way](ctx)
        ctx.emit(Done())

    async def scenario():
        async with opened(mode, caller, helper, on_busy="reject", max_duration=10, idle_timeout=5) as plane:
            run = await plane.start(Start(1), context_id="chat")
            await trio.sleep(HOUR)
            assert await statuses(plane) == ["waiting"]
            assert (plane.statistics().active_runs == 0) == (mode == "recover")
            await plane.execute(Start(0), context_id="chat")
            await answer_all(plane)
            assert (await run.wait()).status == "completed"
            assert await collect(plane.questions()) == []
            assert_nothing_left(plane)

    explore(scenario, schedules=2)


async def test_a_run_with_an_invocation_at_work_does_not_wait(autojump_clock, mode):
    @on(Start)
    async def worker(ctx):
        await trio.sleep(HOUR)

    async with opened(mode, clerk, worker, max_duration=100) as plane:
        run = await plane.start(Start())
        await trio.sleep(90)
        assert await statuses(plane) == ["running"]
        assert ((await run.wait()).status, await collect(plane.questions())) == ("failed", [])


async def test_a_sleeping_run_keeps_its_turn_and_its_deadline(autojump_clock, mode):
    async with opened(mode, clerk, on_busy="queue", max_duration=10) as plane:
        first = await plane.start(Start(HOUR), context_id="chat")
        await trio.sleep(100)
        with pytest.raises(ContextBusyError):
            await plane.start(Start(1), context_id="chat", on_busy="reject")
        second = await plane.execute(Start(1), context_id="chat")
        assert ((await first.wait()).result(Done), second.result(Done)) == (Done(HOUR), Done(HOUR + 1))


@pytest.mark.parametrize("after", [1, 100])
async def test_an_interruption_cancels_a_sleeping_run_and_spares_one_that_asks(autojump_clock, mode, after):
    async with opened(mode, clerk, on_busy="interrupt") as plane:
        asker = await plane.start(Start(), context_id="chat")
        await trio.sleep(after)
        sleeper = await plane.start(Start(HOUR), context_id="chat")
        await trio.sleep(after)
        await plane.execute(Start(1), context_id="chat")
        await answer_all(plane)
        assert [(await each.wait()).status for each in (asker, sleeper)] == ["completed", "cancelled"]


@pytest.mark.parametrize("after", [1, 100])
@pytest.mark.parametrize("way", ["a step", "children", "a request"])
def test_runs_that_wake_queue_for_the_turn_in_the_order_of_their_answers(mode, way, after):
    async def scenario():
        order = []

        @on(Start)
        async def worker(ctx):
            if ctx.payload.n < 2:
                await WAYS[way](ctx)
            else:
                await trio.sleep(20)
            order.append(ctx.payload.n)
            ctx.emit(Done())

        async with opened(mode, worker, helper, on_busy="queue") as plane:
            for n in range(2):
                await plane.start(Start(n), context_id="chat")
            await trio.sleep(after)
            await plane.start(Start(2), context_id="chat")
            for each in reversed(await collect(plane.questions())):
                await plane.answer(each.id, Answer())
                await trio.sleep(1)
            await plane.execute(Start(3), context_id="chat")
        assert order == [2, 1, 0, 3]

    explore(scenario, schedules=4)


@pytest.mark.parametrize("after", [1, 100])
@pytest.mark.parametrize("how", ["cancel", "interrupt"])
async def test_a_run_that_has_woken_and_stands_in_line_can_be_cancelled(autojump_clock, mode, how, after):
    async with opened(mode, clerk, on_busy="queue") as plane:
        asker = await plane.start(Start(), context_id="chat")
        await trio.sleep(after)
        await plane.start(Start(HOUR), context_id="chat")
        await answer_all(plane)
        await trio.sleep(100)
        if how == "cancel":
            asker.cancel()
        else:
            await plane.execute(Start(1), context_id="chat", on_busy="interrupt")
        assert ((await asker.wait()).status, round(trio.current_time()) < HOUR) == ("cancelled", True)
        await trio.sleep(HOUR)
        assert_nothing_left(plane)


@pytest.mark.parametrize("after", [1, 100])
def test_a_publish_waits_for_the_turn_and_the_run_then_waits_again(mode, after):
    @on(Work)
    async def echo(ctx):
        ctx.emit(Note(round(trio.current_time())))

    async def scenario():
        async with opened(mode, clerk, echo, on_busy="queue") as plane:
            asker = await plane.start(Start(), context_id="chat")
            await trio.sleep(after)
            await plane.start(Start(20), context_id="chat")
            assert (await asker.publish_and_await(Work(), Note)).payload == Note(after + 20)
            await plane.execute(Start(1), context_id="chat")
            assert await statuses(plane) == ["completed", "completed", "waiting"]
            asker.cancel()

    explore(scenario, schedules=4)


def test_runs_that_are_unloaded_as_soon_as_they_wait_still_finish():
    @on(Start, tools=[asking])
    async def caller(ctx):
        await ctx.sleep(0)
        for way in "parallel tools", "children", "a request":
            await WAYS[way](ctx)
            await ctx.sleep(5)
        ctx.emit(Done())

    async def scenario():
        async with network_of(caller, helper, on_busy="queue").run(unload_after=0) as plane:
            runs = [await plane.start(Start(), context_id="chat") for _ in range(2)]
            for _ in range(12):
                await trio.sleep(10)
                await answer_all(plane)
            assert [(await each.wait()).status for each in runs] == ["completed"] * 2

    explore(scenario, restarts=True, schedules=4)


async def test_a_cancellation_and_a_publish_reach_a_run_that_has_waited_long(autojump_clock, mode):
    @on(Work)
    async def closer(ctx):
        ctx.emit(Done(-1))

    async with opened(mode, clerk, closer, on_busy="queue") as plane:
        runs = [await plane.start(Start(n)) for n in (0, 0, 9 * HOUR, 9 * HOUR)]
        await trio.sleep(HOUR)
        for cancelled, told in runs[:2], runs[2:]:
            cancelled.cancel()
            await told.publish(Work())
        assert [(await each.wait()).status for each in runs] == ["cancelled", "completed"] * 2
        assert (round(trio.current_time()), await collect(plane.questions())) == (HOUR, [])
        assert_nothing_left(plane)


async def test_only_the_first_answer_of_the_right_type_from_the_right_principal_counts(autojump_clock, mode):
    async with opened(mode, clerk) as plane:
        run = await plane.start(Start(), principal=(ada := Principal("ada")))
        await trio.sleep(HOUR)
        (question,) = await collect(plane.questions(by=ada))
        with pytest.raises(EventValidationError, match='expects "answer"'):
            await plane.answer(question.id, Note())
        with pytest.raises(UnknownQuestionError):
            await plane.answer(question.id, Answer(), by=Principal("bob", {"roles": ["managers"]}))
        await plane.answer(question.id, Answer(), by=ada)
        with pytest.raises(QuestionClosedError):
            await plane.answer(question.id, Answer(), by=ada)
        assert (await run.wait()).result(Done) == Done(HOUR)


async def test_a_question_closes_with_its_scope(autojump_clock, mode):
    @on(Start)
    async def fickle(ctx):
        async def ask_and_leave() -> str:
            return ctx.ask(Ask(), Answer).id

        ids.append(await ctx.step("ask", ask_and_leave))
        await ctx.sleep(HOUR)
        ctx.emit(Done())

    ids = []
    async with opened(mode, fickle) as plane:
        run = await plane.start(Start())
        await trio.sleep(100)
        assert await collect(plane.questions()) == []
        with pytest.raises(QuestionClosedError):
            await plane.answer(ids[0], Answer())
        assert (await run.wait()).status == "completed"


async def test_questions_are_listed_oldest_first_while_pages_are_answered(autojump_clock, mode, monkeypatch):
    monkeypatch.setattr(questions, "PAGE_QUESTIONS", 2)
    async with opened(mode, clerk) as plane:
        for n in range(5):
            await plane.start(Start(), run_id=str(n))
            await trio.sleep(1)
        seen = []
        async for each in plane.questions():
            seen.append(each.run_id)
            await plane.answer(each.id, Answer())
        assert seen == list("01234")


async def test_a_run_that_a_caller_holds_waits_in_memory(autojump_clock, mode):
    async with opened(mode, clerk, max_duration=5) as plane, trio.open_nursery() as nursery:
        nursery.start_soon(plane.execute, Start())
        await trio.sleep(HOUR)
        assert (plane.statistics().active_runs, await statuses(plane)) == (1, ["waiting"])
        await answer_all(plane)


async def test_a_closing_plane_unloads_a_sleeping_run_if_it_can_and_otherwise_waits(autojump_clock, mode):
    async with opened(mode, clerk) as plane:
        await plane.start(Start(HOUR))
    assert round(trio.current_time()) == (0 if mode == "recover" else HOUR)


async def test_draining_unloads_a_run_that_asks_or_cancels_it_at_the_timeout(autojump_clock, mode):
    async with opened(mode, clerk) as plane:
        await plane.start(Start())
        await trio.sleep(1)
        await plane.drain(30)
        expected = (1, ["waiting"]) if mode == "recover" else (31, ["cancelled"])
        assert (round(trio.current_time()), await statuses(plane)) == expected


async def test_a_finally_is_told_whether_the_run_goes_on_later(autojump_clock, mode):
    seen = []

    @on(Start)
    async def tidy(ctx):
        try:
            await ctx.sleep(HOUR)
        finally:
            seen.append(ctx.will_resume)
            ctx.emit(Done(len(seen)))

    async with opened(mode, tidy) as plane:
        outcome = await (await plane.start(Start())).wait()
    assert (seen, outcome.result(Done).n) == (([True, False], 2) if mode == "recover" else ([False], 1))


async def test_deaths_while_a_run_waits_do_not_count_against_it(autojump_clock, disk):
    network = network_of(clerk, name="test")
    ids = await crash(disk, network, Start())
    for _ in range(5):
        await crash(disk, network, after=13)
    async with Process(disk).running(network) as plane:
        await answer_all(plane)
        assert (await (await plane.attach(**ids)).wait()).status == "completed"


@pytest.mark.parametrize("way", ["parallel tools", "children", "a request", "a step"])
async def test_a_run_that_has_waited_leaves_nothing_for_the_garbage_collector(autojump_clock, mode, way):
    @on(Start, tools=[asking])
    async def caller(ctx):
        await WAYS[way](ctx)
        ctx.emit(Done())

    gc.disable()
    try:
        async with opened(mode, caller, helper) as plane:
            await plane.start(
                Start(),
            )
            await trio.sleep(HOUR)
            await answer_all(plane)
            await trio.sleep(1)
            assert await statuses(plane) == ["completed"]
            env = plane._services.env
            assert [each for each in gc.get_objects(0) if type(each) is LiveRun and each.env is env] == []
            assert [each for each in gc.get_objects(0) if type(each) is Waiting and each._env is env] == []
    finally:
        gc.enable()


@pytest.mark.parametrize("why", ["its own timeout", "a transient trigger"])
async def test_a_wait_that_a_rerun_could_not_resume_stays_in_memory(autojump_clock, why):
    @on(Start)
    async def timed(ctx):
        if why == "a transient trigger":
            return ctx.emit(Token())
        with trio.move_on_after(HOUR):
            await ask(ctx)
        ctx.emit(Done(round(trio.current_time())))

    @on(Token)
    async def fleeting(ctx):
        await ctx.sleep(HOUR)
        ctx.emit(Done(round(trio.current_time())))

    async with opened("recover", timed, fleeting) as plane:
        run = await plane.start(Start())
        await trio.sleep(HOUR / 2)
        assert (plane.statistics().active_runs, await statuses(plane)) == (1, ["waiting"])
        assert (await run.wait()).result(Done) == Done(HOUR)


async def test_max_duration_adds_up_the_work_between_waits(autojump_clock, mode):
    @on(Start)
    async def worker(ctx):
        for _ in range(3):
            await ctx.step("work", trio.sleep, 4)
            await ctx.sleep(HOUR)

    async with opened(mode, worker, max_duration=10) as plane:
        outcome = await (await plane.start(Start())).wait()
        assert (outcome.kind, round(trio.current_time() - 2 * HOUR)) == ("max-duration", 10)


@pytest.mark.parametrize("early", [-0.002, -0.001, 0, 0.001, 0.002, 0.003, 0.004])
async def test_an_answer_that_meets_a_timeout_is_given_to_that_wait_or_the_next(autojump_clock, mode, early):
    @on(Start)
    async def patient(ctx):
        question = ctx.ask(Ask(), Answer)
        with suppress(ReplyTimeoutError):
            await question.wait(timeout=max(HOUR - trio.current_time(), 0))
        ctx.emit(Done((await question.wait()).payload.n))

    async with opened(mode, patient, on_busy="queue") as plane:
        run = await plane.start(Start())
        await trio.sleep_until(HOUR - early)
        await answer_all(plane)
        assert ((await run.wait()).result(Done), round(trio.current_time())) == (Done(1), HOUR)


def test_a_run_gives_up_its_turn_when_its_last_busy_task_ends_and_keeps_it_when_only_a_sleep_is_left(mode):
    @on(Start)
    async def mixed(ctx):
        if ctx.payload.n:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(ask, ctx)
                nursery.start_soon(ctx.sleep, HOUR)
                nursery.start_soon(ctx.step, "work", trio.sleep, 10)
        ctx.emit(Done(round(trio.current_time())))

    async def scenario():
        async with opened(mode, mixed, on_busy="queue") as plane:
            await plane.start(Start(1), context_id="chat")
            assert (await plane.execute(Start(), context_id="chat")).result(Done).n in (10, 11)
            await trio.sleep(100)
            await answer_all(plane)
            await trio.sleep(1)
            assert (await plane.execute(Start(), context_id="chat")).result(Done) == Done(HOUR)

    explore(scenario, schedules=4)
