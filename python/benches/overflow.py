"""Trains through a batch that the card is too small for, and prints a table.

Each run has its own process and the same batches. The first has the whole card, and gives the
losses to match and the long batch's peak. For the others, ballast leaves that peak over a ratio.
"""

import argparse
import dataclasses
import gc
import multiprocessing
import os
import random
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

# Heavy imports happen once, before the workers are forked, so they must not start CUDA.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

import torch

import vmpool
from ballast import Ballast
from trainer import Batch
from trainings import TRAININGS

STEPS = 10
USUAL_LOAD = 0.6
# Only the pool's memory overflows, so the driver and the libraries need a little of their own.
HEADROOM = 64 * 2**20
MOST_SLOWDOWN = 1.02


@dataclasses.dataclass
class Run:
    """Rounds of the usual batches, the long one, and the usual ones again, as far as it got."""

    losses: list[float] = dataclasses.field(default_factory=list)
    rounds: list[list[float]] = dataclasses.field(default_factory=list)
    peak_live: int = 0
    peak_overflow: int = 0
    failure: str = ""

    @property
    def seconds(self) -> list[float]:
        """Each step's median over the rounds, since one step's time moves by a tenth."""
        return [statistics.median(times) for times in zip(*self.rounds, strict=True)]

    def slowdown(self) -> float:
        """The steps after the long one, over the same steps before it."""
        return sum(self.seconds[STEPS + 1 :]) / sum(self.seconds[:STEPS])


def train(args: argparse.Namespace, room: int | None, overflow: int = 0) -> Run:
    """Runs in a process of its own. With no `overflow` it uses PyTorch's allocator."""
    if overflow:
        vmpool.install("torch", overflow=overflow, headroom=HEADROOM)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would compile a plan for every length.
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.manual_seed(0)
    step, run = TRAININGS[args.model](), Run()

    def take(batch: Batch) -> float:
        torch.cuda.manual_seed(batch.seed)
        return step(batch.load, random.Random(batch.seed)).item()

    def timed(batch: Batch) -> float:
        begin = time.perf_counter()
        run.losses.append(take(batch))
        return time.perf_counter() - begin

    usual = [Batch(USUAL_LOAD * args.scale, seed) for seed in range(STEPS)]
    long = Batch(args.scale, STEPS)
    for batch in [*usual, long]:  # Kernels are loaded into the card's memory at their first use.
        take(batch)
    gc.collect()
    gc.freeze()  # A full collection would take as long as a step.
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    Ballast().leave(room and max(0, room - torch.cuda.memory_reserved()))
    try:
        for batch in 2 * usual:  # The cache fills again, and settles.
            take(batch)
        for _ in range(args.rounds):
            run.rounds.append([timed(batch) for batch in [*usual, long, *usual]])
    except RuntimeError as error:
        # On a full card, cuBLAS and the driver can also run out, each with its own error.
        print(f"{type(error).__name__}: {error}"[:400], file=sys.stderr)
        run.failure = "out of memory" if "out of memory" in str(error) else "failed"
    run.peak_live = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    run.peak_overflow = vmpool.stats().peak_overflow_bytes if overflow else 0
    return run


def in_new_process(args: argparse.Namespace, room: int | None, overflow: int = 0) -> Run:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(train, args, room, overflow).result()


def print_row(name: str, run: Run, expected: Run) -> None:
    cells = [run.failure, "", "", "", ""]
    if not run.failure:
        cells = [
            "the same" if run.losses == expected.losses else "**other**",
            f"{statistics.mean(run.seconds[:STEPS]):.3f}",
            f"{run.seconds[STEPS]:.3f}",
            f"{run.slowdown():.3f}",
            f"{run.peak_overflow / 2**20:,.0f}",
        ]
    print(f"| {' | '.join([name, *cells])} |", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", choices=TRAININGS, default="t5")
    add("--ratio", type=float, default=1.1, help="the long batch's peak live over the card")
    add("--scale", type=float, default=1.0, help="multiplies every batch's size")
    add("--rounds", type=int, default=15, help="each time is the median of this many")
    args = parser.parse_args()
    if min(args.scale, args.rounds) <= 0 or args.ratio <= 1:
        parser.error("expected positive numbers, and a ratio above 1")
    return args


def main() -> None:
    args = parse_arguments()
    expected = in_new_process(args, None)
    if expected.failure:
        sys.exit("the long batch must fit the whole card: lower --scale")
    live = expected.peak_live
    room = int(live / args.ratio)
    print(f"{args.model}: {live / 2**30:.1f} GiB live at most, on {room / 2**30:.1f} GiB.\n")
    columns = ["run", "losses", "usual step, s", "long step, s", "after / before", "overflow, MiB"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    print_row("PyTorch, no ballast", expected, expected)
    print_row("PyTorch", native := in_new_process(args, room), expected)
    print_row("vmpool with overflow", ours := in_new_process(args, room, live), expected)
    if not native.failure:
        sys.exit("PyTorch's allocator finished, so the card was not too small")
    if ours.failure or ours.losses != expected.losses:
        sys.exit("vmpool did not finish with the same losses")
    if ours.slowdown() > MOST_SLOWDOWN:
        sys.exit(f"the steps after the long one took over {MOST_SLOWDOWN} times as long")


if __name__ == "__main__":
    main()
