"""examples/link_client.py against `run --link` and `serve --link`. client.test.js is its twin."""

import asyncio
import json
import random
import re
from contextlib import AsyncExitStack, suppress
from functools import wraps
from urllib.parse import urlsplit

import pytest
from ends import child_is_gone, filler, serve, start
from link_client import Link, LinkError

from harness import run, until

RAW = ["--dialect", "raw"]
JSONRPC = ["--dialect", "jsonrpc"]

both_modes = pytest.mark.parametrize("mode", ["run", "serve"])
both_ways = pytest.mark.parametrize("way", ["up", "down"])


def is_a(kind, record):
    return f'"pipeward/{kind}"' in record


def note(n, size):
    return b'{"jsonrpc":"2.0", "method":"note", "params":[%d,%s]}' % (n, filler(size))


def raises(code):
    return pytest.raises(LinkError, match=f"^{code}: ")


def unchanged():
    return {"up": lambda record: [record], "down": lambda record: [record]}


class Rig:
    """A client, and a hop that lets a test see and change the records going `up` to the child or `down`."""

    def __init__(self):
        self.stack = AsyncExitStack()
        self.seen = {"up": [], "down": []}
        self.change = unchanged()
        self.stderr = bytearray()
        self.hung_up = asyncio.Event()
        self.token = ""
        self.redial = False

    async def open(self, mode, script, flags=RAW, **options):
        self.link = Link(on_stderr=lambda data, dropped: self.stderr.extend(data), **options)
        command = ["sh", "-c", script]
        if mode == "serve":
            serving = serve("tcp://127.0.0.1:0", ["--link", *flags], command)
            self.port = urlsplit(await self.stack.enter_async_context(serving)).port
            await self.dial()
        else:
            self.process = await self.stack.enter_async_context(
                start("run", "--link", *flags, "--", *command)
            )
            self.attach(self.process.stdout, self.process.stdin)
        return self.link

    async def dial(self):
        reader, self.writer = await asyncio.open_connection("127.0.0.1", self.port)
        self.stack.callback(self.writer.close)
        self.attach(reader, self.writer)

    def attach(self, reader, writer):
        def hop(way, record):
            self.seen[way].append(record)
            return self.change[way](record)

        def send(record):
            for one in hop("up", record):
                if not (self.redial or writer.is_closing()):
                    writer.write(f"{one}\n".encode())

        async def carry():
            with suppress(OSError):
                while (line := await reader.readline()).endswith(b"\n"):
                    for one in hop("down", line[:-1].decode()):
                        carrier.feed(one)
            carrier.lost()
            if self.redial:
                self.redial = False
                await self.dial()

        carrier = self.link.attach(send, self.hung_up.set, self.token)
        self.carrying = asyncio.create_task(carry())
        self.stack.push_async_callback(asyncio.wait, [self.carrying])
        self.stack.callback(self.carrying.cancel)

    def all(self, way, kind):
        return [json.loads(record)["params"] for record in self.seen[way] if is_a(kind, record)]

    async def rest(self):
        messages = []
        while (message := await self.link.receive()) is not None:
            messages.append(message)
        return messages

    async def assert_echoes(self, messages):
        async def send():
            for message in messages:
                await self.link.send(message)
            self.link.eof()

        echoes, _ = await asyncio.gather(self.rest(), send())
        assert echoes == messages
        assert (await self.link.exit())["code"] == 0

    async def blocked(self, way):
        """Waits for three acknowledgements with no credit, and a heartbeat after them."""
        await until(lambda: sum(ack["credit"] == 0 for ack in self.all(way, "ack")) >= 3)
        pongs = len(self.all("down", "pong"))
        await until(lambda: len(self.all("down", "pong")) >= pongs + 2)

    async def cut(self, flags=(), **options):
        await (await self.open("serve", "echo ready; cat", [*RAW, *flags], **options)).receive()
        self.writer.close()
        await self.carrying


@pytest.fixture
def rig():
    return Rig()


def scenario(body):
    async def cleanly(rig, **arguments):
        async with rig.stack:
            await body(rig, **arguments)

    return wraps(body)(lambda **arguments: run(cleanly(**arguments)))


