"""Each client raises pipeward's failure answers, and leaves nothing behind."""

import os
import signal

import pytest

from client import ERAS, Error, connect
from harness import run, until, wrap
from processes import descendants, living
from session import SERVERS, begin, command

pytestmark = pytest.mark.parametrize("era", ERAS)


def failure(scenario, reason):
    with pytest.raises((Error, ExceptionGroup)) as caught:
        run(scenario)
    raised = caught.value
    # Each of the client's task groups wraps what passes through it.
    while isinstance(raised, ExceptionGroup):
        (raised,) = raised.exceptions
    assert isinstance(raised, Error)
    assert raised.error.code == -31000
    assert raised.error.data["reason"] == reason
    return raised.error


@pytest.mark.parametrize("server", ["everything", "fixture"])
def test_names_the_signal_that_killed_the_server_mid_call(era, server, tmp_path):
    async def scenario():
        async with connect(era, wrap(command(server)), tmp_path) as client:
            call, _ = await begin(client, SERVERS[server]["steps"]["follows progress and cancels"])
            (child,) = (one for one in descendants() if one.program == "node")
            os.kill(child.pid, signal.SIGKILL)
            await call

    error = failure(scenario(), "child_exited")
    assert "SIGKILL" in error.message
    assert error.data["exit"]["signal"] == "SIGKILL"
    assert error.data["delivered"] is True


def test_fails_to_connect_to_a_missing_command(era, tmp_path):
    async def scenario():
        async with connect(era, wrap(["no-such-mcp-server"]), tmp_path):
            pass

    error = failure(scenario(), "spawn_failed")
    assert "no-such-mcp-server" in error.message
    assert error.data["delivered"] is False


def test_leaves_no_process_after_closing(era, tmp_path):
    tree = set()

    async def scenario():
        async with connect(era, wrap(command("fixture")), tmp_path) as client:
            await client.call_tool("start-daemon")
            tree.update(descendants())
        assert "sleep" in {one.program for one in tree}
        await until(lambda: not tree & living())

    try:
        run(scenario())
    finally:
        for survivor in tree & living():
            os.kill(survivor.pid, signal.SIGKILL)
