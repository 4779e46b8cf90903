"""Trains on a card that ballast leaves nearly full, under each allocator, and prints tables.

Each allocator has its own process. Before its turn, the ballast changes so that what it holds and
what is free add up to a ratio of peak live. The epoch after a trim is one turn. In warm epochs a
turn is one step, so that the host's drift falls on all alike.

A second table is of epochs that empty the cache at every step. For those each allocator has the
card to itself, with the ballast in its own process, as no call is put off beside another process.
"""

import argparse
import dataclasses
import functools
import gc
import multiprocessing
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

# Heavy imports happen once, before the workers are forked, so they must not start CUDA.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import torch

import trainer
import vmpool
from ballast import Ballast
from trainer import ALLOCATORS, Batch, StepFailed
from trainings import TRAININGS

STEPS = 10
# The driver clears released memory in the background, and new mappings wait for that.
CLEARING_SECONDS = 0.15
EMPTYING = ["`empty_cache` at every step", "its second epoch", "a real trim at every step"]

Epoch = list[Batch]


@dataclasses.dataclass
class Row:
    """One allocator's epochs, up to the one that failed."""

    seconds: list[float] = dataclasses.field(default_factory=list)
    failure: str = ""
    held_over_live: float = 0.0


def draw_epoch(seed: int, scale: float) -> Epoch:
    """Loads from 0.6 to 1 times `scale`, in a random order."""
    seeded = random.Random(seed)
    loads = [scale * (1 - 0.4 * step / (STEPS - 1)) for step in range(STEPS)]
    return [Batch(load, seeded.getrandbits(32)) for load in seeded.sample(loads, STEPS)]


_ballast = functools.cache(Ballast)


def leave(room: int | None) -> None:
    """Runs in a worker, since a process that has started CUDA cannot fork more."""
    _ballast().leave(room)


@dataclasses.dataclass
class Race:
    """The processes that train one model, and the one that holds the ballast."""

    workers: dict[str, ProcessPoolExecutor]
    ballast: ProcessPoolExecutor

    def run(self, epochs: list[Epoch], room: int | None) -> dict[str, Row]:
        """Trains from an empty cache, with `room` bytes of the card for each allocator."""
        for emptied in [worker.submit(trainer.empty) for worker in self.workers.values()]:
            emptied.result()
        rows = {name: Row() for name in self.workers}
        for index, epoch in enumerate(epochs):
            seconds = {name: 0.0 for name, row in rows.items() if not row.failure}
            for turn in [[batch] for batch in epoch] if index else [epoch]:
                for name in random.sample(list(seconds), len(seconds)):
                    self.make_room(name, room)
                    time.sleep(0 if index else CLEARING_SECONDS)
                    try:
                        seconds[name] += self.workers[name].submit(trainer.train, turn).result()
                    except StepFailed as failure:
                        rows[name].failure = str(failure)
                        del seconds[name]
            for name, total in seconds.items():
                rows[name].seconds.append(total)
        for name, row in rows.items():
            live, held = self.workers[name].submit(trainer.peaks).result()
            row.held_over_live = held / live
        return rows

    def make_room(self, name: str, room: int | None) -> None:
        held = self.workers[name].submit(trainer.held).result()
        self.ballast.submit(leave, None if room is None else max(0, room - held)).result()


def median_row(rounds: list[Row]) -> Row:
    """Each epoch's median, or the first round that failed."""
    if failed := [row for row in rounds if row.failure]:
        return failed[0]
    epochs = zip(*(row.seconds for row in rounds), strict=True)
    held = max(row.held_over_live for row in rounds)
    return Row([statistics.median(times) for times in epochs], held_over_live=held)


def print_rows(model: str, card: str, rows: dict[str, Row], columns: int) -> None:
    baseline = rows.get("expandable", Row()).seconds
    for name, row in rows.items():
        cells = [f"{seconds:.3f}" for seconds in row.seconds]
        if name != "expandable":
            for index, (own, other) in enumerate(zip(row.seconds, baseline, strict=False)):
                cells[index] += f" (**{own / other:.3f}**)"
        cells = [*cells, row.failure, *[""] * columns][:columns]
        held = "" if row.failure else f"{row.held_over_live:.3f}"
        print_row([model, card, name, *cells, held])


def card_name(ratio: float) -> str:
    return f"{ratio:g}" if ratio else "no ballast"


