"""Starts pipeward as either end of a socket."""

import asyncio
import os
import re
import signal
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from harness import until
from processes import descendants


@asynccontextmanager
async def start(*args: str) -> AsyncIterator[Process]:
    """Its stdout has asyncio's default line limit."""
    process = await asyncio.create_subprocess_exec(
        os.environ["PIPEWARD"], *args, stdin=PIPE, stdout=PIPE, stderr=PIPE
    )
    try:
        yield process
    finally:
        for one in descendants():
            with suppress(ProcessLookupError):
                os.kill(one.pid, signal.SIGKILL)
        # asyncio closes a process only when its pipes have been read to their ends.
        await process.communicate()


@asynccontextmanager
async def serve(listen: str, options: Sequence[str], command: Sequence[str]) -> AsyncIterator[str]:
    """Gives the URL."""
    async with start("serve", "--listen", listen, "--log-level", "info", *options, "--", *command) as process:
        assert process.stderr
        said = b""
        while not (match := re.search(rb"listening on (\S+)\n", said)):
            assert not process.stderr.at_eof(), f"serve failed: {said!r}"
            said += await process.stderr.readline()
        yield match[1].decode()


async def child_is_gone() -> None:
    """Waits until nothing runs below pipeward."""
    await until(lambda: all(one.parent == os.getpid() for one in descendants()))


def filler(size: int) -> bytes:
    """At least `size` bytes of JSON string that no misplaced piece leaves the same, and a parser respells."""
    parts = (f'{n} é😀 \\u00e9\\/\\"'.encode().ljust(64, b".") for n in range(size // 64 + 1))
    return b'"' + b"".join(parts) + b'"'
