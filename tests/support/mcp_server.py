"""A real MCP server: on stdio, or on the loopback port that is its argument."""

import asyncio
import os
import sys
from pathlib import Path

from mcp.server.mcpserver import Context, Image, MCPServer

server = MCPServer("tests", log_level="CRITICAL")
barriers: dict[str, asyncio.Barrier] = {}


@server.tool()
async def add(a: int, b: int, ctx: Context) -> str:
    """Adds two numbers."""
    await ctx.report_progress(1, 2, "halfway")
    return str(a + b)


@server.tool()
async def wait_at_barrier(barrier_name: str) -> str:
    """Returns only once two calls are running at the same time."""
    await barriers.setdefault(barrier_name, asyncio.Barrier(2)).wait()
    return "passed"


@server.tool()
async def hang(status_file: str) -> str:
    """Never returns. Writes `started` and then `cancelled` to `status_file`."""
    write = Path(status_file).write_text
    write("started")
    try:
        return await asyncio.Future()
    finally:
        write("cancelled")


@server.tool()
def append_marker(file: str) -> str:
    with Path(file).open("a") as marker_file:
        marker_file.write("x")
    return "marked"


@server.tool()
def list_variables() -> str:
    return " ".join(sorted(os.environ))


@server.tool()
def generate_text(size: int) -> str:
    return "é" * size


@server.tool()
def get_image() -> Image:
    return Image(data=b"\x89PNG\r\n\x1a\n", format="png")


@server.tool()
def fail() -> str:
    raise ValueError("it broke")


@server.tool()
def exit_process() -> str:
    os._exit(1)


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
