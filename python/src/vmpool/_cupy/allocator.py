"""The slow path of the compiled allocator: limits, running out of memory, hooks and captures."""

import functools
import gc
import threading
from collections.abc import Sequence

import cupy

from .._extension import Block, CupyAllocator
from .._pool import Pool
from .callbacks import Callbacks
from .captures import Captures
from .hooks import Hooks


class Allocator:
    def __init__(self, pools: Sequence[Pool]) -> None:
        self.pools = pools
        self.core = CupyAllocator(cupy.cuda, pools, self)
        self._lock = threading.RLock()  # The garbage collector may free an array under it.
        self.captures = Captures(pools, self._update_watching)
        self.callbacks = Callbacks(self._update_watching)
        self._hooks = Hooks(self._update_watching)
        self._update_watching()

    def prepare_device(self, device: int) -> None:
        """Runs before the first array of `device`, which is the current one."""
        # CuPy's kernels read other devices' arrays, and its own peer switch misses mapped memory.
        for peer in range(len(self.pools)):
            if peer != device:
                self.pools[device].allow_peer(peer)
        self.apply_limit(device)

    def apply_limit(self, device: int) -> None:
        """Enforces the limit that CuPy's own pool has noted for `device`, the current one."""
        limit = _noted_limit()
        self.core.set_limit(device, limit)
        self.pools[device].limit_unless_shared(limit)

    def limit(self, device: int) -> int:
        """The most that arrays may take of `device`, the current one, or zero for no limit."""
        limits = (_noted_limit(), self.pools[device].stats(peek=True).limit_bytes)
        return min(filter(None, limits), default=0)

    def make_room(self, device: int) -> None:
        """Frees garbage, and the memory of deleted graphs on `device`, the current one."""
        gc.collect()
        self.callbacks.free_dropped()
        self.captures.free_unused(device)

    def out_of_memory(self, device: int, size: int) -> MemoryError:
        live = self.pools[device].stats().live_bytes
        error: MemoryError = cupy.cuda.memory.OutOfMemoryError(size, live, self.limit(device))
        return error

    def watch_malloc(self, size: int) -> object:
        """Takes the place of the compiled `malloc` while a hook, capture or callback is active."""
        self.callbacks.free_dropped()
        self._update_watching()
        device = cupy.cuda.runtime.getDevice()
        take = functools.partial(self.captures.allocate, self.core.take, device)
        return self._hooks.around_malloc(take, size, device, self.pools[device])

    def watch_free(self, memory: cupy.cuda.BaseMemory, size: int, holder: list[Block]) -> None:
        """Likewise for a free, which happens as `holder` is cleared, unless the block is kept."""
        self.callbacks.free_dropped()
        self.callbacks.keep_if_inside(holder[0])
        self._update_watching()
        if size:
            self.captures.keep_if_older(holder[0])
            self._hooks.around_free(holder.clear, memory, size)

    def after_fork(self) -> None:
        self._lock = threading.RLock()  # Another thread may have held it.
        self.captures.forget_after_fork()

    def _update_watching(self) -> None:
        """Watching starts with any of these, and stops at the first call after the last."""
        with self._lock:
            self.core.set_watching(
                self.captures.is_any_open()
                or self._hooks.is_any_entered()
                or self.callbacks.is_busy()
            )


def _noted_limit() -> int:
    """CuPy's own pool reads CUPY_GPU_MEMORY_LIMIT, and keeps what `set_limit` was given."""
    return int(cupy.cuda.MemoryPool.get_limit(cupy.get_default_memory_pool()))
