"""Makes the methods of `cupy.get_default_memory_pool()` answer for vmpool."""

import cupy

from .._extension import retype
from .._pool import GRANULE
from .._put_off import place
from .allocator import Allocator


def take_over(allocator: Allocator) -> None:
    """Changes the class of the pool itself, so that older references to it follow."""
    current_device = cupy.cuda.runtime.getDevice

    def used_and_total(*, peek: bool = False) -> tuple[int, int]:
        """PyTorch's tensors count as neither."""
        device = current_device()
        used, stats = allocator.core.used_bytes(device), allocator.pools[device].stats(peek=peek)
        free = stats.held_bytes - max(stats.live_bytes, used)
        return used, used + max(free, 0)

    class DefaultPool(cupy.cuda.MemoryPool):  # type: ignore[misc]
        __slots__ = ()

        malloc = staticmethod(allocator.core.malloc)

        def used_bytes(self) -> int:
            return allocator.core.used_bytes(current_device())

        def total_bytes(self) -> int:
            return used_and_total()[1]

        def free_bytes(self) -> int:
            used, total = used_and_total()
            return total - used

        def n_free_blocks(self) -> int:
            return -(-self.free_bytes() // GRANULE)

        def free_all_blocks(self, stream: object = None) -> None:
            allocator.callbacks.free_dropped()
            device, (used, total) = current_device(), used_and_total(peek=True)
            # Programs count on cudaFree's wait, for arrays that they have used on other streams.
            allocator.captures.free_unused(device, must_wait=total > used)
            allocator.pools[device].request_trim(place())

        def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
            super().set_limit(size, fraction)
            allocator.apply_limit(current_device())

        def get_limit(self) -> int:
            return allocator.limit(current_device())

    retype(cupy.get_default_memory_pool(), DefaultPool)
