"""What CuPy calls for each array, on the host backend and with a stand-in for CuPy."""

import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import cupy_stand_in
import vmpool
from vmpool._pool import Pool

MIB = 2**20
LIMIT = 64 * MIB


def test_memory_comes_from_the_current_device_and_goes_back(cuda, pools):
    cuda.device = 1
    pointer = cuda.alloc(1000)
    assert (pointer.mem.size, pointer.mem.device_id) == (1000, 1)
    assert isinstance(pointer.mem, cuda.BaseMemory)
    assert pointer.ptr != 0
    assert [pool.stats().live_bytes for pool in pools] == [0, 1000]
    del pointer
    assert pools[1].stats().live_bytes == 0


def test_no_bytes_take_no_block(cuda, pools):
    pointer = cuda.alloc(0)
    assert (pointer.ptr, pools[0].stats().live_blocks) == (0, 0)


def test_a_warm_call_runs_none_of_the_package_s_python(cuda):
    cuda.alloc(1000)
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    cuda.alloc(1000)
    sys.setprofile(None)
    assert files == {__file__, cupy_stand_in.__file__}


def test_the_current_stream_lives_exactly_as_long_as_its_memory(cuda):
    alive, pointer = weakref.ref(cuda.streams[0]), cuda.alloc(1)
    cuda.streams[0] = cupy_stand_in.Stream()
    assert alive() is not None
    del pointer
    assert alive() is None


def test_in_a_cycle_memory_goes_before_its_stream(cuda, pools):
    live_at_end = []

    class Stream(cupy_stand_in.Stream):
        def __del__(self):
            live_at_end.append(pools[0].stats().live_blocks)

    cuda.streams[0] = Stream()
    cycle = [cuda.streams[0], cuda.alloc(1)]
    cycle.append(cycle)
    cuda.streams[0] = cupy_stand_in.Stream()
    del cycle
    gc.collect()
    gc.collect()
    assert live_at_end == [0]


def test_memory_that_others_make_or_finalize_is_freed_at_most_once(cuda, pools):
    memory = cuda.alloc(1).mem
    type(memory)()
    assert pools[0].stats().live_blocks == 1
    memory.__del__()
    _next_owner = cuda.alloc(1)
    del memory
    assert pools[0].stats().live_blocks == 1


def test_cycles_are_collected_before_memory_runs_out(cuda):
    gc.disable()
    try:
        cycle = [cuda.alloc(LIMIT)]
        cycle.append(cycle)
        del cycle
        assert cuda.alloc(LIMIT).mem.size == LIMIT
    finally:
        gc.enable()


@pytest.mark.parametrize("size", [LIMIT, 2**63, 2**64 + 1])
def test_too_much_raises_cupy_s_own_error_and_the_pool_goes_on(cuda, size):
    kept = cuda.alloc(8 * MIB)
    with pytest.raises(cuda.memory.OutOfMemoryError) as raised:
        cuda.alloc(size)
    assert raised.value.args == (size, 8 * MIB, LIMIT)
    assert isinstance(raised.value.__cause__, MemoryError)
    assert cuda.alloc(8 * MIB).ptr not in (0, kept.ptr)


def test_a_stream_that_the_pool_refuses_raises_vmpool_s_error(cuda):
    cuda.streams[0].ptr = 0x1234
    with pytest.raises(vmpool.Error, match="INVALID_HANDLE"):
        cuda.alloc(1)


def test_arrays_are_aligned_to_512_also_on_the_per_thread_stream(cuda):
    cuda.streams[0].ptr = cupy_stand_in.PER_THREAD_STREAM
    pointers = [cuda.alloc(size) for size in (1, 1, 700, 700, 300_001, 300_001)]
    assert [pointer.ptr % 512 for pointer in pointers] == [0] * 6


def test_a_pool_is_opened_to_its_peers_once_before_its_first_array(cuda, pools, monkeypatch):
    opened = []
    monkeypatch.setattr(Pool, "allow_peer", lambda pool, peer: opened.append((pool, peer)))
    for cuda.device in (0, 1, 1, 0):
        cuda.alloc(1)
    assert opened == [(pools[0], 1), (pools[1], 0)]


@pytest.mark.parametrize("method", ["launch_host_func", "add_callback"])
@pytest.mark.parametrize(
    "callback", [lambda *_: None, lambda *it: it[-1].clear(), lambda *_: 1 / 0]
)
def test_what_a_stream_callback_drops_is_freed_outside_it(cuda, pools, method, callback):
    getattr(cuda.stream._BaseStream(), method)(callback, [cuda.alloc(1000)])
    with ThreadPoolExecutor(1) as driver:
        outcome = driver.submit(cuda.queued.pop())
    assert not isinstance(outcome.exception(), TypeError)
    del outcome
    gc.collect()
    assert pools[0].stats().live_bytes == 1000
    cuda.alloc(1)
    assert pools[0].stats().live_bytes == 0


def test_a_callback_in_a_graph_runs_at_each_replay(cuda):
    stream, seen = cuda.stream._BaseStream(), []
    stream.begin_capture()
    stream.launch_host_func(seen.append, arg=7)
    stream.end_capture()
    for replay in cuda.queued * 2:
        replay()
    assert seen == [7, 7]


def test_a_size_must_be_an_integer(cuda):
    with pytest.raises(TypeError):
        cuda.alloc(1.5)


def test_a_free_leaves_an_exception_in_flight_alone(cuda, pools):
    with pytest.raises(ZeroDivisionError):
        print(cuda.alloc(1), 1 / 0)
    assert pools[0].stats().live_blocks == 0


@pytest.mark.parametrize("place", ["allocating", "dropping_a_stream", "collecting_garbage"])
def test_exit_is_clean_wherever_a_daemon_thread_is(place):
    command = [sys.executable, Path(__file__).with_name("exit_job.py"), place]
    result = subprocess.run(command, capture_output=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, b"")
