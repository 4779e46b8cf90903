"""Fills the card with memory taken straight from the driver."""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

GRANULE = 2 * 2**20
# Small pieces let the ballast shrink a little without giving much back, which the driver clears.
PIECE = 64 * GRANULE
OUT_OF_MEMORY = 2


class Ballast:
    """Memory of the first GPU that nothing uses. It goes with the process."""

    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._pieces: list[c_uint64] = []
        context = c_void_p()
        _check(self._driver.cuInit(0))
        _check(self._driver.cuDevicePrimaryCtxRetain(byref(context), c_int(0)))
        _check(self._driver.cuCtxSetCurrent(context))

    def leave(self, room: int | None) -> None:
        """Grows or shrinks until the card has `room` bytes free. None gives everything back."""
        while self._pieces and (room is None or self._free() < room):
            _check(self._driver.cuMemFree_v2(self._pieces.pop()))
        if room is None:
            return
        if self._free() < room:
            raise MemoryError(f"the card cannot have {room:,} bytes free, even with no ballast")
        while (excess := self._free() - room) >= GRANULE:
            piece, size = c_uint64(), min(PIECE, excess - excess % GRANULE)
            status = self._driver.cuMemAlloc_v2(byref(piece), c_size_t(size))
            if status == OUT_OF_MEMORY:  # The driver keeps its last few granules from everyone.
                return
            _check(status)
            self._pieces.append(piece)

    def _free(self) -> int:
        free, total = c_size_t(), c_size_t()
        _check(self._driver.cuMemGetInfo_v2(byref(free), byref(total)))
        return free.value


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"the CUDA driver failed with {status}")
