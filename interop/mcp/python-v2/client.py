"""Version 2 of the official Python client."""

from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from typing import Any

import mcp
import mcp_types as types

Client = mcp.Client
Error = mcp.MCPError
ERAS = ["legacy", "modern"]
INTERRUPTS_CALLBACKS = True


async def sample(context: Any, params: Any) -> types.CreateMessageResult:
    content = types.TextContent(type="text", text=f"sampled: {params.messages[0].content.text}")
    return types.CreateMessageResult(model="none", role="assistant", content=content)


def connect(era: str, argv: list[str], cwd: Path, **callbacks: Any) -> Client:
    server = mcp.StdioServerParameters(command=argv[0], args=argv[1:], cwd=cwd)
    # `auto` probes for the modern era and falls back.
    mode = "auto" if era == "modern" else "legacy"
    return Client(server, mode=mode, sampling_callback=sample, **callbacks)


def cancelling(client: Client) -> AbstractAsyncContextManager[None]:
    """This version tells the server about an abandoned request by itself."""
    return nullcontext()
