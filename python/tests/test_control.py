"""The `vmpool` command on a running Python process, whose pools are on a host card."""

import json
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

MIB = 2**20
COMMAND = Path(sysconfig.get_path("scripts"), "vmpool")

JOB = """
import dataclasses, os, sys
from vmpool import _inherit
from vmpool._installation import installation
from vmpool._pool import Pool
assert _inherit.take_launcher_settings()
pool = Pool(0, dataclasses.replace(installation.settings, host_card=2**30))
for line in sys.stdin:
    print(eval(line), flush=True)
"""

Job = Callable[[str], str]


def command(*arguments: str) -> str:
    return subprocess.check_output([COMMAND, *arguments], text=True, timeout=60)


def top(job: Job) -> Any:
    return json.loads(command("top", job("os.getpid()"), "--json"))["pools"]


@pytest.fixture
def job(tmp_path: Path) -> Iterator[Job]:
    """Evaluates an expression in a process that runs under the launcher."""
    (tmp_path / "job.py").write_text(JOB)
    launch = [sys.executable, "-m", "vmpool", "--share", "--limit=512MiB", str(tmp_path / "job.py")]
    with subprocess.Popen(launch, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as it:

        def evaluate(expression: str) -> str:
            assert it.stdin and it.stdout
            print(expression, file=it.stdin, flush=True)
            return str(it.stdout.readline()).strip()

        yield evaluate


def test_a_pool_is_listed_from_its_first_allocation(job: Job) -> None:
    assert top(job) == []
    job("(block := pool.alloc(2**20, 0, None))")
    [pool] = top(job)
    assert (pool["shares"], pool["live_bytes"], pool["limit_bytes"]) == (True, MIB, 512 * MIB)


def test_a_limit_from_outside_shows_in_the_statistics(job: Job) -> None:
    job("pool.alloc(64 * 2**20, 0, None)")
    for size, limit in [("32MiB", 32 * MIB), ("reset", 512 * MIB)]:
        command("limit", job("os.getpid()"), size)
        assert job("pool.stats().limit_bytes") == str(limit)
