"""A server on version 2 of the official Python SDK, whose first request fixes its era."""

import json
import os
from typing import Any

from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("python", log_level="WARNING")


@server.tool()
def describe(context: Context[Any, Any]) -> str:
    return json.dumps({"pid": os.getpid(), "meta": context.request_context.meta})


server.run()
