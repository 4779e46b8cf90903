"""Calls CuPy's memory hooks as its own pool does."""

import threading
from collections.abc import Callable
from typing import Any

import cupy

from .._pool import Pool
from . import patch

_ALIGNMENT = 512


class Hooks:
    def __init__(self, on_enter: Callable[[], None]) -> None:
        self._on_enter = on_enter
        # CuPy keeps a table of hooks for each thread, and shows a thread only its own.
        self._tables: dict[int, dict[str, Any]] = {threading.get_ident(): _table()}
        patch.wrap(cupy.cuda.MemoryHook, "__enter__", self._enter)

    def is_any_entered(self) -> bool:
        return any(list(self._tables.values()))

    def around_malloc(
        self, take: Callable[[int], Any], size: int, device: int, pool: Pool
    ) -> object:
        hooks = list(_table().values())
        if not hooks:
            return take(size)
        request = {"device_id": device, "size": size, "mem_size": size + -size % _ALIGNMENT}
        for hook in hooks:
            hook.malloc_preprocess(**request)
        held, address, identity = pool.stats().held_bytes, 0, 0
        try:
            pointer = take(size)
            address, identity = pointer.ptr, id(pointer.mem)
            # Whether the pool goes to the driver is known only afterwards.
            if (growth := pool.stats().held_bytes - held) > 0:
                for hook in hooks:
                    hook.alloc_preprocess(device_id=device, mem_size=growth)
                for hook in hooks:
                    hook.alloc_postprocess(device_id=device, mem_size=growth, mem_ptr=address)
            return pointer
        finally:
            for hook in hooks:
                hook.malloc_postprocess(**request, mem_ptr=address, pmem_id=identity)

    def around_free(
        self, free: Callable[[], None], memory: cupy.cuda.BaseMemory, size: int
    ) -> None:
        hooks = list(_table().values())
        block = {
            "device_id": memory.device_id,
            "mem_size": size,
            "mem_ptr": memory.ptr,
            "pmem_id": id(memory),
        }
        for hook in hooks:
            hook.free_preprocess(**block)
        free()
        for hook in hooks:
            hook.free_postprocess(**block)

    def _enter(self, enter: Callable[[object], object], hook: object) -> object:
        entered = enter(hook)
        self._tables[threading.get_ident()] = _table()
        self._on_enter()
        return entered


def _table() -> dict[str, Any]:
    table: dict[str, Any] = cupy.cuda.memory_hook.get_memory_hooks()
    return table
