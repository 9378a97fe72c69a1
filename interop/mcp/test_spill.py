"""Each client accepts what `--on-oversize spill` has shortened, and its user learns where the rest is."""

import json
from pathlib import Path

import pytest

from client import ERAS, connect
from harness import run, wrap

LARGE = ["node", str(Path(__file__).parent / "large-server.js")]
OPTIONS = ["--on-oversize", "spill", "--spill-dir", "spill", "--max-to-gateway", "8KB"]


def both(model):
    """The result that the client parsed, and the one in the file that it names."""
    short = model.model_dump(mode="json", by_alias=True, exclude_none=True)
    path = short.pop("_meta")["dev.pipeward/spill"]["path"]
    assert path in json.dumps(short)
    return short, json.loads(Path(path).read_bytes())["result"]


@pytest.mark.parametrize("era", ERAS)
def test_accepts_each_kind_of_shortened_result(era, tmp_path):
    async def scenario():
        async with connect(era, wrap(LARGE, OPTIONS), tmp_path) as client:
            # The list is what makes a client check results against their schemas.
            await client.list_tools()

            short, whole = both(await client.call_tool("text"))
            assert whole["content"][0]["text"].startswith(short["content"][0]["text"][:1000])
            assert (short["structuredContent"], short["isError"]) == ({"lines": 10_000}, False)
            assert ("resultType" in whole) == (era == "modern")

            short, whole = both(await client.call_tool("rows"))
            assert (short.get("structuredContent"), short["isError"]) == (None, True)
            assert len(whole["structuredContent"]["rows"]) == 20_000

            short, whole = both(await client.call_tool("blocks"))
            assert short["content"][:50] == whole["content"][:50]

            short, _ = both(await client.call_tool("binary"))
            assert [block["type"] for block in short["content"]] == ["text", "text", "resource", "text"]

            both(await client.read_resource("large://blob"))
            both(await client.get_prompt("prompt-0"))
            both(await client.list_prompts())

    run(scenario())
