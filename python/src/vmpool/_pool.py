"""One device's pool, and its statistics."""

import dataclasses

from ._extension import Error, RawPool
from ._settings import Settings

GRANULE = 2 * 2**20


@dataclasses.dataclass(frozen=True)
class TagStats:
    """Where one tag's memory is on one device."""

    __module__ = "vmpool"

    is_asleep: bool
    """Whether it must `wake` before it is used."""
    live_bytes: int
    """Asked for under it and not yet freed, asleep or not."""
    asleep_bytes: int
    """What waking it would take from the card."""
    backup_bytes: int
    """The host memory that keeps its contents, or is kept for its next sleep."""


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
    asleep_bytes: int = 0
    """What the pool or its tags have given back to sleep, and would take to wake."""
    tags: dict[str, TagStats] = dataclasses.field(default_factory=dict, hash=False)
    """Each tag that the pool has had, by name."""


class Pool(RawPool):
    """The compiled pool, with what only Python's frameworks need of it."""

    _is_shared = _is_limited = may_overflow = False

    def __new__(cls, device: int, settings: Settings) -> "Pool":
        pool = super().__new__(cls, device, settings, settings.trace_path(device))
        pool.may_overflow = settings.overflow > 0
        return pool

    def stats(self, *, peek: bool = False) -> Stats:
        """Completes a trim that was put off, unless this is a `peek`, for vmpool's own use."""
        tags = {figures[0]: TagStats(*figures[1:]) for figures in self.raw_tags()}
        return Stats(**self.raw_stats(peek), tags=tags)

    def limit_unless_shared(self, size: int) -> None:
        """Applies a limit that is meant for one framework alone. Zero lifts it."""
        size = 0 if self._is_shared else min(size + -size % GRANULE, 2**63)
        if size or self._is_limited:
            self.set_limit(size)
        self._is_limited = bool(size)

    def share(self) -> None:
        """Notes that a second framework uses the pool."""
        self._is_shared = True
        self.limit_unless_shared(0)

    def is_untouched(self) -> bool:
        """Whether nothing has been allocated from it, so that another pool can replace it."""
        try:
            stats = self.stats(peek=True)
        except Error:  # This is a fork of a process that had opened it.
            return False
        # An empty array holds nothing, but counts as a block.
        return stats.peak_held_bytes == stats.peak_overflow_bytes == stats.live_blocks == 0
