"""What vmpool needs of a framework."""

from collections.abc import Sequence
from typing import Protocol

from ._extension import Error
from ._pool import Pool


class NoGpuError(Error):
    """The framework could not use a GPU, with vmpool or without."""


class Framework(Protocol):
    """What the modules `_torch` and `_cupy` each provide."""

    def prepare(self) -> str | None:
        """Does all that can fail, and changes nothing. Returns why the framework must keep its own
        allocator, if it must."""

    def attach(self, pools: Sequence[Pool]) -> None:
        """Makes the framework allocate from `pools`: one for each device that there could be."""

    def device_count(self) -> int:
        """How many devices there are. Asking may start the driver."""

    def current_device(self) -> int:
        """The device that the framework would allocate on."""

    def open_device(self, device: int) -> None:
        """Does what the framework would before its own first allocation on `device`."""

    def make_room(self, device: int) -> None:
        """Frees what the framework would before it reported `device` out of memory."""

    def after_fork(self) -> None:
        """Runs in a forked child, and resets what belongs to the parent's threads."""
