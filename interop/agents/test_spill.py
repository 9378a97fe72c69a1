"""Each Python SDK accepts what `--on-oversize spill` has shortened, and its turn ends."""

import re
import shlex
from pathlib import Path

import pytest

import sdks
from harness import run, wrap

SCRIPTED = Path(__file__).resolve().parent / "scripted.js"


@pytest.mark.parametrize(("dialect", "gateway"), [("claude", sdks.claude), ("app-server", sdks.codex)])
def test_gets_the_start_of_a_large_answer_and_the_name_of_its_file(dialect, gateway, tmp_path):
    # The answer is over the 1 MiB at which the Claude SDK gives up.
    options = ["--on-oversize", "spill", "--spill-dir", str(tmp_path / "spill"), "--max-to-gateway", "1MB"]
    path = tmp_path / "executor"
    path.write_text(f'#!/bin/sh\nexec {shlex.join(wrap(["node", str(SCRIPTED), dialect], options))} "$@"\n')
    path.chmod(0o755)

    seen = run(gateway(path, "large"))
    assert list(seen) == ["answer"], seen
    assert seen["answer"].startswith("All done." * 100)
    (named,) = re.findall(r" in (/.*\.json)\]", seen["answer"])
    assert "All done." * 200_000 in Path(named).read_text()
