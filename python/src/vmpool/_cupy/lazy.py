"""Puts installation off until CuPy first needs its pool.

Installing starts the driver, which `import cupy` does not. After that a program could no longer
choose its devices with CUDA_VISIBLE_DEVICES, or fork children that use them.
"""

import contextlib
import threading
from collections.abc import Callable

import cupy

from .._extension import retype
from . import patch

_local = threading.local()


def is_installing() -> bool:
    """Whether this thread is carrying out an installation that was put off."""
    return getattr(_local, "is_installing", False)


def install_now() -> None:
    """Carries out an installation that has been put off, if there is one."""
    _ = cupy.get_default_memory_pool().malloc


def install_at_first_use(install: Callable[[], bool]) -> None:
    """`install` says whether it succeeded, and may be called again."""
    pool = cupy.get_default_memory_pool()
    methods = [(cupy.cuda.stream._BaseStream, "begin_capture"), (cupy.cuda.MemoryHook, "__enter__")]

    class OwnPool(cupy.cuda.MemoryPool):  # type: ignore[misc]
        __slots__ = ()

    class LazyPool(cupy.cuda.MemoryPool):  # type: ignore[misc]
        __slots__ = ()

        def __getattribute__(self, name: str) -> object:
            if name.startswith("_"):
                return super().__getattribute__(name)
            try_install()
            return getattr(self, name)

    def try_install() -> None:
        _local.is_installing = True
        try:
            is_installed = install()
        finally:
            _local.is_installing = False
        if not is_installed:
            retype(pool, OwnPool)
            for method in methods:
                patch.unwrap(*method)

    def first_malloc(size: int) -> object:
        malloc = pool.malloc
        if cupy.cuda.get_allocator() is first_malloc:
            with contextlib.suppress(ValueError):  # It is refused inside `using_allocator`.
                cupy.cuda.set_allocator(malloc)
        return malloc(size)

    def install_before(owner: type, name: str) -> None:
        def wrapper(_: object, *arguments: object, **keywords: object) -> object:
            try_install()
            return getattr(owner, name)(*arguments, **keywords)

        patch.wrap(owner, name, wrapper)

    if cupy.cuda.get_allocator() == pool.malloc:
        cupy.cuda.set_allocator(first_malloc)
    retype(pool, LazyPool)
    for method in methods:
        install_before(*method)
