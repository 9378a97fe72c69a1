"""What every suite needs: the binary under test, and a way to wait."""

import asyncio
import os
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

# Far above any honest wait on a loaded machine: it only turns a hang into a failure.
PATIENCE_S = 60
POLL_S = 0.025


def wrap(command: list[str], options: Sequence[str] = ()) -> list[str]:
    return [os.environ["PIPEWARD"], "run", *options, "--", *command]


def run(scenario: Coroutine[Any, Any, T]) -> T:
    return asyncio.run(asyncio.wait_for(scenario, PATIENCE_S))


async def until(probe: Callable[[], object]) -> None:
    """Polls until `probe` gives a true value. `run` sets the deadline."""
    while not probe():
        await asyncio.sleep(POLL_S)
