"""The process's pools, and the functions that install and inspect them."""

import atexit
import contextlib
import dataclasses
import importlib
import os
import sys
import threading
from collections.abc import Sequence
from typing import Literal, Protocol, cast

from . import _inherit, _put_off
from ._extension import Error
from ._pool import Pool, Stats
from ._settings import Settings

_NAMES = ("torch", "cupy")


class Framework(Protocol):
    """What the modules `_torch` and `_cupy` each provide."""

    def prepare(self) -> int:
        """Does all that can fail, changes nothing, and returns the number of devices."""

    def attach(self, pools: Sequence[Pool]) -> None:
        """Makes the framework allocate from `pools`, which are in device order."""

    def current_device(self) -> int:
        """The device that the framework would allocate on."""

    def open_device(self, device: int) -> None:
        """Does what the framework would before its own first allocation on `device`."""

    def make_room(self, device: int) -> None:
        """Frees what the framework would before it reported `device` out of memory."""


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
    overflow: int | str | None = None,
) -> None:
    """Makes `frameworks` allocate from one shared pool for each device.

    Call it before they first use the GPU. A later call may add a framework, with the same
    settings or none. Sizes are bytes or a form such as "8GiB", and apply to each device.
    Children that `multiprocessing` starts inherit the installation.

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
        overflow: The most host memory that may make up for what the card or the limit lacks. A
            request takes some only if it would otherwise fail. Kernels reach it far more slowly,
            and it is given back once it is free. CUDA graphs and MemPools do not overflow.

    Raises:
        Error: There is no GPU, a framework already uses its own allocator, or the PyTorch shim
            cannot be built. Nothing was installed.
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
    )
    loaded: dict[str, Framework] = {name: _load(name) for name in frameworks}
    _inherit.take_launcher_settings()
    with _lock:
        if settings == Settings() and (_pools or _settings.is_inherited):
            settings = _settings
        elif _inherit.is_rerunning_main() or (
            _settings.is_child and settings.trace == _settings.trace
        ):
            settings = dataclasses.replace(settings, is_child=True)
        if not _pools or settings == _settings:
            _add(loaded, settings)
        elif _settings.is_inherited and all(pool.is_untouched() for pool in _pools):
            _add(loaded, settings, afresh=True)
        else:
            raise Error("vmpool is already installed with other settings")
        _inherit.bequeath(list(_frameworks), _settings)


def inherit_settings(settings: Settings) -> None:
    """Makes `settings` this process's, unless it has some."""
    global _settings
    with _lock:
        if not _pools and not _settings.is_inherited:
            _settings = dataclasses.replace(settings, is_inherited=True)


def add_inherited(name: str) -> None:
    framework = _load(name)
    with _lock:
        _add({name: framework}, _settings)


def _add(frameworks: dict[str, Framework], settings: Settings, *, afresh: bool = False) -> None:
    """With `afresh`, all frameworks move to new pools, since the present ones are untouched."""
    global _settings
    if afresh:
        added = _frameworks | frameworks
    else:
        added = {name: it for name, it in frameworks.items() if name not in _frameworks}
    counts = {name: framework.prepare() for name, framework in added.items()}
    kept = [] if afresh else _pools
    # CUDA_VISIBLE_DEVICES may have changed since an earlier framework counted.
    if (devices := max(counts.values(), default=0)) > len(kept):
        settings.check_trace(devices)
        _pools[:] = kept + [Pool(device, settings) for device in range(len(kept), devices)]
        _settings = settings
    for name, framework in added.items():
        framework.attach(_pools[: counts[name]])
        _frameworks[name] = framework
        _put_off.watch_process()
    if len(_frameworks) > 1:
        for pool in _pools:
            pool.share()


def stats(device: int | None = None) -> Stats:
    """What the pool of `device`, by default the current one, holds and has handed out."""
    return _pool(device).stats()


def report(device: int | None = None) -> str:
    """A table that accounts for all memory in use on `device`, the pool's and the rest."""
    return _pool(device).report()


def reset_peaks(device: int | None = None) -> None:
    """Starts the peaks in `stats`, and PyTorch's, again from the present figures."""
    _pool(device).reset_peaks()
    if "torch" in _frameworks and (cuda := sys.modules["torch"].cuda).is_initialized():
        cuda.reset_peak_memory_stats(device)


def trim(device: int | None = None) -> None:
    """Gives the cached memory of `device` back to the driver. It is never put off."""
    _pool(device).trim()


def sleep(device: int | None = None, *, keep_contents: bool = True) -> None:
    """Waits for `device`, and gives all of its pool's memory back to the card until `wake`.

    Tensors, arrays and captured graphs keep their addresses. Until `wake` they may be deleted but
    not used, by any thread: a kernel that touches one faults, and that ends the CUDA context.
    Make no new ones meanwhile: most such calls fail, but a compiled graph's pool may not.
    A pool that is asleep stays as it is.

    Args:
        device: By default the current one.
        keep_contents: Keep all values in host memory. Otherwise they are unspecified after `wake`.

    Raises:
        Error: A graph is being captured, or memory is shared with another process.
    """
    _pool(device).sleep(keep_contents=keep_contents)


def wake(device: int | None = None) -> None:
    """Ends a `sleep` of `device`. A pool that is awake stays as it is.

    Raises:
        MemoryError: There is no room for all of it. The pool took none, and sleeps on.
    """
    _pool(device).wake()


def is_asleep(device: int | None = None) -> bool:
    """Whether the pool of `device` must `wake` before it is used."""
    return _pool(device).is_asleep()


def open_device(device: int | None) -> tuple[int, Pool]:
    """The number and the pool of `device`, by default the current one, ready for an array."""
    if dormant := sys.modules.get(f"{__package__}._cupy.dormant"):
        dormant.install_now()
    pool = _pool(device)
    device = _pools.index(pool)
    for framework in list(_frameworks.values()):
        framework.open_device(device)
    return device, pool


def make_room(device: int) -> None:
    for framework in list(_frameworks.values()):
        framework.make_room(device)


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


def _flush_traces() -> None:
    for pool in _pools:
        pool.flush_trace()


def _after_fork() -> None:
    """A fork may use the GPU if its parent has not yet, and then needs a trace of its own."""
    global _lock, _settings
    _lock = threading.Lock()
    _settings = dataclasses.replace(_settings, is_child=True)
    atexit.unregister(_flush_traces)
    if _settings.trace and all(pool.is_untouched() for pool in _pools):
        with contextlib.suppress(Error, ValueError):  # The parent has started the driver.
            _add({}, _settings, afresh=True)


atexit.register(_flush_traces)
os.register_at_fork(after_in_child=_after_fork)
