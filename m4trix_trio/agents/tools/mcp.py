"""The tools of an MCP server, as ours. Needs the `mcp` extra."""

import base64
import re
from functools import partial
from typing import Any, Unpack

import attrs
import msgspec

from ...core.codec import Codec
from ...core.errors import ToolDefinitionError, ToolError
from ...core.files import File
from ...core.schema import RemoteParameters
from ...extras import needs_extra
from ..steps import Retries, RetryOptions
from .context import ToolContext
from .tool import Tool

_Result = str | dict[str, Any] | list[str | File]


async def mcp_tools(session: Any, *, prefix: str = "", **tries: Unpack[RetryOptions]) -> list[Tool]:
    """Return the tools of an initialized `mcp.ClientSession` or `mcp.Client`, which must stay open for them.

    Each name gets the `prefix`, and `_` for any character that a provider would refuse. The server checks the
    arguments. A result is the server's text, with its data and files, and an error result is a `ToolError`.
    """
    with needs_extra("mcp"):
        import mcp

    retries, output = attrs.asdict(Retries.of(tries)), Codec(_Result, "result")
    tools: dict[str, Tool] = {}
    for listed in await _list_tools(session.session if isinstance(session, mcp.Client) else session):
        name = re.sub(r"[^A-Za-z0-9_-]", "_", prefix + listed.name)[:64]
        if name in tools:
            raise ToolDefinitionError(f'Two tools of the MCP server would be named "{name}". Rename one there.')
        parameters = RemoteParameters(listed.input_schema)
        tools[name] = Tool(
            name=name,
            description=listed.description or "",
            input_schema=parameters.json_schema,
            call=partial(_call, session, listed.name),  # a client, unlike its session, answers requests for input
            is_async=True,
            input=parameters,
            output=output,
            **retries,
        )
    return list(tools.values())


async def _list_tools(session: Any) -> list[Any]:
    """An empty cursor is a cursor. Some servers mean "no more" by it, and then refuse it or repeat a page."""
    from mcp import MCPError, types

    found: dict[str, Any] = {}
    cursors: set[str] = set()
    page = await session.list_tools()
    while True:
        known = len(found)
        found |= {each.name: each for each in page.tools}
        if (cursor := page.next_cursor) is None or (cursor in cursors and len(found) == known):
            break
        cursors.add(cursor)
        try:
            page = await session.list_tools(params=types.PaginatedRequestParams(cursor=cursor))
        except MCPError as error:
            if cursor or error.code != types.INVALID_PARAMS:
                raise
            break
    return list(found.values())


async def _call(session: Any, name: str, context: ToolContext[Any], arguments: dict[str, Any]) -> _Result:
    from mcp import MCPError, types

    try:
        result = await session.call_tool(name, arguments)
    except MCPError as error:
        if error.code == types.INVALID_PARAMS:
            raise ToolError(error.message) from error
        raise
    parts, data = list(map(_part, result.content)), result.structured_content
    if isinstance(data, dict) and not parts and not result.is_error:
        return data
    if data is not None and not _repeats([part for part in parts if isinstance(part, str)], data):
        parts.append(msgspec.json.encode(data).decode())
    text = "\n".join(part for part in parts if isinstance(part, str))
    if result.is_error:
        raise ToolError(text or "The tool failed.")
    return parts if any(isinstance(part, File) for part in parts) else text


def _part(block: Any) -> str | File:
    """Text, an image, audio, an embedded resource with text or a blob, or a link."""
    content = getattr(block, "resource", block)
    uri = str(getattr(content, "uri", ""))
    if isinstance(text := getattr(content, "text", None), str):
        return text
    if (encoded := getattr(content, "data", getattr(content, "blob", None))) is None:
        return f"[{block.type}: {uri or 'not shown as text'}]"
    try:
        return File(base64.b64decode(encoded), content.mime_type or "application/octet-stream", uri)
    except ValueError:
        return f"[{block.type}: its data is not valid base64]"


def _repeats(texts: list[str], data: Any) -> bool:
    """Whether the text says all that the data does. Servers often send both, and wrap a bare value in `result`."""
    values = list(map(_as_value, texts))
    forms = [texts, values, *texts, *values]
    return data in forms or any(data == {"result": form} for form in forms)


def _as_value(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return text
