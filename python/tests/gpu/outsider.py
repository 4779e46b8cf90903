"""The card as others see it, through calls that vmpool cannot intercept.

As a program, it answers each line with the card's free bytes, from a context of its own.
"""

import ctypes
import sys
from ctypes import byref, c_size_t, c_uint64, c_void_p

driver = ctypes.CDLL("libcuda.so.1")


def free_bytes():
    free, total = c_size_t(), c_size_t()
    assert driver.cuMemGetInfo_v2(byref(free), byref(total)) == 0
    return free.value


def nvml_free_bytes():
    nvml, card, memory = ctypes.CDLL("libnvidia-ml.so.1"), c_void_p(), (c_uint64 * 3)()
    assert nvml.nvmlInit_v2() == nvml.nvmlDeviceGetHandleByIndex_v2(0, byref(card)) == 0
    assert nvml.nvmlDeviceGetMemoryInfo(card, memory) == 0
    return memory[1]


def can_malloc(size):
    """Allocates as `cudaMalloc` does, and frees again."""
    block = c_uint64()
    return driver.cuMemAlloc_v2(byref(block), c_size_t(size)) == driver.cuMemFree_v2(block) == 0


def open_context():
    context = c_void_p()
    assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(byref(context), 0) == 0
    assert driver.cuCtxSetCurrent(context) == 0


if __name__ == "__main__":
    for _ in sys.stdin:
        open_context()
        print(free_bytes(), flush=True)
