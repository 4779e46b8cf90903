"""One GPU memory pool for each device, under PyTorch, CuPy or both.

    import vmpool
    vmpool.install("torch")

Neither framework is imported until `install` names it.
"""

from ._api import install, is_asleep, report, reset_peaks, sleep, stats, trim, wake
from ._array import GrowableArray
from ._extension import Error
from ._pool import Stats

__all__ = [
    "Error",
    "GrowableArray",
    "Stats",
    "install",
    "is_asleep",
    "report",
    "reset_peaks",
    "sleep",
    "stats",
    "trim",
    "wake",
]
