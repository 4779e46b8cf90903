"""Times the sending of a model's weights to another process, under each allocator.

The parts are the sender's pickling, the receiver's opening of all tensors, and its dropping them.
"""

import argparse
import os
import pickle
import time
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler

# Heavy imports happen once, before the workers are forked, so they must not start CUDA.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import torch
import torch.multiprocessing

import vmpool

ALLOCATORS = ("native", "expandable", "vmpool")
TENSOR = 64 * 2**20
ROUNDS = ("first", "second")


def start(allocator: str) -> None:
    if allocator == "vmpool":
        vmpool.install("torch")
    elif allocator == "expandable":
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    torch.ones(1, device="cuda").item()


def receive(allocator: str, sender: Connection) -> None:
    start(allocator)
    for _ in ROUNDS:
        message = sender.recv_bytes()
        began = time.perf_counter()
        tensors = pickle.loads(message)
        opened = time.perf_counter()
        assert tensors[-1][-1].item() == 1
        checked = time.perf_counter()
        del tensors
        sender.send((opened - began, time.perf_counter() - checked))


def send(allocator: str, receiver: Connection, count: int) -> None:
    start(allocator)
    tensors = [torch.ones(TENSOR, dtype=torch.uint8, device="cuda") for _ in range(count)]
    torch.cuda.synchronize()
    for name in ROUNDS:
        began = time.perf_counter()
        message = ForkingPickler.dumps(tensors)
        pickled = time.perf_counter() - began
        receiver.send_bytes(message)
        cells = " | ".join(f"{it:.3f}" for it in (pickled, *receiver.recv()))
        print(f"| {allocator}, {name} time | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=int, default=12, help="the size of the weights")
    count = parser.parse_args().gib * 2**30 // TENSOR
    fork = torch.multiprocessing.get_context("fork")
    print("| seconds | pickle | open | drop |\n|---|--:|--:|--:|", flush=True)
    for allocator in ALLOCATORS:
        one, other = fork.Pipe()
        sender = fork.Process(target=send, args=(allocator, one, count))
        receiver = fork.Process(target=receive, args=(allocator, other), daemon=True)
        receiver.start()
        other.close()
        sender.start()
        sender.join()
        receiver.kill()


if __name__ == "__main__":
    main()
