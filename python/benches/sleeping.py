"""Times the sleep and the wake of a model's weights, and a swap of two models.

The baseline copies the tensors to pinned tensors that it keeps, and back. torch_memory_saver is
measured too if it is installed. Each method has a process of its own.
"""

import argparse
import importlib.util
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

# Heavy imports happen once, before the workers are forked, so they must not start CUDA.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import torch

import vmpool

TENSOR = 64 * 2**20
ROUNDS = 5


class Model(NamedTuple):
    weights: list[torch.Tensor]
    sleep: Callable[[], object]
    wake: Callable[[], object]


def weights(count: int) -> list[torch.Tensor]:
    return [torch.full((TENSOR,), n % 251, dtype=torch.uint8, device="cuda") for n in range(count)]


def pinned(_name: str, count: int) -> Model:
    on_card = weights(count)
    on_host = [torch.empty(TENSOR, dtype=torch.uint8, pin_memory=True) for _ in on_card]

    def copy(to: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
        for target, source in zip(to, sources, strict=True):
            target.copy_(source, non_blocking=True)

    return Model(on_card, lambda: copy(on_host, on_card), lambda: copy(on_card, on_host))


def tagged(name: str, count: int, keep_backup: bool = False) -> Model:
    vmpool.install("torch")
    with vmpool.tag(name):
        return Model(
            weights(count),
            lambda: vmpool.sleep(tag=name, keep_backup=keep_backup),
            lambda: vmpool.wake(tag=name),
        )


def with_saver(name: str, count: int) -> Model:
    from torch_memory_saver import torch_memory_saver as saver

    if name == "first":
        saver.hook_mode = "torch"
    with saver.region(tag=name, enable_cpu_backup=True):
        return Model(weights(count), lambda: saver.pause(name), lambda: saver.resume(name))


METHODS: dict[str, Callable[[str, int], Model]] = {
    "pinned tensors": pinned,
    "vmpool": tagged,
    "vmpool, backup kept": lambda name, count: tagged(name, count, keep_backup=True),
}
if importlib.util.find_spec("torch_memory_saver"):
    METHODS["torch_memory_saver"] = with_saver


def seconds(step: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def measure(method: str, count: int) -> tuple[str, list[float]]:
    """The card's name; the first sleep, and the medians of a later sleep, a wake and a swap."""
    awake, asleep = METHODS[method]("first", count), METHODS[method]("second", count)
    first, sleeps, wakes = seconds(asleep.sleep), [], []
    for _ in range(ROUNDS):
        sleeps.append(seconds(awake.sleep))
        wakes.append(seconds(asleep.wake))
        awake, asleep = asleep, awake
        assert all(it.min() == it.max() == n % 251 for n, it in enumerate(awake.weights))
    swaps = map(sum, zip(sleeps, wakes, strict=True))
    return torch.cuda.get_device_name(), [first, *map(statistics.median, (sleeps, wakes, swaps))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=int, default=12, help="the size of each model")
    count = parser.parse_args().gib * 2**30 // TENSOR
    print("| seconds (over pinned) | first sleep | sleep | wake | swap |\n|---|--:|--:|--:|--:|")
    baseline: list[float] = []
    for method in METHODS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as worker:
            card, times = worker.submit(measure, method, count).result()
        baseline = baseline or times
        cells = (f"{it:.3f} ({it / base:.2f})" for it, base in zip(times, baseline, strict=True))
        print(f"| {method} | {' | '.join(cells)} |", flush=True)
    print(f"\n{card}, PyTorch {torch.__version__}")


if __name__ == "__main__":
    main()
