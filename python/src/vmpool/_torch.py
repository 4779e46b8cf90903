"""Puts the pools under PyTorch, through the C++ shim."""

import atexit
import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from . import _put_off, _sending, _shim
from ._extension import Error, swap_tag
from ._framework import NoGpuError
from ._pool import Pool


def prepare() -> str | None:
    """It counts no devices: that may start the driver, which fixes them and breaks later forks."""
    if not (torch.version.cuda and _has_driver()):
        raise NoGpuError(f"vmpool needs an NVIDIA GPU, and PyTorch {torch.__version__} finds none")
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1":
        return "PYTORCH_NO_CUDA_MEMORY_CACHING is set"  # The shim looks again as CUDA starts.
    if "torch_memory_saver" in os.environ.get("LD_PRELOAD", ""):
        return "torch_memory_saver is in LD_PRELOAD, and can pause only memory from cudaMalloc"
    if torch.cuda.is_initialized() or _load_shim().vmpool_torch_is_late():
        raise Error(
            "it is too late to install vmpool: PyTorch has already set up its own allocator. "
            "Call vmpool.install before the first CUDA tensor, torch.cuda.set_device or "
            "torch.cuda.current_device."
        )
    return None


def attach(pools: Sequence[Pool]) -> None:
    handles = (ctypes.c_void_p * len(pools))(*(pool.handle for pool in pools))
    _load_shim().vmpool_torch_attach(handles, ctypes.c_size_t(len(pools)))
    if any(pool.may_overflow for pool in pools):
        _load_shim().vmpool_torch_watch_workspaces()
    _inform_shim()


def under_tag() -> contextlib.AbstractContextManager[object]:
    """Autograd's own threads have no tag, so a backward pass stays on this one."""
    _spare_shared_memory()
    context: contextlib.AbstractContextManager[object]
    context = torch.autograd.set_multithreading_enabled(False)
    return context


def device_count() -> int:
    return int(torch.cuda.device_count())


def current_device() -> int:
    return int(torch.cuda.current_device())


def open_device(device: int) -> None:
    """PyTorch asks for peer access itself, when it needs it."""


def make_room(device: int) -> None:
    _load_shim().vmpool_torch_make_room(device)


def after_fork() -> None:
    """The shim notices a fork by itself."""


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")  # Loading it does not start it.
    except OSError:
        return False
    return True


@functools.cache
def _inform_shim() -> None:
    """Tells the shim what only Python knows.

    PyTorch's public functions look those in `torch._C` up at each call, however they were imported.
    """
    shim = _load_shim()
    atexit.register(shim.vmpool_torch_begin_exit)
    _sending.mark_sent_tensors()
    _announce(torch.cuda.graph, "__enter__", shim.vmpool_torch_set_entering_capture)
    _announce(torch._C, "_cuda_memorySnapshot", shim.vmpool_torch_set_python_snapshot)
    for name in ("_cuda_emptyCache", "_accelerator_emptyCache"):
        if hasattr(torch._C, name):
            setattr(torch._C, name, _with_place(getattr(torch._C, name)))
    _put_off.complete_before(torch._C._cudart, "cudaMemGetInfo")
    _put_off.complete_before(torch._C, "_accelerator_getMemoryInfo")


@functools.cache
def _spare_shared_memory() -> None:
    """PyTorch makes some memory at first need and then uses it for all work, so that must never
    sleep with a tag: cuBLAS's workspaces, and the generator's state for graphs."""
    _load_shim().vmpool_torch_watch_workspaces()
    begin = torch.cuda.CUDAGraph.capture_begin

    @functools.wraps(begin)
    def with_no_tag(*arguments: object, **keywords: object) -> None:
        before = swap_tag(None)
        try:
            begin(*arguments, **keywords)
        finally:
            swap_tag(before)

    torch.cuda.CUDAGraph.capture_begin = with_no_tag


def _announce(owner: object, name: str, set_inside: Callable[[bool], None]) -> None:
    """Makes a function tell the shim when a thread enters and leaves it."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def announced(*arguments: object) -> object:
        set_inside(True)
        try:
            return function(*arguments)
        finally:
            set_inside(False)

    setattr(owner, name, announced)


def _with_place(empty_cache: Callable[[], None]) -> Callable[[], None]:
    """Tells the shim where the call comes from, which allows it to be put off."""
    set_place = _load_shim().vmpool_torch_set_place
    set_place.argtypes, set_place.restype = [ctypes.c_uint64], None

    @functools.wraps(empty_cache)
    def placed() -> None:
        try:
            set_place(_put_off.place())
            empty_cache()
        finally:
            set_place(0)

    return placed


@functools.cache
def _load_shim() -> ctypes.CDLL:
    path = _shim.build(
        Path(torch.__file__).parent,
        f"{torch.__version__} {torch.version.git_version}",
        cxx11_abi=torch.compiled_with_cxx11_abi(),
    )
    return _shim.load(path)
