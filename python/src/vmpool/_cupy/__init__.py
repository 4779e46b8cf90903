"""Puts the pools under CuPy."""

import itertools
from collections.abc import Sequence

import cupy

from .._extension import Error
from .._framework import NoGpuError
from .._pool import Pool
from . import default_pool, lazy, mem_info
from .allocator import Allocator

_allocator: Allocator


def prepare() -> str | None:
    try:
        devices = device_count()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise NoGpuError(f"vmpool needs an NVIDIA GPU, and CuPy finds none: {error}") from error
    for device, peer in itertools.permutations(range(devices), 2):
        if not cupy.cuda.runtime.deviceCanAccessPeer(device, peer):
            return (
                f"device {device} cannot reach device {peer}, so CuPy could not copy mapped memory "
                "between them. Hide one with CUDA_VISIBLE_DEVICES"
            )
    # CuPy reports on the current device alone, and visiting the others would create contexts.
    if cupy.cuda.MemoryPool.total_bytes(cupy.get_default_memory_pool()):
        raise Error(
            "it is too late to install vmpool: CuPy's own pool already holds GPU memory. "
            "Call vmpool.install before the first array is made."
        )
    return None


def attach(pools: Sequence[Pool]) -> None:
    global _allocator
    _allocator = Allocator(pools[: device_count()])
    default_pool.take_over(_allocator)
    mem_info.watch()
    if not lazy.is_installing():  # By then the program may have set an allocator of its own.
        cupy.cuda.set_allocator(_allocator.core.malloc)


def device_count() -> int:
    return int(cupy.cuda.runtime.getDeviceCount())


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
