"""Version 1 of the official Python SDK on HTTP: its client, and when run, its server."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from mcp import types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.server.fastmcp import Context, FastMCP
from remote import add_tools, hang, listen

from client import Client, sample

# Each transport with the eras that it has.
TRANSPORTS = [("streamable", "legacy"), ("sse", "legacy")]


@asynccontextmanager
async def reach(transport: str, era: str, url: str) -> AsyncIterator[Client]:
    async with (
        sse_client(url) if transport == "sse" else streamable_http_client(url) as streams,
        Client(streams[0], streams[1], sampling_callback=sample) as client,
    ):
        await client.initialize()
        yield client


def main(transport: str) -> None:
    server = FastMCP("remote", log_level="WARNING", sse_path="/mcp")
    add_tools(server)

    @server.tool()
    def era() -> str:
        return "legacy"

    @server.tool(name="sample")
    async def ask(context: Context[Any, Any, Any]) -> str:
        question = types.SamplingMessage(
            role="user", content=types.TextContent(type="text", text="a question")
        )
        reply = await context.session.create_message(
            [question], max_tokens=10, related_request_id=context.request_id
        )
        return str(reply.model_dump_json())

    @server.tool(name="hang")
    async def never_end(context: Context[Any, Any, Any]) -> None:
        await hang(context.report_progress)

    listen(server.sse_app() if transport == "sse" else server.streamable_http_app())


if __name__ == "__main__":
    main(sys.argv[1])
