"""The tools of an MCP server, as ours. Needs the `mcp` extra."""

import math
import re
from functools import partial
from typing import Any

from ...core.codec import Codec
from ...core.errors import ToolDefinitionError, ToolError
from ...extras import needs_extra
from .context import ToolContext
from .tool import Tool


async def mcp_tools(
    session: Any, *, prefix: str = "", timeout: float = math.inf, retries: int = 0, backoff: float = 0.1
) -> list[Tool]:
    """Return the tools of an initialized `mcp.ClientSession` or `mcp.Client`, which must stay open for them.

    Each name gets the `prefix`, and `_` for any character that a provider would refuse. The server checks the
    arguments. A result is the server's text, and an error result is a `ToolError` with that text.
    """
    with needs_extra("mcp"):
        import mcp

    session = session.session if isinstance(session, mcp.Client) else session
    tools: dict[str, Tool] = {}
    page = await session.list_tools()
    while True:
        for listed in page.tools:
            name = re.sub(r"[^A-Za-z0-9_-]", "_", prefix + listed.name)[:64]
            if name in tools:
                raise ToolDefinitionError(f'Two tools of the MCP server would be named "{name}". Rename one there.')
            tools[name] = Tool(
                name=name,
                description=listed.description or "",
                input_schema=listed.input_schema,
                call=partial(_call, session, listed.name),
                is_async=True,
                input=Codec(dict[str, Any], "arguments"),
                output=Codec(Any, "result"),
                timeout=timeout,
                retries=retries,
                backoff=backoff,
            )
        if not page.next_cursor:
            return list(tools.values())
        page = await session.list_tools(params=mcp.types.PaginatedRequestParams(cursor=page.next_cursor))


async def _call(session: Any, name: str, context: ToolContext[Any], arguments: dict[str, Any]) -> object:
    from mcp import MCPError, types

    try:
        result = await session.call_tool(name, arguments)
    except MCPError as error:
        if error.code == types.INVALID_PARAMS:
            raise ToolError(error.message) from error
        raise
    text = "\n".join(map(_text_of, result.content))
    if result.is_error:
        raise ToolError(text or "The tool failed.")
    return text if result.content or result.structured_content is None else result.structured_content


def _text_of(block: Any) -> str:
    text = getattr(getattr(block, "resource", block), "text", None)
    return text if isinstance(text, str) else f"[{block.type}: {getattr(block, 'uri', None) or 'not shown as text'}]"
