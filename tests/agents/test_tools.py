"""Calling a tool: its arguments, its result, its failures and its retries."""

import json

import msgspec
import pytest
import trio

from m4trix_trio import (
    RunFailedError,
    Secret,
    ToolContext,
    ToolError,
    ToolExecutionError,
    ToolInputError,
    ToolOutputError,
    ToolTimeoutError,
    tool,
)
from tests.kit import Answer, Ask, Done, Start, network_of, on

from .kit import both_ways, distance, using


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

    @tool(retries=2, backoff=1, jitter=0)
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
