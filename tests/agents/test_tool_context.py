"""What a tool can do in its run, from Trio or from a thread."""

import threading
from contextlib import suppress

import pytest
import trio

from m4trix_trio import (
    EmitValidationError,
    InvocationError,
    ToolContext,
    ToolTimeoutError,
    tool,
)
from tests.kit import Answer, Ask, Note, Start, Work, assert_nothing_left, names, network_of, on, stored
from tests.wiring.test_check import warnings_of

from .kit import using


async def test_a_plain_function_runs_in_a_thread_and_its_context_works_from_there(store):
    @tool
    def threaded(ctx: ToolContext[Ask | Note]) -> list:
        ctx.emit(Note())
        ctx.report_usage(total_tokens=5)
        reply = ctx.emit_and_await(Ask(2), Answer)
        ctx.complete()
        on_main = threading.current_thread() is threading.main_thread()
        return [on_main, reply.payload.n, ctx.resource(int), ctx.principal.id, ctx.run_id, ctx.context_id]

    @on(Ask)
    async def server(ctx):
        ctx.emit(Answer(2 * ctx.payload.n))

    assert await using([threaded], lambda tools: tools.execute("threaded"), server, store=store) == [
        False,
        4,
        7,
        "ada",
        "run",
        "chat",
    ]
    history = await store.read_run(("principal:ada", "chat"), "run")
    assert (names(history)[1:4], history[-1].payload["usage"]["totalTokens"]) == (["note", "ask", "answer"], 5)


async def test_a_thread_that_timed_out_is_released_and_can_emit_no_more():
    errors, finished = [], threading.Event()

    @tool(timeout=0.05)
    def stuck(ctx: ToolContext[Ask]) -> None:
        for call in lambda: ctx.emit_and_await(Ask(), Answer), lambda: ctx.emit(Ask()):
            with pytest.raises(InvocationError) as raised:
                call()
            errors.append(raised.value)
        finished.set()

    async def script(tools):
        result = await tools.execute_for_model("stuck")
        await trio.to_thread.run_sync(finished.wait, 30)
        return result

    assert (type((await using([stuck], script)).error), len(errors)) == (ToolTimeoutError, 2)


async def test_threads_that_wait_do_not_hold_up_other_tools():
    barrier = threading.Barrier(60)

    @tool
    def meet() -> None:
        barrier.wait(30)

    async def script(tools):
        async with trio.open_nursery() as nursery:
            for _ in range(60):
                nursery.start_soon(tools.execute, "meet")

    assert await using([meet], script) is None


@pytest.mark.parametrize("policy", ["fail", "continue"])
@pytest.mark.parametrize("payload", [Work(), Note("one")])
async def test_a_tools_invalid_emit_is_not_retried_and_fails_the_invocation(autojump_clock, policy, payload):
    attempts, after = [], []

    @tool(retries=3)
    async def careless(ctx: ToolContext[Note]) -> None:
        attempts.append(None)
        with suppress(EmitValidationError):
            ctx.emit(payload)

    @on(Start, tools=[careless])
    async def user(ctx):
        try:
            await ctx.tools.execute_for_model("careless")
        except EmitValidationError as error:
            after.append(error.tool_name)

    async with network_of(user, on_agent_error=policy).run() as plane:
        outcome = await (await plane.start(Start())).wait()
        history = names(await stored(plane, outcome))
    assert (len(attempts), after) == (1, ["careless"])
    assert outcome.kind == "invalid-emit" if policy == "fail" else "m4trix:agent.error" in history


async def test_an_agent_may_not_emit_its_tools_events_but_the_wiring_counts_them():
    @tool(replies=[Answer])
    async def noter(ctx: ToolContext[Note | Answer]) -> None:
        ctx.emit(Note())

    @on(Start, emits=[], tools=[noter])
    async def user(ctx):
        await ctx.tools.execute("noter")
        if ctx.payload.n:
            ctx.emit(Note())

    assert await user.invoke(Start()) == [Note()]
    with pytest.raises(EmitValidationError):
        await user.invoke(Start(1))
    found = warnings_of(lambda net: net.register_agent(user).subscribe("main").publish_to("main"))
    assert found == [("unconsumed-event", "user", "note", ("main",))]


async def test_cancelling_the_caller_stops_a_tool_loop_in_a_child_run(autojump_clock, store):
    calls = []

    @tool(retries=5)
    async def step() -> None:
        calls.append(trio.current_time())
        await trio.sleep(1)

    @on(Work, tools=[step])
    async def looper(ctx):
        while True:
            await ctx.tools.execute_for_model("step")

    @on(Start)
    async def parent(ctx):
        await ctx.execute(Work())

    async with network_of(parent, looper, store=store).run() as plane:
        tasks = trio.lowlevel.current_statistics().tasks_living
        with trio.move_on_after(2.5):
            await plane.execute(Start())
        assert trio.lowlevel.current_statistics().tasks_living == tasks
        assert_nothing_left(plane)
        await trio.sleep(10)
    assert len(calls) == 3
