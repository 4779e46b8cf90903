#!/usr/bin/env python3
"""Builds the candle and cubecl programs, and runs each with and without `vmpool run`.

It prints the time and the peak on the empty card, and the largest batch that fits once ballast has
left 16 GiB. It needs an idle GPU, and cargo and nvcc unless the programs are built already.
"""

import argparse
import bisect
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parents[3] / "python/benches"))

from ballast import Ballast  # noqa: E402

FEATURES = {"candle": "candle,candle-core/cuda", "cubecl": "cubecl"}
TIMED_BATCH = 1 << 16
BATCHES = range(1 << 13, (1 << 19) + 1, 1 << 13)
ROOM = 16 * 2**30


def build(name: str) -> Path:
    flags = ["--release", f"--bin={name}", f"--features={FEATURES[name]}", "--target-dir=target"]
    subprocess.run(["cargo", "build", *flags], cwd=HERE, check=True)
    return HERE / "target/release" / name


def run(command: list[str], batch: int) -> tuple[str, float] | None:
    """The result and the seconds, or None if the program failed."""
    done = subprocess.run([*command, str(batch)], capture_output=True, text=True, timeout=60)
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
    return BATCHES[first_failure - 1] if first_failure else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vmpool", default="vmpool", help="the command")
    parser.add_argument("--built", type=Path, help="a folder that has both programs")
    flags = parser.parse_args()
    commands = {}
    for name in FEATURES:
        program = str(flags.built.resolve() / name if flags.built else build(name))
        commands[name, "without"] = [program]
        commands[name, "with"] = [flags.vmpool, "run", "--", program]

    results = {}
    for (name, label), command in commands.items():
        if (outcome := run(command, TIMED_BATCH)) is None:
            sys.exit(f"this failed: {' '.join(command)} {TIMED_BATCH}")
        result, seconds = outcome
        if results.setdefault(name, result) != result:
            sys.exit(f"{name}'s results differ: {results[name]} and {result}")
        print(f"{name:8}{label:9}{seconds:.4f} s, peak {peak(command)} MiB", flush=True)

    Ballast().leave(ROOM)
    for (name, label), command in commands.items():
        print(f"{name:8}{label:9}largest batch {largest_batch(command)}", flush=True)


if __name__ == "__main__":
    main()
