"""Runs the workloads under vmpool and PyTorch's two allocators, and prints a table.

Each run has its own process. The three runs of a workload take turns on the GPU, pass by pass,
so that drift in the machine's speed falls on all alike.
"""

import argparse
import dataclasses
import hashlib
import multiprocessing
import os
import random
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

# Heavy imports happen once, before the workers are forked, so they must not start CUDA.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

import torch

import vmpool
from workloads import MIB, WORKLOADS, Steps

ALLOCATORS = ("default", "expandable", "vmpool")


@dataclasses.dataclass
class Pass:
    """One pass over a workload's steps. The peaks cover the passes before it too."""

    seconds: list[float]
    digest: str
    peak_live: int
    peak_held: int


_steps: Steps = []


def start(workload: str, allocator: str, limit: int | None) -> Pass | None:
    """Sets up this worker and runs its first pass. Returns None if memory runs out."""
    if allocator == "vmpool":
        vmpool.install(*(("torch", "cupy") if workload == "mixed" else ("torch",)), limit=limit)
    else:
        expandable = allocator == "expandable"
        torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{expandable}")
        if limit:
            torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would compile a plan for every length.
    torch.manual_seed(0)
    random.seed(0)
    try:
        _steps.extend(WORKLOADS[workload]())
        first = run_pass()
    except torch.OutOfMemoryError:
        return None
    if allocator != "vmpool":
        assert all(part["is_expandable"] == expandable for part in torch.cuda.memory_snapshot())
    return first


def run_warm_pass() -> Pass:
    """Runs on the same core as the other workers, since cores differ in speed."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-1:])
    return run_pass()


def run_pass() -> Pass:
    seconds, digest = [], hashlib.sha256()
    for step in _steps:
        begin = time.perf_counter()
        result = step().cpu()
        seconds.append(time.perf_counter() - begin)
        digest.update(result.numpy().tobytes())
    stats = torch.cuda.memory_stats()
    held = stats["reserved_bytes.all.peak"]
    if cupy := sys.modules.get("cupy"):
        held += cupy.get_default_memory_pool().total_bytes()
    return Pass(seconds, digest.hexdigest(), stats["requested_bytes.all.peak"], held)


def race(workload: str, passes: int, limit: int | None = None) -> dict[str, list[Pass]]:
    """Returns each allocator's passes, the cold one first, or none if it ran out of memory."""
    with ExitStack() as stack:
        fork = multiprocessing.get_context("fork")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, fork)) for name in ALLOCATORS}
        cold = {name: workers[name].submit(start, workload, name, limit) for name in ALLOCATORS}
        runs = {name: [first] if (first := cold[name].result()) else [] for name in ALLOCATORS}
        for _ in range(passes):
            for name in filter(runs.get, ALLOCATORS):
                runs[name].append(workers[name].submit(run_warm_pass).result())
    return runs


def steady_ms(passes: list[Pass]) -> float:
    """The mean over steps of each step's best warm time."""
    steps = zip(*(warm.seconds for warm in passes[1:]), strict=True)
    return 1000 * statistics.mean(map(min, steps))


def compare(workload: str, passes: int, limit_ratio: float) -> bool:
    """Prints a workload's rows, and returns whether all allocators computed the same."""
    runs = race(workload, passes)
    if not all(runs.values()):
        sys.exit(f"{workload} does not fit on this card three times over")
    # Only vmpool's count of live bytes includes CuPy's, and only its limit binds CuPy.
    live = runs["vmpool"][-1].peak_live
    limited = race(workload, 0, int(live * limit_ratio)) if workload != "mixed" else {}
    for name, run in runs.items():
        held = run[-1].peak_held
        outcome = "" if not limited else "finishes" if limited[name] else "out of memory"
        cells = f"{steady_ms(run):.2f} | {live / MIB:,.0f} | {held / MIB:,.0f} | {held / live:.3f}"
        print(f"| {workload} | {name} | {cells} | {outcome} |", flush=True)
    return len({tuple(each.digest for each in run) for run in runs.values()}) == 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; default all")
    parser.add_argument("--passes", type=int, default=4, help="timed passes after the cold one")
    parser.add_argument("--limit-ratio", type=float, default=1.02, help="limit over peak live")
    args = parser.parse_args()
    if args.passes < 1 or args.limit_ratio <= 0 or set(args.workloads) - set(WORKLOADS):
        parser.error("expected known workloads, at least one pass and a positive ratio")
    columns = "workload | allocator | ms a step | peak live MiB | peak held MiB | held / live"
    print(f"| {columns} | limit {args.limit_ratio} x live |\n{'|---' * 7}|", flush=True)
    names = args.workloads or WORKLOADS
    differing = [name for name in names if not compare(name, args.passes, args.limit_ratio)]
    if differing:
        sys.exit(f"results differ between allocators: {', '.join(differing)}")
    print("\nEvery step gave the same bits under all three allocators.")


if __name__ == "__main__":
    main()
