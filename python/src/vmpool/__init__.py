"""One GPU memory pool for each device, under PyTorch, CuPy or both.

    import vmpool
    vmpool.install("torch")

Neither framework is imported until `install` names it.
"""

from ._install import install, report, reset_peaks, stats, trim
from ._native import Error, Stats

__all__ = ["Error", "Stats", "install", "report", "reset_peaks", "stats", "trim"]
