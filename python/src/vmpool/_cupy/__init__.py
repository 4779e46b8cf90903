"""Puts the pools under CuPy."""

from collections.abc import Sequence

import cupy

from .._extension import Error
from .._pool import Pool
from . import default_pool, lazy, mem_info
from .allocator import Allocator

_allocator: Allocator


def prepare() -> int:
    try:
        devices: int = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise Error(f"vmpool needs an NVIDIA GPU, and CuPy finds none: {error}") from error
    # CuPy reports on the current device alone, and visiting the others would create contexts.
    if cupy.cuda.MemoryPool.total_bytes(cupy.get_default_memory_pool()):
        raise Error(
            "it is too late to install vmpool: CuPy's own pool already holds GPU memory. "
            "Call vmpool.install before the first array is made."
        )
    return devices


def attach(pools: Sequence[Pool]) -> None:
    global _allocator
    _allocator = Allocator(pools)
    default_pool.take_over(_allocator)
    mem_info.watch()
    if not lazy.is_installing():  # By then the program may have set an allocator of its own.
        cupy.cuda.set_allocator(_allocator.core.malloc)


def current_device() -> int:
    return int(cupy.cuda.runtime.getDevice())


def open_device(device: int) -> None:
    with cupy.cuda.Device(device):
        _allocator.prepare_device(device)


def make_room(device: int) -> None:
    with cupy.cuda.Device(device):
        _allocator.make_room(device)


def after_fork() -> None:
    _allocator.after_fork()
