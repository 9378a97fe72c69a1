"""Version 2 of the official Python SDK on HTTP: its client, and when run, its server."""

import sys
from typing import Annotated, Any

import mcp_types as types
from mcp.client.sse import sse_client
from mcp.server.mcpserver import Context, MCPServer, Resolve, Sample
from remote import add_tools, hang, listen

from client import Client, sample

# Each transport with the eras that it has.
TRANSPORTS = [("streamable", "legacy"), ("streamable", "modern"), ("sse", "legacy")]


def reach(transport: str, era: str, url: str) -> Client:
    # Streamable HTTP keeps its cap of 1 MiB on an event, so a large answer gets through only as plain JSON.
    target = sse_client(url, max_sse_event_size=None) if transport == "sse" else url
    return Client(target, mode="auto" if era == "modern" else "legacy", sampling_callback=sample)


def question() -> Sample:
    content = types.TextContent(type="text", text="a question")
    return Sample([types.SamplingMessage(role="user", content=content)], max_tokens=10)


def main(transport: str) -> None:
    server = MCPServer("remote", log_level="WARNING")
    add_tools(server)

    @server.tool()
    def era(context: Context[Any, Any]) -> str:
        return "modern" if context.request_context.protocol_version >= "2026-07-28" else "legacy"

    @server.tool(name="sample")
    def ask(reply: Annotated[types.CreateMessageResult, Resolve(question)]) -> str:
        return reply.model_dump_json()

    @server.tool(name="hang")
    async def never_end(context: Context[Any, Any]) -> None:
        await hang(context.report_progress)

    listen(server.sse_app(sse_path="/mcp") if transport == "sse" else server.streamable_http_app())


if __name__ == "__main__":
    main(sys.argv[1])
