"""Puts the pools under PyTorch, through the C++ shim."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from . import _put_off, _shim
from ._extension import Error
from ._pool import Pool


def prepare() -> int:
    devices: int = torch.cuda.device_count() if torch.version.cuda else 0
    if not devices:
        raise Error(f"vmpool needs an NVIDIA GPU, and PyTorch {torch.__version__} finds none")
    if torch.cuda.is_initialized() or _load_shim().vmpool_torch_is_late():
        raise Error(
            "it is too late to install vmpool: PyTorch has already set up its own allocator. "
            "Call vmpool.install before the first CUDA tensor, torch.cuda.set_device or "
            "torch.cuda.current_device."
        )
    return devices


def attach(pools: Sequence[Pool]) -> None:
    handles = (ctypes.c_void_p * len(pools))(*(pool.handle for pool in pools))
    _load_shim().vmpool_torch_attach(handles, ctypes.c_size_t(len(pools)))
    _announce_captures()
    _watch_cache_calls()


def current_device() -> int:
    return int(torch.cuda.current_device())


def open_device(device: int) -> None:
    """PyTorch asks for peer access itself, when it needs it."""


def make_room(device: int) -> None:
    _load_shim().vmpool_torch_make_room(device)


def after_fork() -> None:
    """The shim notices a fork by itself."""


@functools.cache
def _announce_captures() -> None:
    """Lets the shim tell the `empty_cache` before each capture from one of the program's."""
    enter, announce = torch.cuda.graph.__enter__, _load_shim().vmpool_torch_set_entering_capture

    @functools.wraps(enter)
    def announced(graph: object) -> object:
        announce(True)
        try:
            return enter(graph)
        finally:
            announce(False)

    torch.cuda.graph.__enter__ = announced


@functools.cache
def _watch_cache_calls() -> None:
    """PyTorch's public functions look these up at each call, however they were imported."""
    for name in ("_cuda_emptyCache", "_accelerator_emptyCache"):
        if hasattr(torch._C, name):
            setattr(torch._C, name, _with_place(getattr(torch._C, name)))
    _put_off.complete_before(torch._C._cudart, "cudaMemGetInfo")
    _put_off.complete_before(torch._C, "_accelerator_getMemoryInfo")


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
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise Error(f"cannot load the PyTorch shim: {error}") from error
