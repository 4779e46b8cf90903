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
            """The bytes of CuPy's arrays, each rounded up to 512."""
            return allocator.core.used_bytes(current_device())

        def total_bytes(self) -> int:
            """The sum of `used_bytes` and `free_bytes`, which leaves out PyTorch's tensors."""
            return used_and_total()[1]

        def free_bytes(self) -> int:
            """The bytes that the pool holds and no framework uses."""
            used, total = used_and_total()
            return total - used

        def n_free_blocks(self) -> int:
            """`free_bytes` in granules of 2 MiB, rounded up."""
            return -(-self.free_bytes() // GRANULE)

        def free_all_blocks(self, stream: object = None) -> None:
            """Waits for the device and trims the whole pool, whatever `stream` is.

            A needless trim is put off, as `vmpool.trim` describes, but the wait is not.
            """
            allocator.callbacks.free_dropped()
            device, (used, total) = current_device(), used_and_total(peek=True)
            # Programs count on cudaFree's wait, for arrays that they have used on other streams.
            allocator.captures.free_unused(device, must_wait=total > used)
            allocator.pools[device].request_trim(place())

        def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
            """Bounds `used_bytes`, as CUPY_GPU_MEMORY_LIMIT does.

            Unless PyTorch shares the pool, the limit also bounds what the pool holds, rounded up
            to granules of 2 MiB.
            """
            super().set_limit(size, fraction)
            allocator.apply_limit(current_device())

        def get_limit(self) -> int:
            """The lower of CuPy's limit and the pool's own."""
            return allocator.limit(current_device())

    retype(cupy.get_default_memory_pool(), DefaultPool)
