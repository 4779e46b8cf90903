"""Python's part in putting off a needless `empty_cache`.

The pool judges each call by its place, which is the Python stack that makes it. A trim that it has
put off must be completed before anything that could notice that the memory is still held.

No function here names `torch`, so `torch.compile` leaves their frames alone.
"""

import functools
import os
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from types import FrameType

from ._extension import complete_trims
from ._startup._vmpool_import_hook import when_imported


def place() -> int:
    """A hash of the caller's whole Python stack. It is positive, and fits 64 bits."""
    calls = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        calls.append((id(frame.f_code), frame.f_lasti))
        frame = frame.f_back
    return hash(tuple(calls)) % 2**63 + 1


def completing(function: Callable[..., object]) -> Callable[..., object]:
    """`function`, made to complete all trims first."""

    @functools.wraps(function)
    def wrapper(*arguments: object, **keywords: object) -> object:
        complete_trims()
        return function(*arguments, **keywords)

    return wrapper


def complete_before(owner: object, name: str) -> None:
    """Wraps a function of a module or a class, if this release of it has one by that name."""
    if (function := getattr(owner, name, None)) is not None:
        wrapper = completing(function)
        if isinstance(owner, type(sys)):
            wrapper.__module__ = owner.__name__  # Pickle looks for it there.
        setattr(owner, name, wrapper)


@functools.cache
def watch_process() -> None:
    """Completes all trims before an NVML reading, or a child that `os.fork` does not make."""
    for name in ("system", "posix_spawn", "posix_spawnp"):
        complete_before(os, name)
    complete_before(subprocess.Popen, "__init__")
    complete_before(BaseProcess, "start")  # Its spawn and forkserver use none of those.
    when_imported(["pynvml"], _watch_nvml)


def _watch_nvml(name: str) -> None:
    """Each of pynvml's functions looks its symbol up anew, however the program has imported it."""
    module = sys.modules.get(f"{name}.nvml", sys.modules[name])
    look_up = getattr(module, "_nvmlGetFunctionPointer", None)
    if look_up is None:
        return

    @functools.wraps(look_up)
    def wrapper(symbol: str) -> object:
        if "GetMemoryInfo" in symbol or "RunningProcess" in symbol:
            complete_trims()
        return look_up(symbol)

    vars(module)["_nvmlGetFunctionPointer"] = wrapper
