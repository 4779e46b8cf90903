"""A `vmpool_vector` at a fixed address, with the streams and the views that use it."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_size_t, c_void_p

from . import _dlpack
from ._extension import VectorOwner
from ._native import Error, Pool, _check, _lib

_DESTROY = ctypes.cast(_lib.vmpool_vector_destroy, c_void_p).value or 0


class Vector:
    """Bytes on the legacy default stream. Any thread may call any method."""

    def __init__(
        self, pool: Pool, device: int, max_size: int, make_room: Callable[[], None]
    ) -> None:
        self.device = (_dlpack.CUDA, device)
        self.size = 0
        self.capacity = 0
        """The bytes that are safe on every stream in `_followers`. The vector may have more."""
        self._make_room = make_room
        self._lock, self._process = threading.RLock(), os.getpid()
        self._followers: set[int] = set()
        self._stream_objects: dict[tuple[int, type], object] = {}
        self._handle = c_void_p()
        _check(
            _lib.vmpool_vector_create(pool.handle, c_size_t(max_size), None, byref(self._handle))
        )
        self._owner = VectorOwner(self._handle.value or 0, _DESTROY, self._stream_objects)
        self._address, self.capacity = self._get()

    def resize(self, size: int) -> None:
        with self._locked():
            if size < self.size:
                self._refuse_with_views()
            self._grow(lambda: self._set_size(size), size)
            self.size = size

    def reserve(self, capacity: int) -> None:
        with self._locked():
            if capacity > self.capacity:
                self._grow(lambda: self._reserve(capacity), capacity)

    def shrink_to_fit(self) -> None:
        with self._locked():
            self._refuse_with_views()
            # A failure or Ctrl-C may have come between any two lines, here or in `resize`.
            self._set_size(self.size)
            before, self.capacity = self.capacity, self.size
            try:
                _check(_lib.vmpool_vector_shrink_to_fit(self._handle))
            finally:
                self.capacity = min(before, self._get()[1])

    def view(
        self,
        stream: int | None,
        dtype: tuple[int, int],
        row_shape: Sequence[int],
        row_bytes: int,
        *,
        is_versioned: bool,
    ) -> object:
        """A DLPack capsule of all rows, ready for use on `stream` if there is one."""
        with self._locked():
            if stream is not None:
                self._admit(stream)
            shape = (self.size // row_bytes, *row_shape)
            return self._owner.capsule(self._address, self.device, dtype, shape, is_versioned)

    def _locked(self) -> threading.RLock:
        if os.getpid() != self._process:  # The lock may never come free there.
            raise Error("an array cannot be used in a forked child")
        return self._lock

    def _grow(self, step: Callable[[], None], capacity: int) -> None:
        """Runs `step`, which gives the vector at least `capacity` bytes."""
        try:
            step()
        except MemoryError:
            self._make_room()
            step()
        if capacity > self.capacity:
            self._update_capacity()

    def _admit(self, stream: int) -> None:
        if stream in (_dlpack.LEGACY_STREAM, _dlpack.PER_THREAD_STREAM):
            self._use_on(stream)  # These are never destroyed, and follow the legacy one unaided.
            return
        if cuda := getattr(sys.modules.get("cupy"), "cuda", None):
            current = cuda.get_current_stream(self.device[1])
            if current.ptr == stream:
                # By type too, since an `ExternalStream` does not keep its handle valid.
                self._stream_objects.setdefault((stream, type(current)), current)
        self._use_on(stream)
        self._followers.add(stream)

    def _update_capacity(self) -> None:
        """New memory may still be in use on the legacy stream. A kernel or a graph that has the
        address can reach it with no new view, so their streams must wait now."""
        for stream in self._followers:
            self._use_on(stream)
        self.capacity = self._get()[1]

    def _refuse_with_views(self) -> None:
        if views := self._owner.views():
            raise BufferError(f"cannot shrink an array that has views: delete them ({views} alive)")

    def _use_on(self, stream: int) -> None:
        _check(_lib.vmpool_vector_use_on(self._handle, c_void_p(stream)))

    def _set_size(self, size: int) -> None:
        _check(_lib.vmpool_vector_resize(self._handle, c_size_t(size)))

    def _reserve(self, capacity: int) -> None:
        _check(_lib.vmpool_vector_reserve(self._handle, c_size_t(capacity)))

    def _get(self) -> tuple[int, int]:
        """The address and the capacity."""
        address, capacity = c_void_p(), c_size_t()
        _check(_lib.vmpool_vector_get(self._handle, byref(address), None, byref(capacity)))
        return address.value or 0, capacity.value
