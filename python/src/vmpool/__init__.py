"""One GPU memory pool for each device, under PyTorch, CuPy or both.

    import vmpool
    vmpool.install("torch")

Neither framework is imported until `install` names it.
"""

from ._api import install, report, reset_peaks, stats, trim
from ._array import GrowableArray
from ._extension import Error, __version__
from ._pool import Stats, TagStats
from ._sleep import is_asleep, sleep, tag, wake

__all__ = [
    "Error",
    "GrowableArray",
    "Stats",
    "TagStats",
    "__version__",
    "install",
    "is_asleep",
    "report",
    "reset_peaks",
    "sleep",
    "stats",
    "tag",
    "trim",
    "wake",
]
