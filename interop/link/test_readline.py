"""A gateway reads its executor with asyncio's `readline`, which takes 64 KiB at a time."""

import asyncio

import pytest
from ends import filler, start
from link_client import Link

from harness import run

REQUEST = b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"dump"}}'


def executor(tmp_path, size, *options):
    """The answer that it will give, and the executor."""
    answer = b'{"jsonrpc":"2.0", "id":1, "result":{"content":[{"type":"text","text":%s}]}}' % filler(size)
    (file := tmp_path / "answer").write_bytes(answer + b"\n")
    return answer, start("run", *options, "--", "sh", "-c", 'read -r request; cat "$0" -', str(file))


async def assert_arrives_without_the_link(tmp_path, size):
    answer, starting = executor(tmp_path, size)
    async with starting as process:
        process.stdin.write(REQUEST + b"\n")
        assert await process.stdout.readline() == answer + b"\n"


def test_without_the_link_a_result_under_the_limit_arrives(tmp_path):
    run(assert_arrives_without_the_link(tmp_path, 60_000))


def test_without_the_link_a_20_mib_result_raises(tmp_path):
    with pytest.raises(ValueError, match=r"chunk .* limit"):
        run(assert_arrives_without_the_link(tmp_path, 20 << 20))


def test_with_the_link_it_arrives_byte_for_byte(tmp_path):
    async def scenario():
        answer, starting = executor(tmp_path, 20 << 20, "--link")
        async with starting as process, asyncio.TaskGroup() as tasks:
            link = Link()
            carrier = link.attach(lambda record: process.stdin.write(f"{record}\n".encode()), process.kill)

            async def carry():
                while (line := await process.stdout.readline()).endswith(b"\n"):
                    carrier.feed(line[:-1].decode())
                carrier.lost()

            tasks.create_task(carry())
            await link.send(REQUEST)
            assert [await link.receive()] == [answer]
            link.eof()
            assert await link.receive() is None
            assert (await link.exit())["code"] == 0

    run(scenario())
