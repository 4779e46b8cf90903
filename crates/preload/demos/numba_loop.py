"""A Numba kernel that fills a new array in each round."""

import numpy as np
from demo import measure
from numba import cuda


@cuda.jit
def fill(values, factor):  # noqa: ANN001, ANN201
    index = cuda.grid(1)
    if index < values.size:
        values[index] = index * factor


def one_pass() -> int:
    total = 0
    for step in range(1600):
        blocks = 1024 * (step % 16 + 1)
        values = cuda.device_array(256 * blocks, np.int64)
        fill[blocks, 256](values, step)
        total += int(values[values.size - 1])
    return total


measure(one_pass)
