"""One pool, through the compiled module and on the host backend."""

import gc
import os
import re
import weakref

import pytest

import vmpool
from vmpool._pool import Pool
from vmpool._settings import Settings

MIB = 2**20


def host_pool(**settings):
    return Pool(0, Settings(host_card=1024 * MIB, **settings))


def test_statistics_follow_blocks():
    pool = host_pool(limit=256 * MIB)
    assert pool.stats().held_bytes == 0
    small, large = pool.alloc(1001, 0, None), pool.alloc(100 * MIB, 0, None)
    assert small.address % 256 == large.address % 256 == 0
    del large
    pool.trim()
    stats = pool.stats()
    assert (stats.live_bytes, stats.live_blocks, stats.limit_bytes) == (1001, 1, 256 * MIB)
    assert stats.peak_live_bytes == 100 * MIB + 1001
    assert stats.held_bytes < 100 * MIB < stats.peak_held_bytes
    pool.reset_peaks()
    assert (pool.stats().peak_live_bytes, pool.stats().peak_held_bytes) == (1001, stats.held_bytes)
    assert "live" in pool.report()


def test_what_the_limit_lacks_overflows_within_its_bound():
    pool = host_pool(limit=64 * MIB, overflow=40 * MIB)
    block = pool.alloc(100 * MIB, 0, None)
    assert (pool.stats().held_bytes, pool.stats().overflow_bytes) == (64 * MIB, 36 * MIB)
    assert re.search(r"overflow +-36.00 MiB", pool.report())
    with pytest.raises(MemoryError, match=r"has 4\.00 MiB left of 40\.00 MiB"):
        pool.alloc(6 * MIB, 0, None)
    del block
    assert (pool.stats().overflow_bytes, pool.stats().peak_overflow_bytes) == (0, 36 * MIB)


@pytest.mark.parametrize("size", [65 * MIB, 2**62, 2**64 - 1, 2**64 + 1])
def test_too_much_is_a_memory_error_and_the_pool_goes_on(size):
    pool = host_pool(limit=64 * MIB)
    with pytest.raises(MemoryError):
        pool.alloc(size, 0, None)
    assert pool.alloc(64 * MIB, 0, None).address


def test_a_block_keeps_its_stream_alive():
    class Stream:
        pass

    stream = Stream()
    alive, block = weakref.ref(stream), host_pool().alloc(1, 0, stream)
    del stream
    assert alive() is not None
    del block
    assert alive() is None


def test_in_a_cycle_a_block_goes_before_its_stream():
    pool, live_at_end = host_pool(), []

    class Stream:
        def __del__(self):
            live_at_end.append(pool.stats().live_blocks)

    cycle = [Stream()]
    cycle += [pool.alloc(1, 0, cycle[0]), cycle]
    del cycle
    gc.collect()
    gc.collect()
    assert live_at_end == [0]


def test_a_forked_child_may_free_but_not_allocate():
    pool = host_pool()
    block = pool.alloc(MIB, 0, None)
    if (child := os.fork()) == 0:
        try:
            del block
            pool.alloc(MIB, 0, None)
        except vmpool.Error as error:
            os._exit(0 if "fork" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert pool.stats().live_bytes == MIB


def test_a_trace_is_complete_once_flushed(tmp_path):
    pool = host_pool(trace=str(tmp_path / "{device}.trace"))
    pool.alloc(12345, 0, None)
    pool.flush_trace()
    assert re.search(r"^a (\d+) 12345 \d+\nf \1$", (tmp_path / "0.trace").read_text(), re.MULTILINE)


@pytest.mark.parametrize("overflow", [0, 10 * 2**20])
def test_running_out_says_first_what_would_fit(overflow):
    pool = Pool(0, Settings(host_card=2**30, overflow=overflow))
    _kept = pool.alloc(24 * 2**20, 0, None)
    pool.alloc(900 * 2**20, 0, None)
    fits = 1000 + overflow // 2**20
    with pytest.raises(
        MemoryError, match=f"^out of memory: asked for 1020.00 MiB, but only {fits}"
    ):
        pool.alloc(1020 * 2**20, 0, None)
    assert pool.alloc(fits * 2**20, 0, None).address
