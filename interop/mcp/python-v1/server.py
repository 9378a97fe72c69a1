"""A server on version 1 of the official Python SDK, which refuses every call before the handshake."""

import json
import os
from typing import Any

from mcp.server.fastmcp import Context, FastMCP

server = FastMCP("python", log_level="WARNING")


@server.tool()
def describe(context: Context[Any, Any, Any]) -> str:
    meta = context.request_context.meta
    return json.dumps({"pid": os.getpid(), "meta": meta and meta.model_dump()})


server.run()