def compare(model: str, args: argparse.Namespace) -> None:
    epochs = [draw_epoch(index if args.fresh else 0, args.scale) for index in range(args.epochs)]
    batches = list(dict.fromkeys(batch for epoch in epochs for batch in epoch))
    with ExitStack() as stack:
        workers = {name: stack.enter_context(process()) for name in args.allocators}
        ballast = stack.enter_context(process())
        opened = ballast.submit(leave, None)
        starts = [workers[name].submit(trainer.start, model, name, batches) for name in workers]
        live = max(start.result() for start in starts)
        opened.result()
        race, label = Race(workers, ballast), f"{model}, {live / 2**30:.1f} GiB"
        for ratio in args.ratios:
            rounds = [race.run(epochs, int(ratio * live) or None) for _ in range(args.rounds)]
            rows = {name: median_row([rows[name] for rows in rounds]) for name in workers}
            print_rows(label, card_name(ratio), rows, args.epochs)


def time_emptying(model: str, allocator: str, args: argparse.Namespace) -> dict[float, list[float]]:
    """Runs alone on the card. For each ratio, the seconds of the epochs in `EMPTYING`."""
    epoch = draw_epoch(0, args.scale)
    live = trainer.start(model, allocator, epoch)
    trim = torch.cuda.empty_cache if allocator == "expandable" else vmpool.trim

    def loop(call: Callable[[], None], epochs: int, ratio: float) -> list[float]:
        trainer.empty()
        leave(int(ratio * live) - trainer.held() if ratio else None)
        time.sleep(CLEARING_SECONDS)
        times = [trainer.train(epoch, call) for _ in range(epochs)]
        trainer.held()  # Once a figure has been read, vmpool judges the loop's calls anew.
        return times

    def medians(ratio: float) -> list[float]:
        rounds = [
            loop(torch.cuda.empty_cache, 2, ratio) + loop(trim, 1, ratio)
            for _ in range(args.rounds)
        ]
        return [statistics.median(times) for times in zip(*rounds, strict=True)]

    return {ratio: medians(ratio) for ratio in args.ratios}


def compare_emptying(model: str, args: argparse.Namespace) -> None:
    times = {}
    for name in args.allocators:
        with process() as worker:
            times[name] = worker.submit(time_emptying, model, name, args).result()
    for ratio in args.ratios:
        for name, rows in times.items():
            cells = [f"{seconds:.3f}" for seconds in rows[ratio]]
            if name != "expandable" and "expandable" in times:
                pairs = zip(rows[ratio], times["expandable"][ratio], strict=True)
                cells = [f"{own:.3f} (**{own / other:.3f}**)" for own, other in pairs]
            print_row([model, card_name(ratio), name, *cells])


def print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=TRAININGS, default=list(TRAININGS))
    add("--allocators", nargs="+", choices=ALLOCATORS, default=["expandable", "vmpool"])
    ratios = [0, 1.05]
    add("--ratios", nargs="*", type=float, default=ratios, help="over peak live; 0 is no ballast")
    add("--epochs", type=int, default=3, help="epochs at each ratio, the first after a trim")
    add("--rounds", type=int, default=3, help="each time is the median of this many")
    add("--fresh", action="store_true", help="give each of those epochs shapes of its own")
    add("--scale", type=float, default=1.0, help="multiplies every batch's size")
    emptying = "also time epochs that empty the cache at every step"
    add("--emptying", action=argparse.BooleanOptionalAction, default=True, help=emptying)
    args = parser.parse_args()
    if min(args.epochs, args.rounds, args.scale) <= 0 or any(0 != it < 1 for it in args.ratios):
        parser.error("expected positive numbers, and ratios that are 0 or at least 1")
    return args


def main() -> None:
    args = parse_arguments()
    epochs = ["after a trim", *(f"epoch {index + 1}" for index in range(1, args.epochs))]
    tables = [(compare, ["model, peak live", "card / live", "allocator", *epochs, "held / live"])]
    if args.emptying:
        tables.append((compare_emptying, ["model", "card / live", "allocator", *EMPTYING]))
    print(f"Seconds for {STEPS} steps, and in brackets over those of expandable segments.")
    gc.freeze()  # Or each worker's first full collection copies all that it inherited.
    incomplete = []
    for fill, columns in tables:
        print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)
        for model in args.models:
            try:
                fill(model, args)
            except (StepFailed, MemoryError, RuntimeError) as error:
                incomplete.append(f"{model}: {error}")
    if incomplete:
        sys.exit("the tables are incomplete:\n" + "\n".join(incomplete))


if __name__ == "__main__":
    main()
