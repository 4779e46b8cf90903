"""Libraries that start on a card which the pool has filled. The argument names a case."""

import contextlib
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import torch
import torch.multiprocessing

import vmpool

MIB = 2**20


def empty(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def start_libraries():
    """cuBLAS, cuDNN, cuFFT and cuSOLVER."""
    square = torch.eye(256, device="cuda")
    torch.nn.functional.conv2d((square @ square)[None, None], square[None, None, :3, :3])
    torch.fft.fft(square)
    assert torch.equal(torch.linalg.cholesky(square), square)


def after_an_error():
    vmpool.install("torch")
    tensors = [empty(torch.cuda.mem_get_info()[0] - 4096 * MIB)]
    with contextlib.suppress(torch.OutOfMemoryError):
        while True:
            tensors.append(empty(23 * MIB))
    tensors.clear()
    start_libraries()


def with_overflow():
    vmpool.install("torch", overflow="2GiB")
    spike = empty(torch.cuda.mem_get_info()[0] + 256 * MIB)
    assert vmpool.stats().overflow_bytes > 0
    start_libraries()
    del spike
    vmpool.trim()
    assert vmpool.stats().overflow_bytes == 0


def receiver_without_vmpool():
    vmpool.install("torch")
    tensor = empty(MIB)
    receiver = [sys.executable, "-c", "import pickle, sys; pickle.load(sys.stdin.buffer)"]
    result = subprocess.run(
        receiver, input=bytes(ForkingPickler.dumps(tensor)), capture_output=True
    )
    assert b"python -m vmpool" in result.stderr, result.stderr


if __name__ == "__main__":
    globals()[sys.argv[1]]()
