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

    Args:
        frameworks: "torch", "cupy" or both.
        limit: The most memory that a pool may hold.
        headroom: Memory to leave free on the card, for other libraries and processes.
        max_chunk: The largest piece of physical memory that a pool asks the driver for.
        trace: A file that records every allocation and free, for `vmpool replay`. "{device}"
            and "{rank}" in it stand for the device's number and the RANK variable.
        compact: Keep large chunks, and compact when a request would otherwise fail. The first
            steps are faster. But compaction unmaps live addresses for a moment, so during any
            allocation no other thread, device or process may queue or run work on the pool's
            memory. Autograd's thread is fine; NCCL and threads that prefetch to the GPU are not.
            Nor is memory that is registered with a network card. Compaction cannot run during a
            graph capture.
        overflow: The most host memory that may make up for what the card or the limit lacks. A
            request takes some only if it would otherwise fail. Kernels reach it far more slowly,
            and it is given back once it is free. CUDA graphs and MemPools do not overflow.
            Unless `headroom` is set, 512 MiB of the card are left for other libraries.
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
    """What the pool of `device`, by default the current one, holds and has handed out."""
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
    """Gives the cached memory of `device` back to the driver. It is never put off."""
    installation.pool(device).trim()
