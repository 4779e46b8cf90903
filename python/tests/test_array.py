"""How a `GrowableArray` grows, shrinks and fails, on the host card."""

import copy
import ctypes
import os
import pickle
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import vmpool
from dlpack_consumer import View
from vmpool import GrowableArray
from vmpool._extension import RawVector
from vmpool._installation import installation

pytestmark = pytest.mark.usefixtures("installed")
MIB = 2**20


def marked(rows=3):
    """An array of up to 100 rows of 1 MiB, whose first byte is 7."""
    array = GrowableArray(100, "uint8", row_shape=(MIB,))
    array.resize(rows)
    with View(array) as view:
        view.bytes()[0] = 7
    return array


def state(array):
    with View(array) as view:
        return array.shape, array.capacity, view.tensor.data, view.bytes()[0]


def test_it_starts_empty_and_holds_nothing():
    array = GrowableArray(2**24, "float16", row_shape=[8, 128])
    assert (len(array), array.shape, array.capacity) == (0, (0, 8, 128), 0)
    assert vmpool.stats().held_bytes == 0
    assert "shape=(0, 8, 128) dtype=float16 max_len=16777216 device=1" in repr(array)


def test_it_grows_at_one_address_under_its_views():
    array = marked(1)
    with View(array) as first:
        for rows in (2, 5, 33, 64):
            array.resize(rows)
            with View(array) as view:
                assert (view.tensor.data, view.shape) == (first.tensor.data, (rows, MIB))
                view.bytes()[-1] = rows
        assert (first.tensor.shape[0], first.bytes()[0]) == (1, 7)
    with View(array) as view:
        assert [view.bytes()[rows * MIB - 1] for rows in (2, 5, 33, 64)] == [2, 5, 33, 64]


def test_rows_need_not_divide_a_granule():
    array = GrowableArray(300_000, "float32", row_shape=(3,))
    array.resize(1)
    assert array.capacity == 2 * MIB // 12
    array.resize(300_000)
    assert (len(array), array.capacity) == (300_000, 300_000)


def test_it_uses_the_pool_of_its_device():
    arrays = [GrowableArray(8 * MIB, "int8", device=device) for device in (0, None)]
    arrays[0].reserve(2 * MIB)
    arrays[1].reserve(4 * MIB)
    assert [array.__dlpack_device__() for array in arrays] == [(2, 0), (2, 1)]
    assert [vmpool.stats(device).live_bytes for device in (0, 1)] == [2 * MIB, 4 * MIB]
    del arrays
    assert [vmpool.stats(device).live_blocks for device in (0, 1)] == [0, 0]


def test_reserving_and_shrinking_leave_the_rows():
    array = marked()
    shape, _, address, _ = state(array)
    array.reserve(40)
    array.reserve(1)
    assert state(array) == (shape, 40, address, 7)
    array.shrink_to_fit()
    assert state(array) == (shape, 4, address, 7)
    assert vmpool.stats().live_bytes == 4 * MIB


def test_it_comes_back_from_nothing_at_the_same_address():
    array = marked()
    address = state(array)[2]
    array.resize(0)
    array.shrink_to_fit()
    assert (array.capacity, vmpool.stats().live_bytes) == (0, 0)
    array.resize(9)
    assert state(array)[2] == address


@pytest.mark.parametrize("shrink", [lambda it: it.resize(2), GrowableArray.shrink_to_fit])
def test_it_does_not_shrink_until_the_last_view_is_gone(shrink):
    array = marked()
    array.reserve(40)
    before, view, capsule = state(array), View(array), array.__dlpack__()
    array.resize(3)
    with pytest.raises(BufferError, match="2 alive"):
        shrink(array)
    view.delete()
    with pytest.raises(BufferError, match="1 alive"):
        shrink(array)
    assert state(array) == before
    del capsule
    shrink(array)
    assert state(array) != before