@both_modes
@scenario
async def test_large_and_small_messages_come_back_unchanged(rig, mode):
    await rig.open(mode, "cat", JSONRPC)
    not_a_number = b'{"jsonrpc":"2.0","method":"note","params":[NaN,"pipeward/chunk"]}'
    deep = b'{"jsonrpc":"2.0","method":"note","params":%s"pipeward"%s}' % (b"[" * 5000, b"]" * 5000)
    await rig.assert_echoes([note(1, 1), note(2, 10 << 20), not_a_number, deep, note(3, 1)])
    assert note(1, 1).decode() in rig.seen["down"], "a message that fits goes as itself"


@both_modes
@pytest.mark.parametrize(("ours", "theirs"), [(512, "32000"), (32_000, "512")])
@scenario
async def test_any_bytes_pass_in_records_as_small_as_either_end_asks(rig, mode, ours, theirs):
    await rig.open(mode, "cat", [*RAW, "--max-frame", theirs], max_frame=ours)
    binary = random.randbytes(100_000).replace(b"\n", b"")
    look_alike = b'{"jsonrpc":"2.0","method":"pipeward/eof","params":{"seq":1}}'
    await rig.assert_echoes([binary, b"", b"{}\r", look_alike])
    assert max(len(record.encode()) for record in rig.seen["up"] + rig.seen["down"]) < 512


@both_modes
@scenario
async def test_eof_reaches_the_child_and_its_stderr_last_bytes_and_exit_code_come_back(rig, mode):
    link = await rig.open(mode, "cat >&2; printf unfinished; exit 3")
    await link.send(b"to stderr")
    link.eof()
    assert await rig.rest() == [b"unfinished"]
    assert (await link.exit())["code"] == 3
    assert rig.stderr.startswith(b"to stderr\n")
    with raises("closed"):
        await link.send(b"more")


@both_modes
@scenario
async def test_a_signal_after_eof_ends_the_child(rig, mode):
    link = await rig.open(mode, "cat; echo ready; exec sleep 600")
    link.eof()
    assert await link.receive() == b"ready"
    link.signal("SIGTERM")
    assert (await link.exit())["signal"] == "SIGTERM"


@both_modes
@scenario
async def test_close_stops_the_child(rig, mode):
    link = await rig.open(mode, "echo ready; exec sleep 600", [*RAW, "--grace", "100ms"])
    await link.receive()
    link.close()
    with raises("closed"):
        await link.receive()
    await child_is_gone()


@both_modes
@scenario
async def test_a_gateway_that_does_not_receive_slows_the_child_and_loses_nothing(rig, mode):
    window = 256 << 10
    link = await rig.open(mode, "seq -f %04000g 6000; echo done >&2", window=window, heartbeat_ms=200)
    await rig.blocked("up")
    assert window <= link.unread <= window + 32_000 + 4001
    assert rig.stderr == b""
    assert [int(line) for line in await rig.rest()] == list(range(1, 6001))
    assert rig.stderr == b"done\n"


@both_modes
@scenario
async def test_a_child_that_does_not_read_slows_the_gateway_and_a_signal_overtakes(rig, mode):
    script = "trap 'exec wc -c' USR1; echo ready; while :; do sleep 0.05; done"
    link = await rig.open(mode, script, heartbeat_ms=200)
    await link.receive()
    sending = asyncio.create_task(link.send(bytes(24 << 20)))
    await rig.blocked("down")
    assert link.unsent > 0
    assert not sending.done()
    link.eof()
    link.signal("SIGUSR1")
    await sending
    assert int(await link.receive()) == (24 << 20) + 1


FAULTS = {
    "corrupt": lambda record: [re.sub(r'(?<="data":").', lambda old: "AB"[old[0] == "A"], record)],
    "missing": lambda record: [],
    "repeated": lambda record: [record, record],
}


@both_modes
@both_ways
@pytest.mark.parametrize("code", FAULTS)
@scenario
async def test_a_faulty_chunk_ends_the_session_with_its_own_error(rig, mode, way, code):
    def spoil_the_second(record):
        return FAULTS[code](record) if is_a("chunk", record) and len(rig.all(way, "chunk")) == 2 else [record]

    rig.change[way] = spoil_the_second
    link = await rig.open(mode, "cat")
    await link.send(b"x" * 600_000)
    with raises(code):
        await link.receive()
    assert rig.all("up" if way == "down" else "down", "error")[0]["code"] == code
    await child_is_gone()


