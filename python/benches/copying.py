"""Times a large `copy_` in memory that small tensors have used, under vmpool and natively.

Small tensors leave vmpool's memory in single granules, which is the driver's slowest case for a
copy. Each allocator has a process of its own, and they run one after the other.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

# Heavy imports happen once, before the workers are forked, so they must not start CUDA.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import torch

import vmpool

SMALL = 3 * 2**20
COPIES = 21


def empty(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def measure(allocator: str, size: int) -> tuple[str, float]:
    """The card's name, and the median milliseconds from the call of `copy_` to its end."""
    if allocator == "vmpool":
        vmpool.install("torch")
    small = [empty(SMALL) for _ in range(2 * size // SMALL + 1)]
    del small
    source, target = empty(size), empty(size)
    times = []
    for _ in range(COPIES):
        torch.cuda.synchronize()
        start = time.perf_counter()
        target.copy_(source)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return torch.cuda.get_device_name(), statistics.median(times) * 1e3


def in_a_process(allocator: str, size: int) -> tuple[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as worker:
        return worker.submit(measure, allocator, size).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=int, default=16, help="the size of the copy")
    gib = parser.parse_args().gib
    card, native = in_a_process("native", gib * 2**30)
    _, ours = in_a_process("vmpool", gib * 2**30)
    print(f"{card}, PyTorch {torch.__version__}\n")
    print("| milliseconds | native | vmpool | vmpool / native |\n|---|--:|--:|--:|")
    print(f"| `copy_` of {gib} GiB | {native:.2f} | {ours:.2f} | {ours / native:.3f} |")


if __name__ == "__main__":
    main()
