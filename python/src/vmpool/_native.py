"""The C library (vmpool.h), as Python types and exceptions."""

import ctypes
import dataclasses
from ctypes import byref, c_bool, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path

from ._extension import Block, BlockSource
from ._settings import Settings

LIBRARY = Path(__file__).with_name("libvmpool_c.so")
GRANULE = 2 * 2**20
_OUT_OF_MEMORY = 2

_lib = ctypes.CDLL(str(LIBRARY))
_lib.vmpool_last_error.restype = c_char_p
_lib.vmpool_complete_trims.restype = None


class Error(RuntimeError):
    """vmpool could not do what was asked. The message says why."""

    __module__ = "vmpool"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    """One pool's use of its device, by all frameworks together."""

    __module__ = "vmpool"

    live_bytes: int
    """Asked for and not yet freed."""
    peak_live_bytes: int
    """The most that `live_bytes` has been."""
    held_bytes: int
    """Taken from the driver, cached memory included."""
    peak_held_bytes: int
    """The most that `held_bytes` has been."""
    live_blocks: int
    """Allocations not yet freed."""
    limit_bytes: int | None
    """The most that the pool may hold, if a limit was set."""
    overflow_bytes: int = 0
    """Host memory that stands in for the card's. It is not part of `held_bytes`."""
    peak_overflow_bytes: int = 0
    """The most that `overflow_bytes` has been."""
    trims_put_off: int = 0
    """The calls of `empty_cache` and `free_all_blocks` that were put off as needless."""


class _Options(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("device", c_uint32),
        ("lazy", c_bool),
        ("limit_bytes", c_size_t),
        ("headroom_bytes", c_size_t),
        ("max_chunk_bytes", c_size_t),
        ("host_card_bytes", c_size_t),
        ("trace_path", c_char_p),
        ("compact", c_bool),
        ("overflow_bytes", c_size_t),
    )


class _Stats(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("live_bytes", c_size_t),
        ("peak_live_bytes", c_size_t),
        ("held_bytes", c_size_t),
        ("peak_held_bytes", c_size_t),
        ("live_blocks", c_size_t),
        ("limit_bytes", c_size_t),
        ("waiting_bytes", c_size_t),
        ("stranded_bytes", c_size_t),
        ("created_bytes", c_uint64),
        ("overflow_bytes", c_size_t),
        ("peak_overflow_bytes", c_size_t),
    )


def _exception_for(status: int) -> Exception:
    kind = MemoryError if status == _OUT_OF_MEMORY else Error
    return kind(_lib.vmpool_last_error().decode())


def _check(status: int) -> None:
    if status:
        raise _exception_for(status)


def complete_trims() -> None:
    """Completes the trims that any pool has put off."""
    _lib.vmpool_complete_trims()


class Pool:
    """A pool that touches its device at its first allocation.

    It is never destroyed, since frameworks free memory until the very end of the process.
    """

    def __init__(self, device: int, settings: Settings) -> None:
        options = _Options(
            struct_size=ctypes.sizeof(_Options),
            device=device,
            lazy=True,
            limit_bytes=settings.limit,
            headroom_bytes=settings.headroom,
            max_chunk_bytes=settings.max_chunk,
            host_card_bytes=settings.host_card,
            trace_path=settings.trace_path(device),
            compact=settings.compact,
            overflow_bytes=settings.overflow,
        )
        self.handle = c_void_p()
        _check(_lib.vmpool_create(byref(options), byref(self.handle)))
        self.source = BlockSource(LIBRARY, self.handle.value or 0, _exception_for)
        self._is_shared = self._is_limited = False

    def alloc(self, size: int, stream: int, owner: object) -> Block:
        """Allocates on `stream`, and keeps its `owner` alive until the block is freed."""
        return self.source.alloc(size, stream, owner)

    def stats(self, *, peek: bool = False) -> Stats:
        """Completes a trim that was put off, unless this is a `peek`, for vmpool's own use."""
        raw, put_off = _Stats(struct_size=ctypes.sizeof(_Stats)), c_uint64()
        _check((_lib.vmpool_peek_stats if peek else _lib.vmpool_get_stats)(self.handle, byref(raw)))
        _check(_lib.vmpool_count_put_off(self.handle, byref(put_off)))
        names = (field.name for field in dataclasses.fields(Stats))
        values = {name: getattr(raw, name) for name in names if hasattr(raw, name)}
        values["limit_bytes"] = raw.limit_bytes or None
        return Stats(**values, trims_put_off=put_off.value)

    def report(self) -> str:
        text = c_char_p()
        _check(_lib.vmpool_report(self.handle, byref(text)))
        return (text.value or b"").decode()

    def reset_peaks(self) -> None:
        _check(_lib.vmpool_reset_peaks(self.handle))

    def allow_peer(self, device: int) -> None:
        _check(_lib.vmpool_allow_peer(self.handle, c_uint32(device)))

    def limit_unless_shared(self, size: int) -> None:
        """Applies a limit that is meant for one framework alone. Zero lifts it."""
        size = 0 if self._is_shared else min(size + -size % GRANULE, 2**63)
        if size or self._is_limited:
            _check(_lib.vmpool_set_limit(self.handle, c_size_t(size)))
        self._is_limited = bool(size)

    def share(self) -> None:
        """Notes that a second framework uses the pool."""
        self._is_shared = True
        self.limit_unless_shared(0)

    def is_untouched(self) -> bool:
        try:
            stats = self.stats(peek=True)
        except Error:  # This is a fork of a process that had opened it.
            return False
        # An empty array holds nothing, but counts as a block.
        return stats.peak_held_bytes == stats.peak_overflow_bytes == stats.live_blocks == 0

    def trim(self) -> None:
        _check(_lib.vmpool_trim(self.handle))

    def request_trim(self, place: int) -> None:
        """Trims now, or later if the last calls from `place` have proved needless."""
        _check(_lib.vmpool_request_trim(self.handle, c_uint64(place)))

    def sleep(self, *, keep_contents: bool) -> None:
        _check(_lib.vmpool_sleep(self.handle, c_bool(keep_contents)))

    def wake(self) -> None:
        _check(_lib.vmpool_wake(self.handle))

    def is_asleep(self) -> bool:
        asleep = c_bool()
        _check(_lib.vmpool_is_asleep(self.handle, byref(asleep)))
        return asleep.value

    def flush_trace(self) -> None:
        _check(_lib.vmpool_flush_trace(self.handle))


class GraphMemory:
    """Part of a pool that stays reserved for a graph's replays, until `destroy`."""

    def __init__(self, pool: Pool) -> None:
        self._handle = c_void_p()
        self._scopes: list[c_void_p] = []
        _check(_lib.vmpool_graph_memory_create(pool.handle, byref(self._handle)))

    def open_scope(self, stream: int) -> None:
        """Serves `stream` from this memory. The stream must stay valid until `destroy`."""
        scope = c_void_p()
        _check(_lib.vmpool_capture_scope_open(self._handle, c_void_p(stream), byref(scope)))
        self._scopes.append(scope)

    def close_scopes(self) -> None:
        while self._scopes:
            _lib.vmpool_capture_scope_close(self._scopes.pop())

    def destroy(self) -> None:
        self.close_scopes()
        handle, self._handle = self._handle, c_void_p()
        _lib.vmpool_graph_memory_destroy(handle)
