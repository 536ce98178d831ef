"""A real MCP server over stdio, for the tests."""

from typing import Annotated

import pydantic
from mcp import types
from mcp.server import MCPServer
from mcp.server.mcpserver import Elicit, Resolve
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("test", log_level="CRITICAL")


@server.tool(name="math.divide")
def divide(a: int, b: int) -> float:
    """Divide a by b."""
    if b == 0:
        raise ToolError("b must not be zero")
    return a / b


@server.tool()
def report() -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text="Found 2.")], structured_content={"ids": [4, 5]})


@server.tool()
def names() -> list[str]:
    return ["a", "1"]


@server.tool()
def media() -> types.CallToolResult:
    blob = types.BlobResourceContents(uri="file:///a.pdf", blob="cGRm")
    image = types.ImageContent(data="cG5n", mime_type="image/png")
    audio = types.AudioContent(data="d2F2", mime_type="audio/wav")
    return types.CallToolResult(
        content=[types.TextContent(text="Here."), image, audio, types.EmbeddedResource(resource=blob)]
    )


class Name(pydantic.BaseModel):
    name: str


def ask_name() -> Elicit[Name]:
    return Elicit("Who?", Name)


@server.tool()
def greet(who: Annotated[Name, Resolve(ask_name)]) -> str:
    return f"Hello, {who.name}."


if __name__ == "__main__":
    server.run()
