"""The processes below this one, read from Linux's /proc."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Process:
    pid: int
    started: str  # Tells a reused pid apart.
    parent: int = field(compare=False)
    program: str = field(compare=False)


def living() -> set[Process]:
    found = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):  # It ended after the listing.
            fields = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].decode().split()
            program = Path("/proc", pid, "cmdline").read_bytes().partition(b"\0")[0]
            if fields[0] != "Z":
                found.add(Process(int(pid), fields[19], int(fields[1]), os.fsdecode(program)))
    return found


def descendants() -> set[Process]:
    everyone = living()
    tree: set[Process] = set()
    parents = {os.getpid()}
    while children := {one for one in everyone if one.parent in parents}:
        tree |= children
        parents = {one.pid for one in children}
    return tree
