"""The package's public functions that install the pools and look after them."""

import os
import sys
from typing import Literal

from . import _inherit
from ._framework import Framework
from ._installation import installation, load_framework
from ._pool import Stats
from ._settings import Settings

_NAMES = ("torch", "cupy")


def install(
    *frameworks: Literal["torch", "cupy"],
    limit: int | str | None = None,
    headroom: int | str | None = None,
    max_chunk: int | str | None = None,
    trace: str | os.PathLike[str] | None = None,
    compact: bool = False,
    overflow: int | str | None = None,
    share: bool = False,
) -> None:
    """Makes `frameworks` allocate from one shared pool for each device.

    Call it before they first use the GPU. A later call may add a framework, with the same
    settings or none. Sizes are bytes or a form such as "8GiB", and apply to each device.
    Children that `multiprocessing` starts inherit the installation. A framework that needs memory
    from `cudaMalloc` keeps its own allocator, and a line on standard error says why.

    A pool first touches its device when it allocates. Installing under PyTorch does not start the
    driver, so the program can still set CUDA_VISIBLE_DEVICES, or fork children that use the GPU.

    Args:
        frameworks: "torch", "cupy" or both.
        limit: The most memory that a pool may hold.
        headroom: Memory to leave free on the card, for other libraries and processes.
        max_chunk: The largest piece of physical memory that a pool asks the driver for.
        trace: A file that records every allocation, free and trim, for `vmpool replay`.
            "{device}" and "{rank}" in it stand for the device's number and the RANK variable.
            With several ranks, it must contain "{rank}".
        compact: Keep large chunks, and compact when a request would otherwise fail. The first
            steps are faster. But compaction unmaps live addresses for a moment, so during any
            allocation no other thread, device or process may queue or run work on the pool's
            memory. Autograd's thread is fine; NCCL and threads that prefetch to the GPU are not.
            Nor is memory that is registered with a network card. Compaction cannot run during a
            graph capture.
        overflow: The most host memory that may make up for what the card or the limit lacks. A
            request takes some only if it would otherwise fail. Kernels reach it far more slowly,
            and it is given back once it is free. CUDA graphs and MemPools do not overflow.
            Unless `headroom` is set, 512 MiB of the card are left for other libraries. PyTorch
            counts overflow as allocated, but not as reserved. A workspace that cuBLAS needs
            meanwhile comes from the driver, so that it does not stay in host memory.
        share: When the card is full, get the idle cache of this user's other pools that share.
            They get this one's in turn, and it may not get that memory back.

    Raises:
        Error: There is no driver, a framework already uses its own allocator, or the PyTorch
            shim cannot be built. Nothing was installed.
    """
    if not frameworks or any(name not in _NAMES for name in frameworks):
        raise ValueError(f'install takes "torch", "cupy" or both, not {frameworks!r}')
    settings = Settings.parse(
        limit=limit,
        headroom=headroom,
        max_chunk=max_chunk,
        trace=trace,
        compact=compact,
        overflow=overflow,
        share=share,
    )
    loaded: dict[str, Framework] = {name: load_framework(name) for name in frameworks}
    _inherit.take_launcher_settings()
    installation.install(loaded, settings)
    _inherit.pass_to_children()


def stats(device: int | None = None) -> Stats:
    """What the pool of `device`, by default the current one, holds and has handed out.

    PyTorch's own figures go on working under vmpool, with these differences:

    - The bytes in `torch.cuda.memory_stats` include CuPy's arrays. Free memory counts as
      `large_pool`, and `inactive_split_bytes` is what `empty_cache` could not give back at the
      time of the reading.
    - Each tensor counts as a `segment`. The counts `inactive_split`, `oversize_*`, `num_device_*`
      and `num_sync_all_streams` are 0.
    - In a snapshot, each tensor is a segment, and all free memory is one segment at address 0.
      A free that waits for `record_stream` shows as complete.
    """
    return installation.pool(device).stats()


def report(device: int | None = None) -> str:
    """A table that accounts for all memory in use on `device`, the pool's and the rest, with a
    line for each tag."""
    return installation.pool(device).report()


def reset_peaks(device: int | None = None) -> None:
    """Starts the peaks in `stats`, and PyTorch's, again from the present figures."""
    installation.pool(device).reset_peaks()
    if "torch" in installation.frameworks and (cuda := sys.modules["torch"].cuda).is_initialized():
        cuda.reset_peak_memory_stats(device)


def trim(device: int | None = None) -> None:
    """Gives the cached memory of `device` back to the driver at once.

    Use this to hand memory to another library or process. A trim is never put off, and neither is
    a call of `empty_cache` from C++, such as the one after cuDNN's search.

    Python's calls of `empty_cache` and `free_all_blocks` may be put off. They are judged by their
    place, which is the whole Python call stack. A call is put off only if all of this holds:

    - After each of the last two calls from its place that released memory, the pool took at least
      half of that memory again within five seconds, with no pause of half a second.
    - In that time no other library in the process allocated from the driver, and the program read
      no memory figure.
    - NVML lists no other process on the card. No call is put off without NVML, under MPS, on a
      card that drives a display, or with a driver older than CUDA 12.2.

    A call that is put off does not wait for the GPU. Its memory is given back:

    - before a figure is read: PyTorch's `mem_get_info`, `get_memory_info`, snapshots, and
      `memory_stats` with all that reads it, such as `memory_allocated`; CuPy's `free_bytes`,
      `total_bytes`, `n_free_blocks`, `memGetInfo` and `mem_info`, and any allocation under a
      memory hook; pynvml's figures; and `vmpool.stats` and `vmpool.report`
    - before a call from a place that has not proved needless, a `trim` or a `sleep`
    - before a request to a MemPool's own allocator, or the start of a graph capture
    - before `os.fork`, `os.system`, `os.posix_spawn`, `subprocess` or `multiprocessing` starts
      a child
    - under the launcher, before `cudaMemGetInfo`, or when the driver refuses an allocation
    - within about 25 ms of another process's arrival on the card, or another library's allocation
    - after half a second with no allocation, once the GPU has finished with the cache
    - after five seconds of allocations that use less than half of the cache

    Giving it back waits up to five seconds for the work that has used the cache since. If the GPU
    is further behind, the memory goes back once the GPU has caught up.

    So a loop that measures or hands over memory at every step is never put off. If a loop begins to
    hand over later, its first plain `cudaMalloc` finds the cache still held, and later calls are
    real again. An `empty_cache` on a line of its own has its own place, and so avoids that.

    The first `empty_cache` or `free_all_blocks` starts NVML and a thread, and takes 2 MiB of pinned
    host memory for each device.
    """
    installation.pool(device).trim()
