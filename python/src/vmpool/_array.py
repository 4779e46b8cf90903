"""An array that grows at a fixed address, for PyTorch and CuPy to view."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NoReturn

from . import _dlpack
from ._installation import installation
from ._vector import Vector


class GrowableArray:
    """An array on the GPU that grows along its first axis, with no copy and at one address.

        keys = vmpool.GrowableArray(131_072, "float16", row_shape=(8, 128))
        keys.resize(100)
        view = torch.from_dlpack(keys)  # or cupy.from_dlpack

    It starts empty. A view has the rows that were there when it was taken, stays valid as the
    array grows, and keeps the memory alive.

    Take a view on each stream that uses the array. That stream then waits, on the GPU, for the
    array's other streams, and again whenever the capacity grows. The memory is not reused until all
    of them are done with it. A view's `record_stream` delays the reuse too, but makes no stream
    wait. `__dlpack__(stream=-1)` leaves all ordering to the caller.

    The streams must outlive the array and its views. PyTorch's own always do, and the array keeps
    CuPy's alive. Each stream adds a wait to every later view, so reuse a few.

    Take views and reserve memory before a graph capture. Taking a view raises `Error` while the
    current stream captures, and growing the capacity does while any of the array's streams does.
    Both raise it while any blocking stream captures, and CuPy's streams are blocking by default.
    A graph does not keep the array alive, so keep a view for as long as the graph may run.

    Args:
        max_len: The most rows that it can have. It takes addresses for all of them now, and
            memory from the device's pool as it grows, 2 MiB at least.
        dtype: A name such as "bfloat16", or a type of PyTorch, CuPy or NumPy.
        row_shape: The shape of one row. By default a row is one element.
        device: By default the current one.

    Raises:
        Error: `install` has not been called.
        MemoryError: There are not enough addresses for `max_len` rows.
    """

    __module__ = "vmpool"

    def __init__(
        self,
        max_len: int,
        dtype: object,
        *,
        row_shape: Sequence[int] = (),
        device: int | None = None,
    ) -> None:
        self._max_len = _integer("max_len", max_len, least=1)
        self._dtype = _dlpack.dtype_name(dtype)
        if not isinstance(row_shape, Sequence):
            raise TypeError(f"row_shape must be a sequence of integers, not {row_shape!r}")
        self._row_shape = tuple(_integer("each of row_shape", it, least=1) for it in row_shape)
        _, bits = _dlpack.DTYPES[self._dtype]
        self._row_bytes = math.prod(self._row_shape) * bits // 8
        if (max_size := self._max_len * self._row_bytes) >= 2**63:
            raise ValueError(f"max_len rows must take under 2**63 bytes, not {max_size}")
        device, pool = installation.open_device(
            None if device is None else _integer("device", device)
        )
        make_room = functools.partial(installation.make_room, device)
        self._vector = Vector(pool, device, max_size, make_room)

    def __len__(self) -> int:
        return self._vector.size // self._row_bytes

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of rows, and then the shape of one."""
        return (len(self), *self._row_shape)

    @property
    def capacity(self) -> int:
        """How many rows it has memory for."""
        return self._vector.capacity // self._row_bytes

    def resize(self, length: int) -> None:
        """Sets the number of rows. New ones have unspecified values. A failure leaves the rows.

        Raises:
            BufferError: That is fewer rows, and a view is alive.
            MemoryError: The pool has no room.
            ValueError: That is more than `max_len`.
        """
        self._vector.resize(self._bytes("length", length))

    def reserve(self, capacity: int) -> None:
        """Takes memory for `capacity` rows in all. It fails as a `resize` to that many would."""
        self._vector.reserve(self._bytes("capacity", capacity))

    def shrink_to_fit(self) -> None:
        """Gives the pool as much of the memory past the last row as it can.

        Raises:
            BufferError: A view is alive.
        """
        self._vector.shrink_to_fit()

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """A capsule that views the present rows, as the array API standard has it.

        Unless it is -1, `stream` waits for the array's other streams, and must outlive the array
        and its views. CuPy's current stream is kept alive for that long.

        Raises:
            BufferError: `dl_device` or `copy` asks for a copy.
            Error: `stream` must wait, but a graph capture forbids it or the pool is asleep.
        """
        handle, is_versioned = _dlpack.stream_handle(stream), _dlpack.is_versioned(max_version)
        _dlpack.refuse_copy(self._vector.device, dl_device, copy)
        dtype = _dlpack.DTYPES[self._dtype]
        return self._vector.view(
            handle, dtype, self._row_shape, self._row_bytes, is_versioned=is_versioned
        )

    def __dlpack_device__(self) -> tuple[int, int]:
        """DLPack's number for CUDA, and the device's."""
        return self._vector.device

    def __repr__(self) -> str:
        return (
            f"<vmpool.GrowableArray shape={self.shape} dtype={self._dtype} "
            f"max_len={self._max_len} device={self._vector.device[1]}>"
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError("a GrowableArray cannot be copied or pickled: take a view, and use that")

    def _bytes(self, name: str, rows: int) -> int:
        if (rows := _integer(name, rows)) > self._max_len:
            raise ValueError(f"{name} must be at most max_len, {self._max_len}, not {rows}")
        return rows * self._row_bytes


def _integer(name: str, value: int, *, least: int = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if (number := operator.index(value)) < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number
