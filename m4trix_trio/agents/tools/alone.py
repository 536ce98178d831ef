"""Calling a tool outside any network."""

from typing import Any

import msgspec

from ...core.events import event
from ..context import Context
from ..factory import AgentFactory
from .tool import Tool


@event("tool-invoked", transient=True)
class _ToolInvoked(msgspec.Struct, frozen=True):
    """Triggers the agent that makes the call."""


async def invoke_tool(tool: Tool, arguments: object, **options: Any) -> tuple[Any, list[Any]]:
    results = []

    async def caller(ctx: Context[Any, Any, Any]) -> None:
        results.append(await ctx.tools.execute(tool, arguments))

    emitted = await AgentFactory().tools(tool).logic(caller).produce().invoke(_ToolInvoked(), **options)
    return results[0], emitted
