"""Needless calls of `free_all_blocks` on the host backend, and what completes their trim."""

import multiprocessing
import os
import pickle
import select
import subprocess
import sys

import pytest

from vmpool import _put_off
from vmpool._extension import GraphMemory
from vmpool._pool import Pool
from vmpool._settings import Settings

MIB = 2**20


@pytest.fixture
def default(stand_in, cuda):
    _put_off.watch_process()
    return stand_in.get_default_memory_pool()


def held(pool):
    return pool.stats(peek=True).held_bytes


@pytest.fixture
def pool(default, pools):
    """A pool whose last trim has been put off."""
    for _ in range(10):
        default.malloc(32 * MIB)
        default.free_all_blocks()
    assert held(pools[0]) == 32 * MIB
    return pools[0]


def test_a_place_is_the_whole_stack():
    def helper():
        return _put_off.place()

    assert len({helper() for _ in range(3)}) == 1
    assert len({helper(), helper(), _put_off.place()}) == 3


def test_all_but_two_calls_are_put_off_and_each_still_waits(pool, cuda):
    assert (pool.stats().trims_put_off, len(cuda.waits)) == (8, 10)


@pytest.mark.parametrize(
    "notice",
    [
        "default.free_all_blocks()",
        "default.total_bytes()",
        "default.free_bytes()",
        "cuda.runtime.memGetInfo()",
        "cuda.Device(0).mem_info",
        "pool.trim()",
        "pool.stats()",
        "pool.report()",
        "pool.reset_peaks()",
        "GraphMemory(pool).open_scope(0)",
        "os.system('true')",
        "os.waitpid(os.posix_spawnp('true', ['true'], {}), 0)",
        "os.waitpid(os.fork() or os._exit(0), 0)",
        "subprocess.run('true')",
    ],
)
def test_whatever_could_notice_completes_it(notice, pool, default, cuda):
    modules = {"os": os, "subprocess": subprocess, "GraphMemory": GraphMemory}
    eval(notice, modules | {"pool": pool, "default": default, "cuda": cuda})
    assert held(pool) == 0


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_so_does_a_child_of_multiprocessing(method, pool):
    child = multiprocessing.get_context(method).Process(target=os.getpid)
    child.start()
    assert held(pool) == 0
    child.join()


def test_so_does_nvml(pool, tmp_path, monkeypatch):
    (tmp_path / "pynvml.py").write_text(
        "def _nvmlGetFunctionPointer(name): return name\n"
        "def call(name): return _nvmlGetFunctionPointer(name)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    from pynvml import call

    del sys.modules["pynvml"]
    assert call("nvmlDeviceGetTemperature") and held(pool) == 32 * MIB
    assert call("nvmlDeviceGetMemoryInfo_v2") and held(pool) == 0


def test_so_does_idleness(tmp_path):
    os.mkfifo(trace := tmp_path / "trace")  # The pool writes a line `t` to it at each real trim.
    with trace.open("r+b", buffering=0) as lines:
        pool = Pool(0, Settings(host_card=2**30, trace=str(trace)))
        for _ in range(3):
            pool.alloc(32 * MIB, 0, None)
            pool.request_trim(1)
        assert pool.stats(peek=True).trims_put_off == 1
        trims = 0
        while trims < 3:
            assert select.select([lines], [], [], 60)[0]
            trims += lines.readline() == b"t\n"


def test_figures_that_a_trim_does_not_change_leave_it_put_off(pool, default):
    assert (default.used_bytes(), default.get_limit(), held(pool)) == (0, 64 * MIB, 32 * MIB)


def test_a_loop_that_measures_is_never_put_off(default, pools):
    for _ in range(10):
        default.malloc(32 * MIB)
        default.free_all_blocks()
        assert default.total_bytes() == 0
    assert pools[0].stats().trims_put_off == 0


@pytest.mark.usefixtures("default")
def test_a_wrapped_function_can_still_be_sent_to_a_worker():
    assert pickle.loads(pickle.dumps(os.system)) is os.system
