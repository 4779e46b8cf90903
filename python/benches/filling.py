"""Trains on a card that ballast leaves nearly full, under each allocator, and prints a table.

Each allocator has its own process. Before its turn, the ballast changes so that what it holds and
what is free add up to a ratio of peak live. The epoch after `empty_cache` is one turn. In warm
epochs a turn is one step, so that the host's drift falls on all alike.
"""

import argparse
import dataclasses
import functools
import gc
import multiprocessing
import os
import random
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

# Heavy imports happen once, before the workers are forked, so they must not start CUDA.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import trainer
from ballast import Ballast
from trainer import ALLOCATORS, Batch, StepFailed
from trainings import TRAININGS

STEPS = 10
# The driver clears released memory in the background, and new mappings wait for that.
CLEARING_SECONDS = 0.15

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
    """Runs in a process of its own, since one that has started CUDA cannot fork workers."""
    _ballast().leave(room)


@dataclasses.dataclass
class Race:
    """The processes that train one model, and the one that holds the ballast."""

    workers: dict[str, ProcessPoolExecutor]
    ballast: ProcessPoolExecutor

    def run(self, epochs: list[Epoch], room: int | None, emptying: bool = False) -> dict[str, Row]:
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
                        taken = self.workers[name].submit(trainer.train, turn, emptying)
                        seconds[name] += taken.result()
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


def print_rows(model: str, card: str, rows: dict[str, Row], columns: int) -> None:
    baseline = rows.get("expandable", Row()).seconds
    for name, row in rows.items():
        cells = [f"{seconds:.3f}" for seconds in row.seconds]
        if name != "expandable":
            for index, (own, other) in enumerate(zip(row.seconds, baseline, strict=False)):
                cells[index] += f" (**{own / other:.3f}**)"
        cells = [*cells, row.failure, *[""] * columns][:columns]
        held = "" if row.failure else f"{row.held_over_live:.3f}"
        print(f"| {' | '.join([model, card, name, *cells, held])} |", flush=True)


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
            rows = race.run(epochs, int(ratio * live) or None)
            print_rows(label, f"{ratio:g}" if ratio else "no ballast", rows, args.epochs)
        if args.emptying:
            rows = race.run(epochs[:1], None, emptying=True)
            print_rows(label, "no ballast, emptied at every step", rows, args.epochs)


def process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=TRAININGS, default=list(TRAININGS))
    add("--allocators", nargs="+", choices=ALLOCATORS, default=ALLOCATORS)
    ratios = [0, 1.2, 1.05, 1.02]
    add("--ratios", nargs="*", type=float, default=ratios, help="over peak live; 0 is no ballast")
    add("--epochs", type=int, default=3, help="epochs at each ratio, the first after empty_cache")
    add("--fresh", action="store_true", help="give each of those epochs shapes of its own")
    add("--scale", type=float, default=1.0, help="multiplies every batch's size")
    emptying = "also time an epoch that calls empty_cache at every step"
    add("--emptying", action=argparse.BooleanOptionalAction, default=True, help=emptying)
    args = parser.parse_args()
    if min(args.epochs, args.scale) <= 0 or any(ratio and ratio < 1 for ratio in args.ratios):
        parser.error("expected positive numbers, and ratios that are 0 or at least 1")
    return args


def main() -> None:
    args = parse_arguments()
    epochs = ["after empty_cache", *(f"epoch {index + 1}" for index in range(1, args.epochs))]
    columns = ["model, peak live", "card / live", "allocator", *epochs, "held / live"]
    print(f"Seconds for {STEPS} steps, and in brackets over those of expandable segments.\n")
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)
    gc.freeze()  # Or each worker's first full collection copies all that it inherited.
    incomplete = []
    for model in args.models:
        begin = time.monotonic()
        try:
            compare(model, args)
        except (StepFailed, MemoryError, RuntimeError) as error:
            incomplete.append(f"{model}: {error}")
        print(f"{model} took {time.monotonic() - begin:.0f} s", file=sys.stderr)
    if incomplete:
        sys.exit("the table is incomplete:\n" + "\n".join(incomplete))


if __name__ == "__main__":
    main()
