#!/usr/bin/env python3
"""Runs each demonstration with and without `vmpool run`, and compares results and times.

It needs an idle GPU. It exits 1 if a program fails or misses its target, and otherwise 3 if one
could not be tried because its compiler or package is missing.
"""

import argparse
import importlib.util
import math
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
# A program that goes round the pool may still take a few blocks from it as it starts.
FEWEST_SERVED = 10


@dataclass
class Demo:
    source: str
    package: str | None = None
    environment: dict[str, str] = field(default_factory=dict)
    arguments: list[str] = field(default_factory=list)
    most: float | None = 1.02
    """The highest time with the pool over time without. None: it must run out of memory without."""


DEMOS = {
    "thrust": Demo("thrust.cu"),
    "cudarc": Demo("cudarc.rs"),
    "cudarc-copies": Demo("cudarc.rs", arguments=["copies"]),
    "numba": Demo("numba_loop.py", "numba"),
    # JAX's other allocators map their own memory, which no pool can stand in for.
    "jax": Demo("jax_steps.py", "jax", {"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async"}),
    "torch-async": Demo(
        "torch_training.py",
        "torch",
        {"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
        | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"},  # Its name before PyTorch 2.9.
    ),
    "malloc-loop": Demo("malloc_loop.cu", most=0.5),
    "fragmenting": Demo("fragmenting.cu", most=None),
    "threads-1": Demo("threads.cu", arguments=["1"]),
    "threads-8": Demo("threads.cu", arguments=["8"]),
    "processes": Demo("processes.cu", most=math.inf),
    "tensor-queue": Demo("tensor_queue.py", "torch", most=math.inf),
    "rules": Demo("rules.cu", most=math.inf),
}


class Untried(Exception):
    """Something that the demonstration needs is not on this machine."""


class Failed(Exception):
    """The demonstration did not show what it should."""


@dataclass
class Run:
    result: str
    seconds: float
    notes: str


def execute(command: list[str], environment: dict[str, str]) -> subprocess.CompletedProcess[str]:
    try:
        done = subprocess.run(
            command, env=os.environ | environment, capture_output=True, text=True, timeout=300
        )
    except subprocess.TimeoutExpired as error:
        raise Failed(str(error)) from None
    if done.returncode:
        raise Failed(f"{' '.join(command)} gave {done.returncode}: {done.stderr[-2000:].strip()}")
    return done


def run(command: list[str], demo: Demo) -> Run:
    done = execute(command + demo.arguments, demo.environment)
    if not (found := re.search(r"^result (.*)\nseconds (.*)$", done.stdout, re.MULTILINE)):
        raise Failed(f"{' '.join(command)} printed no result")
    return Run(found[1], float(found[2]), done.stderr)


def prepare(demo: Demo, cudarc: Path, scratch: Path) -> list[str]:
    """Builds the program if need be, and returns its command."""
    source = HERE / demo.source
    if demo.package:
        if not importlib.util.find_spec(demo.package):
            raise Untried(f"this Python has no {demo.package}")
        return [sys.executable, str(source)]
    if source.suffix == ".rs":
        if not cudarc.is_file():
            raise Untried(f"there is no {cudarc}: see --cudarc")
        return [str(cudarc.resolve())]
    if not shutil.which("nvcc"):
        raise Untried("there is no nvcc")
    program = str(scratch / source.stem)
    execute(["nvcc", "-O2", "-std=c++17", "-arch=native", str(source), "-lcuda", "-o", program], {})
    return [program]


def count_served(pooled: Run) -> int:
    served = sum(map(int, re.findall(r"(\d+) from the pool", pooled.notes)))
    if served < FEWEST_SERVED:
        raise Failed(f"only {served} allocations came from the pool: {pooled.notes.strip()}")
    return served


def compare(demo: Demo, command: list[str], vmpool: str, rounds: int) -> str:
    # PyTorch keeps its own allocator, since it is the preloaded library that is on trial.
    pooled = [vmpool, "run", "--report", "--", "env", "-u", "VMPOOL_LAUNCH", *command]
    if demo.most is None:
        served = count_served(run(pooled, demo))
        try:
            run(command, demo)
        except Failed as failure:
            if "out of memory" not in str(failure):
                raise
            return f"completes with the pool ({served} allocations), and is out of memory without"
        raise Failed("it also completes without the pool")

    # They take turns at going first, so that a drift of the machine falls on both.
    pairs = []
    for index in range(rounds):
        order = -1 if index % 2 else 1
        pairs.append([run(it, demo) for it in [command, pooled][::order]][::order])
    served = count_served(pairs[0][1])
    results = {it.result for pair in pairs for it in pair}
    if len(results) > 1:
        without, with_pool = (it.result.split("; ") for it in pairs[0])
        changes = [(a, b) for a, b in zip(without, with_pool, strict=False) if a != b]
        raise Failed(f"the results differ: {changes or results}")
    if demo.most == math.inf:
        return f"same result ({served} allocations)"
    before, after = (statistics.median(pair[side].seconds for pair in pairs) for side in (0, 1))
    ratio = after / before
    figures = f"same result, {before:.4f} s without, {after:.4f} s with: {ratio:.3f} times"
    figures += f" ({served} allocations)"
    if ratio > demo.most:
        raise Failed(f"{figures}, where the target is {demo.most}")
    return figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"some of {', '.join(DEMOS)}; by default all")
    add("--vmpool", default="vmpool", help="the command")
    add("--cudarc", type=Path, default=HERE / "cudarc-demo", help="cudarc.rs, as cargo built it")
    add("--rounds", type=int, default=4, help="runs of each kind, whose median counts")
    flags = parser.parse_args()
    if unknown := [name for name in flags.names if name not in DEMOS]:
        parser.error(f"there is no demonstration named {unknown[0]}")
    if flags.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not shutil.which(flags.vmpool):
        parser.error(f"there is no command {flags.vmpool}: see --vmpool")

    # Cores differ in speed, and so does waking a thread on another. The programs inherit this one.
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    verdicts = set()
    with tempfile.TemporaryDirectory() as scratch:
        for name in flags.names or DEMOS:
            try:
                command = prepare(DEMOS[name], flags.cudarc, Path(scratch))
                verdict, text = "ok", compare(DEMOS[name], command, flags.vmpool, flags.rounds)
            except Untried as reason:
                verdict, text = "UNTRIED", str(reason)
            except Failed as reason:
                verdict, text = "FAILED", str(reason)
            print(f"{name:15}{verdict:8}{text}", flush=True)
            verdicts.add(verdict)
    return 1 if "FAILED" in verdicts else 3 if "UNTRIED" in verdicts else 0


if __name__ == "__main__":
    sys.exit(main())
