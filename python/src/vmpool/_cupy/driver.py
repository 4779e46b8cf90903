"""The driver's calls on captures that CuPy does not offer."""

import ctypes
import functools
from ctypes import byref, c_void_p

LEGACY_STREAMS = (0, 1)
INVALIDATED = -1  # The driver gives a capture no id once it has failed.
_ACTIVE = 1
_NO_DESTRUCTOR_SYNC = _MOVE_REFERENCE = 1


def capture_id(stream: int) -> int | None:
    """The capture that `stream` is in, if any."""
    if stream in LEGACY_STREAMS:
        return None
    status, number = ctypes.c_int(), ctypes.c_uint64()
    failure = _driver().cuStreamGetCaptureInfo_v2(
        c_void_p(stream), byref(status), byref(number), None, None, None
    )
    if failure or not status.value:
        return None
    return number.value if status.value == _ACTIVE else INVALIDATED


def call_when_graph_goes(stream: int, argument: int, function: int) -> None:
    """Has the driver call a C function once the graph that `stream` is capturing is destroyed,
    with every executable graph made from it. If the driver refuses, the call never comes."""
    driver, status, graph, owner = _driver(), ctypes.c_int(), c_void_p(), c_void_p()
    failure = driver.cuStreamGetCaptureInfo_v2(
        c_void_p(stream), byref(status), None, byref(graph), None, None
    )
    if failure or status.value != _ACTIVE:
        return
    failure = driver.cuUserObjectCreate(
        byref(owner), c_void_p(argument), c_void_p(function), 1, _NO_DESTRUCTOR_SYNC
    )
    if not failure:
        driver.cuGraphRetainUserObject(graph, owner, 1, _MOVE_REFERENCE)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