@pytest.mark.parametrize("method", [GrowableArray.resize, GrowableArray.reserve])
@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        (65, MemoryError, "limit"),
        (101, ValueError, "at most max_len, 100"),
        (2**64 + 1, ValueError, "at most max_len"),
        (-1, ValueError, "at least 0"),
        (4.0, TypeError, "an integer"),
        (True, TypeError, "an integer"),
    ],
)
def test_a_failed_growth_changes_nothing(method, rows, error, message):
    array = marked()
    before = state(array)
    with pytest.raises(error, match=message):
        method(array, rows)
    assert state(array) == before
    array.resize(64)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"max_len": 0}, ValueError, "max_len must be at least 1"),
        ({"max_len": None}, TypeError, "max_len must be an integer"),
        ({"max_len": 2**61}, ValueError, r"under 2\*\*63 bytes"),
        ({"max_len": 2**50}, MemoryError, "asked for 4.*address"),
        ({"dtype": "float"}, ValueError, "dtype must be one of bool, int8"),
        ({"dtype": int}, ValueError, "dtype must be one of"),
        ({"row_shape": 4}, TypeError, "row_shape must be a sequence"),
        ({"row_shape": (4, 0)}, ValueError, "row_shape must be at least 1"),
        ({"row_shape": "4"}, TypeError, "row_shape must be an integer"),
        ({"device": 2}, ValueError, "no device 2"),
        ({"device": "cuda:0"}, TypeError, "device must be an integer"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        GrowableArray(**{"max_len": 10, "dtype": "float32"} | arguments)
    assert vmpool.stats().live_blocks == 0


def test_an_interrupted_resize_loses_no_row(monkeypatch):
    array = marked(40)
    before, resize = state(array), RawVector.resize

    def interrupted(vector, size):
        resize(vector, size)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RawVector, "resize", interrupted)
        array.resize(0)
    array.shrink_to_fit()
    assert state(array) == before


@pytest.mark.parametrize("method", [GrowableArray.resize, GrowableArray.reserve])
def test_a_growth_has_the_framework_make_room(installed, method):
    garbage, array = [marked(60)], marked()
    installed.make_room = lambda device: garbage.clear()
    method(array, 60)
    assert array.capacity >= 60


def test_an_empty_one_keeps_its_pool_from_being_replaced(pools):
    array = GrowableArray(1, "int8")
    assert [pool.is_untouched() for pool in pools] == [True, False]
    del array


def test_cupy_opens_its_pool_to_peers(cuda, pools, monkeypatch):
    monkeypatch.setattr(installation, "frameworks", {"cupy": sys.modules["vmpool._cupy"]})
    cuda.peers, allowed = {(0, 1)}, []
    monkeypatch.setattr(pools[1], "allow_peer", allowed.append)
    GrowableArray(1, "int8", device=1)
    assert (allowed, cuda.device) == ([0], 0)


def test_it_needs_an_installed_pool(monkeypatch):
    monkeypatch.setattr(installation, "frameworks", {})
    with pytest.raises(vmpool.Error, match="no pool yet"):
        GrowableArray(1, "int8")


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_it_is_not_copied(duplicate):
    with pytest.raises(TypeError, match="cannot be copied"):
        duplicate(marked())


def test_it_sleeps_with_its_pool():
    array = marked()
    before = state(array)
    vmpool.sleep()
    for use in (array.__dlpack__, array.shrink_to_fit, lambda: array.resize(9)):
        with pytest.raises(vmpool.Error, match="asleep"):
            use()
    vmpool.wake()
    assert state(array) == before


def test_a_forked_child_may_drop_it_but_not_grow_it():
    array = marked()
    capsule = array.__dlpack__()
    if (child := os.fork()) == 0:
        try:
            array.resize(9)
        except vmpool.Error as error:
            del array, capsule
            os._exit(0 if "fork" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert state(array)[3] == 7


def test_no_thread_shrinks_it_under_another_s_view():
    array = marked(1)

    def work(rows):
        for _ in range(200):
            try:
                array.resize(rows)
                array.shrink_to_fit()
            except BufferError:
                pass
            with View(array) as view:
                view.bytes()[-1] = 1
                assert view.shape[0] <= len(array) <= array.capacity

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, (1, 5, 9, 20)))
    assert state(array)[3] == 7


def test_a_child_forked_while_another_thread_uses_views_does_not_hang():
    array, stop = marked(), threading.Event()
    record = ctypes.CDLL(vmpool._extension.__file__).vmpool_record_view_use

    def use_views():
        while not stop.is_set():
            record(None, None)  # It takes the lock that a view's drop takes, and with no GIL too.

    threads = [threading.Thread(target=use_views) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(100):
            if (child := os.fork()) == 0:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(20)
                del array
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        stop.set()
        for thread in threads:
            thread.join()
