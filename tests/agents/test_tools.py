import enum
import functools
import json
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec
import pytest
import trio

from m4trix_trio import (
    AgentFactory,
    ArgumentError,
    EmitValidationError,
    InvocationError,
    Principal,
    RunFailedError,
    Secret,
    ToolContext,
    ToolError,
    ToolExecutionError,
    ToolInputError,
    ToolOutputError,
    ToolTimeoutError,
    mcp_tools,
    tool,
)
from tests.kit import Answer, Ask, Done, Note, Start, Work, assert_nothing_left, names, network_of, on, stored
from tests.wiring.test_check import warnings_of


async def using(tools, script, *others, **options):
    """Run `await script(ctx.tools)` in an agent of a real network, and return its result or its error."""
    results = []

    @on(Start, emits=[], tools=tools)
    async def user(ctx):
        try:
            results.append(await script(ctx.tools))
        except Exception as error:
            results.append(error)
        ctx.complete()

    async with network_of(user, *others, **options).run(resources=[7]) as plane:
        await plane.execute(Start(), run_id="run", context_id="chat", principal=Principal("ada"))
    return results[0]


async def both_ways(a_tool, arguments=None, **options):
    """The error of `execute`, and the result of `execute_for_model`."""
    return [
        await using([a_tool], lambda tools, how=how: getattr(tools, how)(a_tool.name, arguments), **options)
        for how in ("execute", "execute_for_model")
    ]


class Unit(enum.Enum):
    METRES = "m"


class Place(msgspec.Struct):
    name: str

    def __post_init__(self):
        if self.name == "Atlantis":
            raise ValueError("password=hunter2")


@tool
async def distance(
    to: Place, /, unit: Unit = Unit.METRES, *, stops: Annotated[int, msgspec.Meta(ge=0, description="How many")] = 0
) -> dict[str, int]:
    """How far a place is.

    As the crow flies.
    """
    return {to.name: stops}


async def test_a_function_describes_itself_to_each_provider():
    async def formats(tools):
        return tools.to_openai(), tools.to_anthropic()

    (openai,), (anthropic,) = await using([distance], formats)
    schema = anthropic["input_schema"]
    description = "How far a place is.\n\nAs the crow flies."
    assert anthropic == {"name": "distance", "description": description, "input_schema": schema}
    assert openai == {
        "type": "function",
        "function": {"name": "distance", "description": description, "parameters": schema},
    }
    assert (schema["type"], schema["required"], schema["additionalProperties"]) == ("object", ["to"], False)
    assert schema["properties"]["stops"] == {"description": "How many", "type": "integer", "minimum": 0, "default": 0}
    assert (schema["properties"]["to"], sorted(schema["$defs"])) == ({"$ref": "#/$defs/Place"}, ["Place", "Unit"])


@pytest.mark.parametrize("arguments", [{"to": {"name": "Oslo"}, "stops": 2}, '{"to": {"name": "Oslo"}, "stops": 2}'])
async def test_a_call_gives_the_result_and_its_text(arguments):
    value, result = await both_ways(distance, arguments)
    assert (value, result.ok, json.loads(result.text)) == ({"Oslo": 2}, True, {"Oslo": 2})


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ('{"to": ', "truncated"),
        ("{to}", "JSON is malformed"),
        ("", "missing required field `to`"),
        ({"to": {"name": 1}}, "$.to.name: Expected `str`"),
        ({"to": {"name": "Oslo"}, "stop": 1}, "unknown field `stop`"),
        ({"to": {"name": "Oslo"}, "unit": "hunter2"}, '"enum":["m"]'),
        ({"to": {"name": "Atlantis"}}, "$.to: that value is not allowed"),
    ],
)
async def test_a_model_is_told_how_to_correct_its_arguments(arguments, says, caplog):
    error, result = await both_ways(distance, arguments)
    assert (type(error), result.ok, says in result.text, "hunter2" in result.text) == (
        ToolInputError,
        False,
        True,
        False,
    )
    assert caplog.records == []


async def test_a_model_is_told_which_tools_there_are():
    result = await using([distance], lambda tools: tools.execute_for_model("dist"))
    assert (result.ok, result.text) == (False, "There is no tool 'dist'. The tools are: distance.")


async def test_only_a_tool_error_speaks_to_the_model(autojump_clock, caplog):
    attempts = []

    @tool(retries=2, backoff=1)
    async def moody(speak: bool) -> None:
        attempts.append(trio.current_time())
        raise ToolError("Ask for a smaller page.") if speak else OSError("password=hunter2")

    error, result = await both_ways(moody, {"speak": True})
    assert (type(error), result.text, attempts, caplog.records) == (
        ToolExecutionError,
        "Ask for a smaller page.",
        [0, 0],
        [],
    )
    error, result = await both_ways(moody, {"speak": False})
    assert (type(error.__cause__), attempts[2:5]) == (OSError, [0, 1, 3])
    assert (result.text, "hunter2" in caplog.text) == ('The tool "moody" failed with an unexpected error.', True)


async def test_a_retry_can_succeed_and_gets_fresh_arguments(autojump_clock):
    seen = []

    @tool(retries=1)
    async def flaky(ctx: ToolContext, items: list[int] = [1]) -> int:  # noqa: B006
        seen.append((items.pop(), ctx.tool_call_id))
        return 1 // (len(seen) - 1)

    assert await using([flaky], lambda tools: tools.execute(flaky, tool_call_id="call")) == 1
    assert seen == [(1, "call")] * 2


