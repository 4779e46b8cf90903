"""What the Python demonstrations share. Each prints the two lines that compare.py reads."""

import time
from collections.abc import Callable


def measure(one_pass: Callable[[], object]) -> None:
    """Runs it six times, and prints its last result and its shortest time."""
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        result = one_pass()
        seconds.append(time.perf_counter() - start)
    print(f"result {result!r}\nseconds {min(seconds):.6f}")
