"""Keeps frees out of stream callbacks, where CUDA forbids the calls that a free may make."""

import contextlib
import threading
import traceback
from collections.abc import Callable
from typing import Any

import cupy

from .._extension import Block
from . import driver, patch


class Callbacks:
    def __init__(self, on_start: Callable[[], None]) -> None:
        self._on_start = on_start
        self._threads: set[int] = set()  # Those that are in a callback.
        self._dropped: list[Block] = []
        for name in ("launch_host_func", "add_callback"):
            patch.wrap(cupy.cuda.stream._BaseStream, name, self._queue)

    def is_busy(self) -> bool:
        """Whether a callback is running, or has left something to free."""
        return bool(self._threads or self._dropped)

    def keep_if_inside(self, block: Block) -> None:
        if threading.get_ident() in self._threads:
            self._dropped.append(block)

    def free_dropped(self) -> None:
        """Frees what callbacks have dropped, unless this thread is in one."""
        with contextlib.suppress(IndexError):  # Another thread took the last.
            while self._dropped and threading.get_ident() not in self._threads:
                self._dropped.pop()

    def _queue(
        self, queue: Callable[..., None], stream: cupy.cuda.Stream, callback: object, arg: object
    ) -> None:
        job: list[Any] = [callback, arg]
        runs_once = driver.capture_id(stream.ptr) is None

        def run(*arguments: object) -> None:
            """The last argument stands for `arg`. This drops the job, or else CuPy would later."""
            self._threads.add(threading.get_ident())
            try:
                self._on_start()
                job[0](*arguments[:-1], job[1])
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)
                raise
            finally:
                if runs_once:
                    job.clear()
                self._threads.discard(threading.get_ident())

        queue(stream, run, None)
