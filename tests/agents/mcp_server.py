"""A real MCP server over stdio, for the tests."""

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("test", log_level="CRITICAL")


@server.tool(name="math.divide")
def divide(a: int, b: int) -> float:
    """Divide a by b."""
    if b == 0:
        raise ToolError("b must not be zero")
    return a / b


if __name__ == "__main__":
    server.run()
