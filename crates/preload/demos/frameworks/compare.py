#!/usr/bin/env python3
"""Builds the candle and cubecl programs, and runs each with and without `vmpool run`.

It prints the time, the peak and the largest batch that fits. It needs cargo, nvcc and an idle GPU.
"""

import argparse
import bisect
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
FEATURES = {"candle": "candle,candle-core/cuda", "cubecl": "cubecl"}
TIMED_BATCH = 1 << 16
BATCHES = range(TIMED_BATCH, 1 << 23, 1 << 14)


def build(name: str) -> str:
    flags = ["--release", f"--bin={name}", f"--features={FEATURES[name]}", "--target-dir=target"]
    subprocess.run(["cargo", "build", *flags], cwd=HERE, check=True)
    return str(HERE / "target/release" / name)


def run(command: list[str], batch: int) -> tuple[str, float] | None:
    """The result and the seconds, or None if the program failed."""
    done = subprocess.run([*command, str(batch)], capture_output=True, text=True, timeout=600)
    found = re.search(r"^result (.*)\nseconds (.*)$", done.stdout, re.MULTILINE)
    return (found[1], float(found[2])) if found and done.returncode == 0 else None


def peak(command: list[str]) -> int:
    """The most MiB in use on the card during a run, of samples that are 5 ms apart."""
    query = ["--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "-lms", "5"]
    with subprocess.Popen(["nvidia-smi", *query], stdout=subprocess.PIPE, text=True) as watcher:
        try:
            run(command, TIMED_BATCH)
        finally:
            watcher.terminate()
        return max(map(int, watcher.communicate()[0].split()))


def largest_batch(command: list[str]) -> int:
    first_failure = bisect.bisect_left(BATCHES, True, key=lambda it: run(command, it) is None)
    return BATCHES[max(first_failure - 1, 0)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vmpool", default="vmpool", help="the command")
    pool = [parser.parse_args().vmpool, "run", "--"]
    status = 0
    for name in FEATURES:
        program, results = build(name), set()
        for label, command in {"without": [program], "with": [*pool, program]}.items():
            if (outcome := run(command, TIMED_BATCH)) is None:
                sys.exit(f"this failed: {' '.join(command)} {TIMED_BATCH}")
            results.add(outcome[0])
            figures = f"peak {peak(command)} MiB, largest batch {largest_batch(command)}"
            print(f"{name:8}{label:9}{outcome[1]:.4f} s, {figures}", flush=True)
        if len(results) > 1:
            print(f"{name:8}the results differ: {results}")
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
