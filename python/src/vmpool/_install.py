"""The process's pools, and the functions that install and inspect them."""

import atexit
import importlib
import os
import threading
from collections.abc import Sequence
from typing import Literal, Protocol, cast

from ._native import Error, Pool, Stats
from ._settings import Settings, parse_size

_NAMES = ("torch", "cupy")


class Framework(Protocol):
    """What the modules `_torch` and `_cupy` each provide."""

    def prepare(self) -> int:
        """Does all that can fail, changes nothing, and returns the number of devices."""

    def attach(self, pools: Sequence[Pool]) -> None:
        """Makes the framework allocate from `pools`, which are in device order."""

    def current_device(self) -> int:
        """The device that the framework would allocate on."""


_lock = threading.Lock()
_frameworks: dict[str, Framework] = {}
_pools: list[Pool] = []
_settings = Settings()


def install(
    *frameworks: Literal["torch", "cupy"],
    limit: int | str | None = None,
    headroom: int | str | None = None,
    max_chunk: int | str | None = None,
    trace: str | os.PathLike[str] | None = None,
    compact: bool = False,
) -> None:
    """Makes `frameworks` allocate from one shared pool for each device.

    Call it before they first use the GPU. A later call may add a framework, with the same
    settings or none. Sizes are bytes or a form such as "8GiB", and apply to each device.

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
            Compaction cannot run during a graph capture.

    Raises:
        Error: There is no GPU, a framework already uses its own allocator, or the PyTorch shim
            cannot be built. Nothing was installed.
    """
    global _settings
    if not frameworks or any(name not in _NAMES for name in frameworks):
        raise ValueError(f'install takes "torch", "cupy" or both, not {frameworks!r}')
    if not isinstance(compact, bool):
        raise TypeError(f"compact must be True or False, not {compact!r}")
    settings = Settings(
        limit=parse_size("limit", limit),
        headroom=parse_size("headroom", headroom, least=0),
        max_chunk=parse_size("max_chunk", max_chunk),
        trace=None if trace is None else os.path.abspath(trace),
        compact=compact,
    )
    with _lock:
        if _pools and settings not in (_settings, Settings()):
            raise Error("vmpool is already installed with other settings")
        added = {name: _load(name) for name in frameworks if name not in _frameworks}
        counts = [framework.prepare() for framework in added.values()]
        if not _pools:
            settings.check_trace(max(counts))
            _pools.extend([Pool(device, settings) for device in range(max(counts))])
            _settings = settings
            atexit.register(_flush_traces, os.getpid())
        for name, framework in added.items():
            framework.attach(_pools)
            _frameworks[name] = framework


def stats(device: int | None = None) -> Stats:
    """What the pool of `device`, by default the current one, holds and has handed out."""
    return _pool(device).stats()


def report(device: int | None = None) -> str:
    """A table that accounts for all memory in use on `device`, the pool's and the rest."""
    return _pool(device).report()


def reset_peaks(device: int | None = None) -> None:
    """Starts the peaks in `stats` again from the present figures."""
    _pool(device).reset_peaks()


def trim(device: int | None = None) -> None:
    """Gives the cached memory of `device` back to the driver."""
    _pool(device).trim()


def _load(name: str) -> Framework:
    try:
        return cast(Framework, importlib.import_module(f"._{name}", __package__))
    except ImportError as error:
        raise Error(f"cannot install vmpool under {name}: {error}") from error


def _pool(device: int | None) -> Pool:
    if not _frameworks:
        raise Error("vmpool is not installed: call vmpool.install first")
    if device is None:
        device = next(iter(_frameworks.values())).current_device()
    if not 0 <= device < len(_pools):
        raise ValueError(f"there is no device {device}: the last is {len(_pools) - 1}")
    return _pools[device]


def _flush_traces(owner: int) -> None:
    if os.getpid() == owner:
        for pool in _pools:
            pool.flush_trace()
