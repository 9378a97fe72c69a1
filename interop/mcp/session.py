"""Performs the steps of servers.json with whichever `client` module is on the path."""

import asyncio
import json
from pathlib import Path
from typing import Any

from client import Client, cancelling
from harness import until

HERE = Path(__file__).parent

# 3 MB with escapes and multi-byte characters, so that reads end in the middle of both.
LARGE = "".join(f'{line} "é" \\ 😀\n' for line in range(150_000))
SERVERS = json.loads((HERE / "servers.json").read_text("utf-8").replace('"$LARGE"', json.dumps(LARGE)))


def command(server: str) -> list[str]:
    return ["node", str(HERE / SERVERS[server]["script"]), *SERVERS[server]["args"]]


async def begin(client: Client, step: dict[str, Any]) -> tuple[asyncio.Task[Any], list[float]]:
    """Starts a step's endless call, and returns it with its first three progress values."""
    seen: list[float] = []

    async def note(progress: float, total: float | None, message: str | None) -> None:
        seen.append(progress)

    call = asyncio.create_task(
        client.call_tool(step["cancel"], step.get("arguments"), progress_callback=note)
    )
    await until(lambda: len(seen) >= 3 or call.done())
    return call, seen[:3]


async def cancel(client: Client, step: dict[str, Any]) -> str:
    async with cancelling(client):
        call, seen = await begin(client, step)
        assert call.cancel(), f"ended by itself: {call}"
        await asyncio.wait([call])
    return "cancelled after progress " + ", ".join(f"{progress:g}" for progress in seen)


async def perform(client: Client, step: dict[str, Any]) -> object:
    result: Any
    match step:
        case {"cancel": _}:
            return await cancel(client, step)
        case {"tool": name}:
            result = await client.call_tool(name, step.get("arguments"))
        case {"resource": uri}:
            result = await client.read_resource(uri)
        case {"prompt": name}:
            result = await client.get_prompt(name, step.get("arguments"))
        case _:
            result = await getattr(client, f"list_{step['list']}")()
    return result.model_dump(mode="json")
