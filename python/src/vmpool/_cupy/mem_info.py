"""Makes CuPy complete any trim that was put off before it reads the card's free memory."""

import ctypes
import functools
import gc

import cupy

from .._put_off import complete_before, completing


@functools.cache
def watch() -> None:
    complete_before(cupy.cuda.runtime, "memGetInfo")
    # This one calls the runtime from compiled code.
    device = cupy.cuda.Device
    _set_on_compiled_class(device, "mem_info", property(completing(device.mem_info.__get__)))


def _set_on_compiled_class(owner: type, name: str, value: object) -> None:
    """Such a class refuses `setattr`, and shows its dictionary only through a proxy."""
    (attributes,) = gc.get_referents(vars(owner))
    attributes[name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
