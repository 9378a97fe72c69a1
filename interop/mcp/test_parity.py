"""What works without pipeward gives the same results with it."""

import asyncio
import json

import pytest

from client import ERAS, connect
from harness import run, wrap
from session import SERVERS, command, perform


@pytest.mark.parametrize("server", SERVERS)
@pytest.mark.parametrize("era", ERAS)
def test_same_results(era, server, tmp_path_factory, subtests):
    steps = SERVERS[server]["steps"]

    async def transcript(argv):
        async with connect(era, argv, tmp_path_factory.mktemp(server)) as client:
            return {name: await perform(client, step) for name, step in steps.items()}

    async def both():
        return await asyncio.gather(transcript(command(server)), transcript(wrap(command(server))))

    direct, wrapped = run(both())
    for name, step in steps.items():
        with subtests.test(name):
            # Two equal failures must not pass for parity.
            assert json.dumps(step["expect"].replace("$ERA", era))[1:-1] in json.dumps(direct[name])
            assert wrapped[name] == direct[name]
