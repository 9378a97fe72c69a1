"""What the HTTP servers of both Python SDKs share. Their tools behave as those of fixture-server.js."""

import asyncio
import socket
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import uvicorn

cancelled = 0


def add_tools(server: Any) -> None:
    def echo(message: str) -> str:
        return message

    def cancellations() -> str:
        return f"{cancelled} cancelled"

    for tool in (echo, cancellations):
        server.add_tool(tool, structured_output=False)


async def hang(report: Callable[[float], Awaitable[None]]) -> None:
    global cancelled
    try:
        for progress in (1, 2, 3):
            await report(progress)
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        cancelled += 1
        raise


def listen(app: Any) -> None:
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"listening on http://127.0.0.1:{listener.getsockname()[1]}/mcp", file=sys.stderr, flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
