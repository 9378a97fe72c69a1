"""Version 1 of the official Python client."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from anyio import BrokenResourceError
from mcp import ClientSession, McpError, StdioServerParameters, stdio_client, types

Client = ClientSession
Error = McpError
ERAS = ["legacy"]
# It reads nothing while a callback runs, so a cancellation cannot interrupt one.
INTERRUPTS_CALLBACKS = False


async def sample(context: Any, params: Any) -> types.CreateMessageResult:
    content = types.TextContent(type="text", text=f"sampled: {params.messages[0].content.text}")
    return types.CreateMessageResult(model="none", role="assistant", content=content)


@asynccontextmanager
async def connect(era: str, argv: list[str], cwd: Path, **callbacks: Any) -> AsyncIterator[Client]:
    server = StdioServerParameters(command=argv[0], args=argv[1:], cwd=cwd)
    try:
        async with (
            stdio_client(server) as (reader, writer),
            Client(reader, writer, sampling_callback=sample, **callbacks) as client,
        ):
            await client.initialize()
            yield client
    except* BrokenResourceError:
        # This version raises it on closing if the server still talks, with or without pipeward.
        # server-everything does: it goes on reporting the progress of a cancelled call.
        pass


@asynccontextmanager
async def cancelling(client: Client) -> AsyncIterator[None]:
    """Tells the server that the next request was abandoned, which this version leaves to its caller."""
    params = types.CancelledNotificationParams(requestId=client._request_id)
    yield
    await client.send_notification(types.ClientNotification(types.CancelledNotification(params=params)))
