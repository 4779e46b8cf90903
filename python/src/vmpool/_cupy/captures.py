"""Gives each of CuPy's stream captures a graph memory, which lasts as long as its graph."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import cupy

from .._extension import Block, GraphMemory
from .._pool import Pool
from . import driver, patch

_PER_THREAD_STREAM = 2


class _Capture:
    def __init__(self, pool: Pool, device: int, origin: cupy.cuda.Stream) -> None:
        """`origin` is the stream that begins the capture."""
        self.device, self.origin, self.thread = device, origin, threading.get_ident()
        self.id: int | None = None
        self.is_ending = False
        self.memory = GraphMemory(pool)
        self.streams: dict[int, object] = {}  # Each must outlive the memory.
        self.addresses: set[int] = set()  # Of the blocks that come from the memory.
        self.kept: list[Block] = []  # Older blocks that were dropped during the capture.

    def is_reachable(self) -> bool:
        """Whether the origin's handle names it on this thread. The per-thread handle may not."""
        here = threading.get_ident(), cupy.cuda.runtime.getDevice()
        return self.origin.ptr != _PER_THREAD_STREAM or here == (self.thread, self.device)

    def is_over(self) -> bool:
        """Whether its origin is in no capture, or in a later one."""
        ours = self.id, driver.INVALIDATED
        return self.is_reachable() and driver.capture_id(self.origin.ptr) not in ours

    def add_stream(self, stream: cupy.cuda.Stream) -> None:
        if stream.ptr not in self.streams:
            self.memory.open_scope(stream.ptr)
            self.streams[stream.ptr] = stream


class _Token:
    """Lives in a graph, since a graph takes no weak reference."""


class Captures:
    def __init__(self, pools: Sequence[Pool], on_begin: Callable[[], None]) -> None:
        self._pools, self._on_begin = pools, on_begin
        self._lock = threading.RLock()  # Keeps a capture from beginning during `free_unused`.
        self._open: list[_Capture] = []
        self._ended: set[_Capture] = set()
        self._unused: list[_Capture] = []  # Those ended whose graph is gone.
        self._unseen: list[_Capture] = []  # Those ended whose graph only the driver can watch.
        patch.wrap(cupy.cuda.stream._BaseStream, "begin_capture", self._begin)
        patch.wrap(cupy.cuda.stream._BaseStream, "end_capture", self._end)

    def forget_after_fork(self) -> None:
        """The parent's captures are not the child's, and its lock may be held for ever."""
        self._lock, self._open = threading.RLock(), []

    def is_any_open(self) -> bool:
        return bool(self._open)

    def allocate(self, take: Callable[[int], Any], device: int, size: int) -> object:
        """Calls `take`, with a scope on the current stream if that is part of a capture."""
        if not self._open:
            return take(size)
        stream = cupy.cuda.get_current_stream(device)
        with self._lock:
            self._close_abandoned()
            number = driver.capture_id(stream.ptr)
            capture = next((it for it in self._open if it.id == number), None)
            if capture is not None:
                capture.add_stream(stream)
        pointer = take(size)
        if capture is not None:
            capture.addresses.add(pointer.ptr)
        return pointer

    def keep_if_older(self, block: Block) -> None:
        """A graph may well use an older array that its thread drops while capturing."""
        self._close_abandoned()
        for capture in self._of_this_thread():
            if block.address not in capture.addresses:
                capture.kept.append(block)

    def free_unused(self, device: int, *, must_wait: bool = False) -> None:
        """Frees what deleted graphs have left on `device`, which is the current one.

        A replay may still be running on any stream, so this waits for the device. That would
        invalidate a capture, so during one it does nothing.
        """
        with self._lock:
            self._close_abandoned()
            for capture in [it for it in self._unseen if not it.memory.is_claimed()]:
                self._unseen.remove(capture)
                self._unused.append(capture)
            unused = [capture for capture in self._unused if capture.device == device]
            if self._open or not (unused or must_wait):
                return
            if driver.capture_id(cupy.cuda.get_current_stream(device).ptr) is not None:
                return
            cupy.cuda.runtime.deviceSynchronize()
            for capture in unused:
                self._unused.remove(capture)
                self._ended.remove(capture)
                capture.kept.clear()
                capture.memory.destroy()

    def _begin(
        self, begin: Callable[..., None], stream: cupy.cuda.Stream, mode: int | None = None
    ) -> None:
        if stream.ptr in driver.LEGACY_STREAMS or driver.capture_id(stream.ptr) is not None:
            return begin(stream, mode)  # For CuPy's own error.
        current = cupy.cuda.runtime.getDevice()
        device = current if stream.device_id < 0 else stream.device_id
        with self._lock:
            self.free_unused(current)
            capture = _Capture(self._pools[device], device, stream)
            try:
                capture.add_stream(stream)
                begin(stream, mode)
            except BaseException:
                capture.memory.destroy()
                raise
            capture.id = driver.capture_id(stream.ptr)
            driver.call_when_graph_goes(stream.ptr, *capture.memory.claim())
            self._open.append(capture)
        self._on_begin()

    def _end(self, end: Callable[[object], Any], stream: cupy.cuda.Stream) -> object:
        with self._lock:
            self._close_abandoned()
            ours = (it for it in self._open if it.origin.ptr == stream.ptr and it.is_reachable())
            capture = next(ours, None)
            if capture is None:
                return end(stream)
            capture.is_ending = True  # The garbage collector may free an array in between.
            try:
                graph = end(stream)
            except BaseException:
                # An end on the wrong thread may leave the capture open.
                if driver.capture_id(stream.ptr) is None:
                    self._close(capture)
                    self._unused.append(capture)
                capture.is_ending = False
                raise
            self._close(capture)
        # A token tells at once when the graph goes. The driver may tell a little later.
        if isinstance(getattr(graph, "host_funcargs", None), list):
            graph.host_funcargs.append(token := _Token())
            weakref.finalize(token, self._unused.append, capture).atexit = False
        else:
            self._unseen.append(capture)
        return graph

    def _close(self, capture: _Capture) -> None:
        self._open.remove(capture)
        self._ended.add(capture)
        capture.memory.close_scopes()

    def _close_abandoned(self) -> None:
        """Finds captures that were ended by CUDA's own call."""
        for capture in self._of_this_thread():
            if not capture.is_ending and capture.is_over():
                with self._lock:
                    if capture in self._open:
                        self._close(capture)
                        self._unseen.append(capture)

    def _of_this_thread(self) -> list[_Capture]:
        return [capture for capture in self._open.copy() if capture.thread == threading.get_ident()]
