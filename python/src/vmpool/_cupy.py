"""Puts the pools under CuPy."""

import functools
import gc
from collections.abc import Sequence

import cupy

from ._native import Block, Error, Pool


def prepare() -> int:
    try:
        devices: int = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise Error(f"vmpool needs an NVIDIA GPU, and CuPy finds none: {error}") from error
    # CuPy reports on the current device alone, and visiting the others would create contexts.
    if cupy.get_default_memory_pool().total_bytes():
        raise Error(
            "it is too late to install vmpool: CuPy's own pool already holds GPU memory. "
            "Call vmpool.install before the first array is made."
        )
    return devices


def attach(pools: Sequence[Pool]) -> None:
    cupy.cuda.set_allocator(functools.partial(_allocate, pools))


def current_device() -> int:
    return int(cupy.cuda.runtime.getDevice())


def _allocate(pools: Sequence[Pool], size: int) -> "cupy.cuda.MemoryPointer":
    device = current_device()
    block = _block(pools[device], size, cupy.cuda.get_current_stream(device))
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(block.address, size, block, device), 0)


def _block(pool: Pool, size: int, stream: "cupy.cuda.Stream") -> Block:
    try:
        return pool.alloc(size, stream.ptr, stream)
    except MemoryError:
        gc.collect()  # Arrays in reference cycles may hold what is missing.
    try:
        return pool.alloc(size, stream.ptr, stream)
    except MemoryError as error:
        stats = pool.stats()
        limit = stats.limit_bytes or 0
        raise cupy.cuda.memory.OutOfMemoryError(size, stats.live_bytes, limit) from error