async def test_a_result_is_checked_and_its_secrets_stay_out_of_the_text():
    @tool
    async def wrong() -> int:
        return "hunter2"

    @tool
    async def login() -> dict[str, Secret]:
        return {"key": Secret("hunter2")}

    error, result = await both_ways(wrong)
    assert (type(error), result.ok, "hunter2" in result.text) == (ToolOutputError, False, False)
    value, result = await both_ways(login)
    assert (value["key"].reveal(), result.text) == ("hunter2", '{"key":"<redacted>"}')


async def test_a_timeout_and_an_unanswered_request_are_not_retried(autojump_clock):
    @tool(timeout=40, retries=3)
    async def waiter(ctx: ToolContext[Ask], patience: int) -> None:
        await ctx.emit_and_await(Ask(), Answer, timeout=patience)

    assert type(await using([waiter], lambda tools: tools.execute("waiter", {"patience": 99}))) is ToolTimeoutError
    result = await using([waiter], lambda tools: tools.execute_for_model("waiter", {"patience": 2}))
    assert ("got none in time" in result.text, trio.current_time()) == (True, 42)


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


async def test_an_uncaught_tool_failure_tells_clients_nothing_private():
    @tool
    async def broken() -> None:
        raise OSError("hunter2")

    @on(Start, tools=[broken])
    async def user(ctx):
        ctx.emit(Done(await ctx.tools.execute("broken")))

    async with network_of(user).run() as plane:
        with pytest.raises(RunFailedError, match="hunter2") as raised:
            await plane.execute(Start())
    assert b"hunter2" not in raised.value.outcome.end_event.to_json()


def untyped(x): ...


def starred(*x: int): ...


def opaque(x: threading.Thread): ...


def misplaced(x: int, ctx: ToolContext): ...


def returns_opaque() -> Path: ...


def plain(): ...


@pytest.mark.parametrize(
    ("define", "says"),
    [
        (lambda: tool(untyped), "no type"),
        (lambda: tool(misplaced), "must be its first"),
        (lambda: tool(returns_opaque), "returns Path"),
        (lambda: tool(starred), "any number"),
        (lambda: tool(opaque), "JSON cannot describe"),
        (lambda: tool(name="two words")(plain), "1 to 64"),
        (lambda: tool(name="x" * 65)(plain), "1 to 64"),
        (lambda: tool(emits=[Note])(plain), "ToolContext"),
        (lambda: tool(retries=-1)(plain), "retries"),
        (lambda: AgentFactory().tools(plain), "@tool"),
        (lambda: AgentFactory().tools(tool(plain), tool(plain)), "two tools"),
    ],
)
def test_a_bad_tool_says_what_is_wrong(define, says):
    with pytest.raises(ArgumentError, match=says):
        define()


async def test_the_tools_of_a_real_mcp_server_become_ours(tmp_path):
    import mcp

    async def script(tools):
        calls = [{"a": 6, "b": 4}, {"a": 1, "b": 0}, {"a": "six"}, "[]"]
        return tools.to_anthropic(), [await tools.execute_for_model("calc_math_divide", each) for each in calls]

    server = mcp.StdioServerParameters(command=sys.executable, args=[str(Path(__file__).with_name("mcp_server.py"))])
    with (tmp_path / "errors").open("w") as errors:
        async with mcp.stdio_client(server, errors) as streams, mcp.ClientSession(*streams) as session:
            await session.initialize()
            (described,), results = await using(await mcp_tools(session, prefix="calc_"), script)
    assert (described["description"], described["input_schema"]["required"]) == ("Divide a by b.", ["a", "b"])
    assert [result.ok for result in results] == [True, False, False, False]
    assert (results[0].text, "b must not be zero" in results[1].text, "integer" in results[2].text) == (
        "1.5",
        True,
        True,
    )


async def test_what_a_partial_has_bound_is_not_the_models_to_see_or_change():
    async def search(query: str, api_key: str) -> str: ...

    _, result = await both_ways(tool(functools.partial(search, api_key="hunter2")), {"query": "", "api_key": "mine"})
    assert ("unknown field `api_key`" in result.text, "hunter2" in result.text) == (True, False)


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


async def test_a_timeout_is_not_retried_even_if_the_cleanup_raises(autojump_clock):
    @tool(timeout=1, retries=2)
    async def charge() -> None:
        try:
            await trio.sleep(9)
        finally:
            raise OSError

    error = await using([charge], lambda tools: tools.execute("charge"))
    assert (type(error), type(error.__cause__), trio.current_time()) == (ToolTimeoutError, OSError, 1)


async def test_a_validators_own_bug_is_logged_and_not_told(caplog):
    class Buggy(msgspec.Struct):
        def __post_init__(self):
            raise RuntimeError("Expected hunter2")

    @tool
    async def picky(value: Buggy) -> None: ...

    _, result = await both_ways(picky, {"value": {}})
    assert ("hunter2" in result.text, "hunter2" in caplog.text) == (False, True)


async def test_an_attempt_cannot_change_the_callers_arguments():
    @tool
    async def greedy(data: dict[str, object]) -> None:
        data["items"].clear()

    await both_ways(greedy, arguments := {"data": {"items": [1]}})
    assert arguments == {"data": {"items": [1]}}
