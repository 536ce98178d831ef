"""What goes into a tool and what comes out: converted arguments, files, and the results of MCP servers."""

import sys
from pathlib import Path
from typing import Any

import mcp
import msgspec
import pydantic
import pytest
from mcp import types
from mcp.server import Server

from m4trix_trio import ArgumentError, File, ToolOutputError, mcp_tools, tool
from m4trix_trio.assistant import ToolReply
from tests.kit import Done, Start, on
from tests.recovery.kit import crash, new_disk
from tests.recovery.test_resuming import hang_once, named, recovered

from .kit import both_ways, distance, using

PNG = File(b"\x89PNG", "image/png", "a.png")
MENTION = "[file 1: a.png, image/png, 4 bytes]"


class Page(msgspec.Struct):
    shot: File


class PageModel(pydantic.BaseModel, arbitrary_types_allowed=True):
    shot: File


def returning(value, declared):
    async def give() -> declared:
        return value

    return tool(give)


async def before_and_after_a_crash(a_tool, *arguments):
    results = []

    @on(Start, tools=[a_tool])
    async def worker(ctx):
        results.append(await ctx.tools.execute_for_model(a_tool, arguments[len(results)]))
        await hang_once(ctx)
        ctx.emit(Done())

    with new_disk() as disk:
        await recovered(disk, network := named(worker), await crash(disk, network, Start()))
    return results


async def test_a_model_hears_of_every_bad_argument_and_of_no_validators_words():
    _, result = await both_ways(distance, {"to": {"name": "Atlantis"}, "unit": "feet", "stops": "-1"})
    assert all(f"at $.{name}: " in result.text for name in ("to", "unit", "stops"))
    assert "hunter2" not in result.text


async def test_a_call_is_the_same_call_however_its_arguments_were_spelt(autojump_clock):
    calls = []

    @tool
    async def pay(cents: int, to: list[str]) -> None:
        calls.append((cents, to))

    results = await before_and_after_a_crash(pay, '{"cents": "3", "to": "[\\"a\\"]"}', {"cents": 3, "to": ["a"]})
    assert (calls, [each.ok for each in results]) == ([(3, ["a"])], [True, True])


@pytest.mark.parametrize(
    ("value", "declared", "text"),
    [
        (PNG, File, MENTION),
        (PNG, Any, MENTION),
        (["See", PNG], list[str | File], f'["See","{MENTION}"]'),
        ({"shot": PNG, "scale": 1.5}, dict[str, Any], f'{{"shot":"{MENTION}","scale":1.5}}'),
        (Page(PNG), Page, f'{{"shot":"{MENTION}"}}'),
        (PageModel(shot=PNG), PageModel, f'{{"shot":"{MENTION}"}}'),
    ],
)
async def test_files_go_beside_the_text_and_are_the_same_in_a_rerun(autojump_clock, value, declared, text):
    first, second = await before_and_after_a_crash(returning(value, declared), {}, {})
    assert (first.text, first.files, first) == (text, (PNG,), second)


async def test_a_result_with_files_is_refused_unless_its_reply_fits_in_an_event():
    outcomes = set()
    for size in range(500, 800, 20):
        give = returning(File(b"x" * size, "image/png"), File)
        result = await using([give], lambda tools: tools.execute_for_model("give"), max_event_bytes=1000)
        assert len(msgspec.json.encode(ToolReply(0, "n" * 64, result.ok, result.text, result.files, True))) <= 1000
        outcomes.add(type(result.error))
    assert outcomes == {type(None), ToolOutputError}


async def test_a_real_mcp_servers_data_files_and_requests_for_input_all_arrive():
    async def answer(context, params):
        return types.ElicitResult(action="accept", content={"name": "Ada"})

    async def script(tools):
        return [await tools.execute_for_model(name) for name in ("report", "names", "greet", "media")]

    server = mcp.StdioServerParameters(command=sys.executable, args=[str(Path(__file__).with_name("mcp_server.py"))])
    async with mcp.Client(server, elicitation_callback=answer) as client:
        tools = await mcp_tools(client, retries=1, jitter=0, max_backoff=3)
        *texts, media = await using(tools, script)
        with pytest.raises(ArgumentError, match="no option retry="):
            await mcp_tools(client, retry=1)
    assert (tools[0].retries, tools[0].jitter, tools[0].max_backoff) == (1, 0, 3)
    assert [each.text for each in texts] == ['Found 2.\n{"ids":[4,5]}', "a\n1", "Hello, Ada."]
    blob = File(b"pdf", "application/octet-stream", "file:///a.pdf")
    assert media.files == (File(b"png", "image/png"), File(b"wav", "audio/wav"), blob)
    assert media.text.startswith('["Here.","[file 1: image/png, 3 bytes]"')


@pytest.mark.parametrize(
    ("after_empty_cursor", "expected"), [(("b", None), ["a", "b"]), (("a", ""), ["a"]), (None, ["a"])]
)
async def test_an_empty_cursor_is_followed_until_the_server_ends_repeats_or_refuses(after_empty_cursor, expected):
    async def list_tools(context, params):
        if (page := ("a", "") if params is None or params.cursor is None else after_empty_cursor) is None:
            raise mcp.MCPError(types.INVALID_PARAMS, "No such cursor.")
        listed = types.Tool(name=page[0], input_schema={"type": "object"})
        return types.ListToolsResult(tools=[listed], next_cursor=page[1])

    async with mcp.Client(Server("pages", on_list_tools=list_tools)) as client:
        assert [each.name for each in await mcp_tools(client)] == expected
