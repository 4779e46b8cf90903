"""A vector of bytes at a fixed address, with the streams and the views that use it."""

import os
import sys
import threading
from collections.abc import Callable, Sequence

from . import _dlpack
from ._extension import Error, RawPool, RawVector


class Vector:
    """Bytes on the legacy default stream. Any thread may call any method."""

    def __init__(
        self, pool: RawPool, device: int, max_size: int, make_room: Callable[[], None]
    ) -> None:
        self.device = (_dlpack.CUDA, device)
        self.size = 0
        self._make_room = make_room
        self._lock, self._process = threading.RLock(), os.getpid()
        self._recorded_streams: set[int] = set()
        self._stream_objects: dict[tuple[int, type], object] = {}
        self._raw = RawVector(pool, max_size, self._stream_objects)
        self.capacity = self._raw.capacity()
        """The bytes that are safe on every recorded stream. The vector may have more."""

    def resize(self, size: int) -> None:
        with self._locked():
            if size < self.size:
                self._refuse_with_views()
            self._grow(self._raw.resize, size)
            self.size = size

    def reserve(self, capacity: int) -> None:
        with self._locked():
            if capacity > self.capacity:
                self._grow(self._raw.reserve, capacity)

    def shrink_to_fit(self) -> None:
        with self._locked():
            self._refuse_with_views()
            # A failure or Ctrl-C may have come between any two lines, here or in `resize`.
            self._raw.resize(self.size)
            before, self.capacity = self.capacity, self.size
            try:
                self._raw.shrink_to_fit()
            finally:
                self.capacity = min(before, self._raw.capacity())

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
                self._record_stream(stream)
            shape = (self.size // row_bytes, *row_shape)
            return self._raw.capsule(self.device, dtype, shape, is_versioned)

    def _locked(self) -> threading.RLock:
        if os.getpid() != self._process:  # The lock may never come free there.
            raise Error("an array cannot be used in a forked child")
        return self._lock

    def _grow(self, step: Callable[[int], None], capacity: int) -> None:
        """Runs `step`, which gives the vector at least `capacity` bytes."""
        try:
            step(capacity)
        except MemoryError:
            self._make_room()
            step(capacity)
        if capacity > self.capacity:
            self._update_capacity()

    def _record_stream(self, stream: int) -> None:
        if stream in (_dlpack.LEGACY_STREAM, _dlpack.PER_THREAD_STREAM):
            # These are never destroyed, and CUDA itself orders them after the legacy one.
            self._raw.use_on(stream)
            return
        if cuda := getattr(sys.modules.get("cupy"), "cuda", None):
            current = cuda.get_current_stream(self.device[1])
            if current.ptr == stream:
                # By type too, since an `ExternalStream` does not keep its handle valid.
                self._stream_objects.setdefault((stream, type(current)), current)
        self._raw.use_on(stream)
        self._recorded_streams.add(stream)

    def _update_capacity(self) -> None:
        """New memory may still be in use on the legacy stream. A kernel or a graph that has the
        address can reach it with no new view, so their streams must wait now."""
        for stream in self._recorded_streams:
            self._raw.use_on(stream)
        self.capacity = self._raw.capacity()

    def _refuse_with_views(self) -> None:
        if views := self._raw.views():
            raise BufferError(f"cannot shrink an array that has views: delete them ({views} alive)")