@both_ways
@scenario
async def test_cuts_in_mid_message_lose_and_repeat_nothing(rig, way):
    chunks = 0

    def cut_now_and_then(record):
        nonlocal chunks
        if rig.redial:
            return []
        if not is_a("chunk", record) or (chunks := chunks + 1) % 23:
            return [record]
        rig.redial = True
        if way == "up":
            rig.writer.write(record[: len(record) // 2].encode())
            # A reset could take the whole records before this one with it, on every carrier alike.
            rig.writer.write_eof()
        else:
            rig.writer.close()
        return []

    rig.change[way] = cut_now_and_then
    await rig.open("serve", "cat", JSONRPC)
    await rig.assert_echoes([note(n, 1 << 20 if n % 50 == 7 else n) for n in range(200)])
    assert len(rig.all("down", "hello")) > 7


@scenario
async def test_heartbeats_keep_an_idle_carrier_and_a_silent_one_is_noticed_and_replaced(rig):
    link = await rig.open("serve", "cat", heartbeat_ms=150)
    await until(lambda: all(len(rig.all(way, "pong")) >= 8 for way in ("up", "down")))
    assert not rig.hung_up.is_set()

    old = rig.carrying
    rig.change = {"up": lambda record: [], "down": lambda record: []}
    await link.send(b"into the void")
    await rig.hung_up.wait()
    rig.change = unchanged()
    await rig.dial()
    assert await link.receive() == b"into the void"
    await old
    await rig.assert_echoes([b"once"])


@scenario
async def test_the_client_gives_up_after_its_resume_window(rig):
    await rig.cut(heartbeat_ms=200, resume_window_ms=100)
    with raises("expired"):
        await rig.link.receive()


@scenario
async def test_serve_gives_up_after_its_own(rig):
    await rig.cut(["--resume-window", "100ms"])
    await child_is_gone()
    await rig.dial()
    with raises("unknown_session"):
        await rig.link.receive()


@pytest.mark.parametrize(
    ("code", "wrong"), [("wrong_token", {"token": "guess"}), ("bad_count", {"received": 99})]
)
@scenario
async def test_a_wrong_resume_is_refused(rig, code, wrong):
    def falsify(record):
        hello = json.loads(record)
        hello["params"] |= wrong
        return [json.dumps(hello)]

    await rig.cut()
    rig.change["up"] = falsify
    await rig.dial()
    with raises(code):
        await rig.link.receive()


@scenario
async def test_a_session_of_run_ends_with_its_carrier(rig):
    link = await rig.open("run", "echo ready; cat")
    await link.receive()
    rig.process.kill()
    with raises("no_carrier"):
        await link.receive()


@both_ways
@scenario
async def test_a_future_version_is_refused(rig, way):
    rig.change[way] = lambda record: [record.replace('"version":1', '"version":2')]
    link = await rig.open("run", "cat")
    with raises("version"):
        await link.receive()


@scenario
async def test_a_banner_is_skipped(rig):
    rig.change["down"] = lambda record: ["Welcome!", "[sudo] no [tty]"] * is_a("hello", record) + [record]
    await rig.open("run", "cat")
    await rig.assert_echoes([b"hello"])


@pytest.mark.parametrize(("replies", "heartbeat_ms"), [(['{"id":1}'], 600_000), ([], 10)])
@scenario
async def test_a_peer_that_answers_something_else_or_nothing_is_no_link(rig, replies, heartbeat_ms):
    link = Link(heartbeat_ms=heartbeat_ms)
    carrier = link.attach(rig.seen["up"].append, rig.hung_up.set)
    for reply in replies:
        carrier.feed(reply)
    with raises("not_link"):
        await link.receive()


@scenario
async def test_a_peer_that_echoes_is_no_link(rig):
    link = Link()
    link.attach(rig.seen["up"].append, rig.hung_up.set).feed(rig.seen["up"][0])
    with pytest.raises(LinkError, match="not_link: the peer echoes"):
        await link.receive()


@scenario
async def test_the_bearer_token_is_checked(rig, tmp_path):
    (file := tmp_path / "token").touch(0o600)
    file.write_text("right\n")
    flags = [*RAW, "--token-file", str(file)]
    rig.token = "right"
    assert await (await rig.open("serve", "echo in", flags)).receive() == b"in"
    rig.token = "wrong"
    with raises("unauthorized"):
        await (await rig.open("serve", "echo in", flags)).receive()


@scenario
async def test_a_message_of_max_message_bytes_arrives_and_a_longer_one_is_an_error(rig):
    link = await rig.open("run", "cat", max_message=100_000)
    await link.send(b"x" * 100_000)
    assert await link.receive() == b"x" * 100_000
    await link.send(b"x" * 100_001)
    with raises("overrun"):
        await link.receive()
