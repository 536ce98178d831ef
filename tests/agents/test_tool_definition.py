"""What a function, or an MCP server, becomes as a tool."""

import functools
import sys
import threading
from pathlib import Path

import pytest

from m4trix_trio import (
    AgentFactory,
    ArgumentError,
    ToolContext,
    mcp_tools,
    tool,
)
from tests.kit import Note

from .kit import both_ways, distance, using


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
    assert (schema["properties"]["to"]["required"], "$defs" in schema) == (["name"], False)


async def test_what_a_partial_has_bound_is_not_the_models_to_see_or_change():
    async def search(query: str, api_key: str) -> str: ...

    _, result = await both_ways(tool(functools.partial(search, api_key="hunter2")), {"query": "", "api_key": "mine"})
    assert ("unknown field `api_key`" in result.text, "hunter2" in result.text) == (True, False)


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
            (described, *_), results = await using(await mcp_tools(session, prefix="calc_"), script)
    assert (described["description"], described["input_schema"]["required"]) == ("Divide a by b.", ["a", "b"])
    assert [result.ok for result in results] == [True, False, False, False]
    assert (results[0].text, "b must not be zero" in results[1].text, "integer" in results[2].text) == (
        "1.5",
        True,
        True,
    )
