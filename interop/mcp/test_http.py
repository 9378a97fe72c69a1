"""The official Python clients against `serve`, and their servers behind `connect`."""

import asyncio
import os
import re
import subprocess
import sys
from contextlib import asynccontextmanager

import over_http
import pytest

from client import ERAS, connect
from harness import POLL_S, run, until
from session import HERE, LARGE, cancel, command

TRANSPORTS = pytest.mark.parametrize(("transport", "era"), over_http.TRANSPORTS)
NEWEST = ERAS[-1]


@asynccontextmanager
async def listening(argv, folder):
    """Runs a server, and gives the URL that it prints."""
    log = folder / "stderr"
    environment = os.environ | {"PYTHONPATH": str(HERE)}
    with log.open("wb") as stderr:
        server = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stderr=stderr, env=environment)

    def announced():
        assert server.poll() is None, "the server exited"
        return re.search(r"listening on (http:\S+)\s", log.read_text())

    try:
        await until(announced)
        yield announced()[1]
    finally:
        server.kill()
        server.wait()
        print(log.read_text(), file=sys.stderr)


def serve(child):
    address = ["--listen", "http://127.0.0.1:0/mcp", "--log-level", "info"]
    return [os.environ["PIPEWARD"], "serve", *address, "--", *child]


async def exercise(client, era):
    async def call(name, **arguments):
        return (await client.call_tool(name, arguments)).content[0].text

    assert "echo" in {tool.name for tool in (await client.list_tools()).tools}
    assert await call("era") == era
    # Over the version 2 client's cap on an event, and once escaped still under the servers' on a request.
    large = LARGE[:1_200_000]
    unchanged = await call("echo", message=large) == large
    assert unchanged
    words = [f"word {index}" for index in range(8)]
    assert await asyncio.gather(*(call("echo", message=word) for word in words)) == words
    assert "sampled: a question" in await call("sample")

    # The call never ends by itself, so its progress arrives only if nothing on the way holds it back.
    assert await cancel(client, {"cancel": "hang"}) == "cancelled after progress 1, 2, 3"
    while await call("cancellations") != "1 cancelled":
        await asyncio.sleep(POLL_S)


@TRANSPORTS
def test_client_against_serve(transport, era, tmp_path):
    async def scenario():
        async with (
            listening(serve(command("fixture")), tmp_path) as url,
            over_http.reach(transport, era, url) as client,
        ):
            await exercise(client, era)

    run(scenario())


def test_newest_client_against_serve_with_a_legacy_child(tmp_path):
    child = ["node", str(HERE / "sdk-server.js"), "v1-stdio"]

    async def scenario():
        async with (
            listening(serve(child), tmp_path) as url,
            over_http.reach("streamable", NEWEST, url) as client,
        ):
            await exercise(client, "legacy")

    run(scenario())


@TRANSPORTS
def test_server_behind_connect(transport, era, tmp_path):
    async def scenario():
        async with (
            listening([sys.executable, over_http.__file__, transport], tmp_path) as url,
            connect(era, [os.environ["PIPEWARD"], "connect", url], tmp_path) as client,
        ):
            await exercise(client, era)

    run(scenario())
