"""Tells a process that receives a CUDA tensor what it lacks, if it does not use vmpool.

PyTorch's own allocator would fail an internal assertion on the pool's handle.
"""

import functools
import sys
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler

from ._extension import Error

_Reduced = tuple[Callable[..., object], tuple[object, ...]]

# A version, a kind and a ticket: see shim/sharing.h.
_HANDLE_LENGTH, _HANDLE_START = 66, b"\x01v"


def mark_sent_tensors() -> None:
    """Makes the tensors that `multiprocessing` pickles go through `receive`."""
    reducers = vars(ForkingPickler)["_extra_reducers"]
    for kind, reduce in list(reducers.items()):
        if getattr(reduce, "__name__", None) == "reduce_tensor":
            ForkingPickler.register(kind, functools.partial(_marked, reduce))


def _marked(reduce: Callable[[object], _Reduced], tensor: object) -> _Reduced:
    rebuild, arguments = reduce(tensor)
    is_ours = any(map(_is_our_handle, arguments))
    return (receive, (rebuild, *arguments)) if is_ours else (rebuild, arguments)


def receive(rebuild: Callable[..., object], *arguments: object) -> object:
    if sys.modules["torch"].cuda.get_allocator_backend() != "vmpool":
        raise Error(
            "this CUDA tensor comes from a process that uses vmpool, and so must this one: start "
            'it with `python -m vmpool`, or call vmpool.install("torch") before it uses the GPU'
        )
    return rebuild(*arguments)


def _is_our_handle(it: object) -> bool:
    return isinstance(it, bytes) and len(it) == _HANDLE_LENGTH and it.startswith(_HANDLE_START)
