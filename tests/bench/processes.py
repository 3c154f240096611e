"""Other programs in processes of their own, and what a process costs."""

import asyncio
import os
import re
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from tests.harness.system import ROOT


@asynccontextmanager
async def peer(name, *arguments):
    """Runs a module of `peers`."""
    process = await asyncio.create_subprocess_exec(
        *[sys.executable, "-m", f"tests.bench.peers.{name}", *map(str, arguments)],
        cwd=ROOT,
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


def mib(pid, measure="VmRSS", file="status"):
    return int(re.search(rf"{measure}:\s+(\d+)", Path(f"/proc/{pid}/{file}").read_text())[1]) / 1024


def children_of(pid):
    listings = Path(f"/proc/{pid}/task").glob("*/children")
    return [child for path in listings for child in path.read_text().split()]


def cpu_seconds(pid):
    """With its children's, whether they have ended or not."""
    with suppress(OSError):
        ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
        own = sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
        return own + sum(map(cpu_seconds, children_of(pid)))
    return 0


def shared_out_mib(pid):
    """With its children's, and with each shared page counted once."""
    with suppress(OSError, TypeError):
        return mib(pid, "Pss", "smaps_rollup") + sum(map(shared_out_mib, children_of(pid)))
    return 0
