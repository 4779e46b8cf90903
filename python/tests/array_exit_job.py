"""Exits with an array and a capsule alive, and with a view that goes after Python has ended."""

import ctypes
import sys
from types import SimpleNamespace

from dlpack_consumer import View
from vmpool import GrowableArray
from vmpool._installation import installation
from vmpool._pool import Pool
from vmpool._settings import Settings

installation.frameworks["any"] = SimpleNamespace(current_device=lambda: 0, open_device=id)
installation.pools.append(Pool(0, Settings(host_card=2**30)))


def sized():
    array = GrowableArray(100, "int8")
    array.resize(100)
    return array


sys.last_to_go = [sized(), sized().__dlpack__()]
managed = View(sized(), max_version=(1, 0)).managed
# As the destructor of a C++ static would.
assert ctypes.CDLL(None)["__cxa_atexit"](managed.deleter, ctypes.byref(managed), None) == 0
