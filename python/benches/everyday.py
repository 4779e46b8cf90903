"""Times code that empties the cache without its author's asking, under each allocator.

cuDNN's search does so after each convolution that it tries, and accelerate for each weight that it
brings from the host. Each run is a new process with the card to itself. The first on a machine also
compiles cuDNN's kernels, which the median of three rounds leaves out.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

# Heavy imports happen once, before the workers are forked, so they must not start CUDA.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import accelerate
import torch
from torchvision.models import resnet50
from transformers import LlamaConfig, LlamaForCausalLM

import vmpool

ALLOCATORS = ("native", "expandable", "vmpool")
STEPS = 10


def searching() -> Callable[[], object]:
    """ResNet-50 in bf16 with `cudnn.benchmark`, on batches of one shape."""
    torch.backends.cudnn.benchmark = True
    model = resnet50().to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    # As in a plain loop, the last step's tensors are alive while the next one's are made.
    images = output = None

    def step() -> object:
        nonlocal images, output
        images = torch.randn(256, 224, 224, 3, device="cuda").permute(0, 3, 1, 2)
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            output = model(images)
            labels = torch.randint(1000, (len(images),), device="cuda")
            loss = torch.nn.functional.cross_entropy(output, labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


@functools.cache
def llama() -> torch.nn.Module:
    """Made before the workers are forked, so that all copy from the same pages of host memory."""
    config = LlamaConfig(
        hidden_size=2048, intermediate_size=8192, num_hidden_layers=6, num_attention_heads=16
    )
    with accelerate.init_empty_weights():
        model = LlamaForCausalLM(config).half()
    model = model.to_empty(device="cpu").eval().requires_grad_(False)
    for weight in model.parameters():
        weight.fill_(0.01)
    return model


def offloaded() -> Callable[[], object]:
    """The forward pass of a 500M Llama whose weights accelerate keeps on the host."""
    model = llama()
    accelerate.cpu_offload(model, torch.device("cuda"))
    tokens = torch.ones(4, 256, dtype=torch.long, device="cuda")
    return lambda: model(tokens).logits[0, 0, 0].item()


PROGRAMS = {program.__name__: program for program in (searching, offloaded)}


def measure(program: str, allocator: str) -> list[float]:
    """Milliseconds for each of the first three steps, and the median of the later ones."""
    if allocator == "vmpool":
        vmpool.install("torch")
    elif allocator == "expandable":
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    step, times = PROGRAMS[program](), []
    for _ in range(STEPS):
        begin = time.perf_counter()
        step()
        times.append((time.perf_counter() - begin) * 1e3)
    return [*times[:3], statistics.median(times[3:])]


def in_a_process(program: str, allocator: str) -> list[float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as worker:
        return worker.submit(measure, program, allocator).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--rounds", type=int, default=3, help="each time is a median of this many")
    args = parser.parse_args()
    torch.set_num_threads(1)  # A process with a pool of threads cannot fork safely.
    llama()
    print(
        "| milliseconds | allocator | step 1 | step 2 | step 3 | later |\n|---|---|--:|--:|--:|--:|"
    )
    for program in args.programs:
        rounds = [[in_a_process(program, it) for it in ALLOCATORS] for _ in range(args.rounds)]
        for allocator, runs in zip(ALLOCATORS, zip(*rounds, strict=True), strict=True):
            cells = [f"{statistics.median(times):.1f}" for times in zip(*runs, strict=True)]
            print(f"| {' | '.join([program, allocator, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
