"""Version 1 of the official Python client, over its WebSocket transport, against `serve`."""

import asyncio
import os
import signal
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from ends import child_is_gone, serve
from mcp import ClientSession, McpError
from mcp.client.websocket import websocket_client

from harness import run
from processes import descendants

SERVER = ["node", str(Path(__file__).parents[1] / "mcp" / "fixture-server.js")]

pytestmark = pytest.mark.filterwarnings("ignore:The WebSocket client transport is deprecated")


@asynccontextmanager
async def connect(url):
    async with websocket_client(url) as (reader, writer), ClientSession(reader, writer) as client:
        await client.initialize()
        yield client


def test_uses_a_server_which_ends_with_the_connection():
    async def scenario():
        async with serve("ws://127.0.0.1:0", [], SERVER) as url:
            async with connect(url) as client:
                assert "echo" in [tool.name for tool in (await client.list_tools()).tools]
                # This client takes 1 MiB in a message.
                message = 'é\n"😀' * 50_000
                assert (await client.call_tool("echo", {"message": message})).content[0].text == message
            await child_is_gone()

    run(scenario())


def test_raises_the_failure_answer_when_the_server_is_killed_mid_call():
    async def scenario():
        begun = asyncio.Event()

        async def note(progress, total, message):
            begun.set()

        async with serve("ws://127.0.0.1:0", [], SERVER) as url, connect(url) as client:
            call = asyncio.create_task(client.call_tool("hang", progress_callback=note))
            await begun.wait()
            (child,) = (one for one in descendants() if one.program == "node")
            os.kill(child.pid, signal.SIGKILL)
            with pytest.raises(McpError) as caught:
                await call
        return caught.value.error

    error = run(scenario())
    assert (error.code, error.data["reason"], error.data["delivered"]) == (-31000, "child_exited", True)
    assert error.data["exit"]["signal"] == "SIGKILL"
