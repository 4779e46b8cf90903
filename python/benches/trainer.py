"""What a worker process of `filling.py` does: it trains one model under one allocator."""

import dataclasses
import gc
import random
import sys
import time
from collections.abc import Callable

import torch

import vmpool
from trainings import TRAININGS, Step

ALLOCATORS = ("expandable", "vmpool", "compact")


@dataclasses.dataclass(frozen=True)
class Batch:
    """The same batch has the same shape and contents in every process."""

    load: float
    seed: int


class StepFailed(Exception):
    """The message is short enough for a table."""


_step: Step


def start(model: str, allocator: str, batches: list[Batch]) -> int:
    """Builds the model and loads the kernels that `batches` need. Returns their peak live bytes."""
    global _step
    if allocator == "expandable":
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    else:
        vmpool.install("torch", compact=allocator == "compact")
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would compile a plan for every length.
    torch.manual_seed(0)
    _step = TRAININGS[model]()
    train(batches[:1])  # The optimiser makes its state at the end of the first step.
    torch.cuda.reset_peak_memory_stats()
    train(batches)
    if allocator == "expandable":
        assert all(part["is_expandable"] for part in torch.cuda.memory_snapshot())
    gc.collect()
    gc.freeze()  # A full collection would take as long as a step.
    return peaks()[0]


def train(batches: list[Batch], after_step: Callable[[], None] = lambda: None) -> float:
    """Returns the seconds taken. Each step waits for the GPU, as a loop that logs its loss does."""
    begin = time.perf_counter()
    for batch in batches:
        torch.cuda.manual_seed(batch.seed)
        try:
            _step(batch.load, random.Random(batch.seed)).item()
        except RuntimeError as error:
            # On a full card, cuBLAS and the driver can also run out, each with its own error.
            print(f"{type(error).__name__}: {error}"[:400], file=sys.stderr)
            outcome = "out of memory" if "out of memory" in str(error) else "failed"
            break
        after_step()
    else:
        return time.perf_counter() - begin
    # Raised out here, so that no traceback keeps the step's tensors alive.
    raise StepFailed(outcome)


def empty() -> None:
    """Gives the cache back and starts the peaks again."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def held() -> int:
    return torch.cuda.memory_reserved()


def peaks() -> tuple[int, int]:
    """The most bytes live, and the most held."""
    stats = torch.cuda.memory_stats()
    return stats["requested_bytes.all.peak"], stats["reserved_bytes.all.peak"]
