"""Tags on the host backend."""

import ctypes
import io
import pickle
import sys
import threading
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import SimpleNamespace

import pytest

import vmpool
from vmpool import _sending

MIB = 2**20


def test_a_tag_sleeps_by_itself_and_shows_in_the_figures(installed, pools):
    pool = pools[1]
    with vmpool.tag("weights"):
        weights = pool.alloc(3 * MIB, 0, None)
        with vmpool.tag("cache"):
            array = vmpool.GrowableArray(16 * MIB, "uint8")
        with vmpool.tag(None):
            plain = [pool.alloc(MIB, 0, None)]
        thread = threading.Thread(target=lambda: plain.append(pool.alloc(MIB, 0, None)))
        thread.start()
        thread.join()
    array.resize(8 * MIB)
    ctypes.c_int.from_address(weights.address).value = 7

    vmpool.sleep(tag="weights", keep_backup=True)
    vmpool.sleep(tag="cache", keep_contents=False)
    stats = vmpool.stats()
    assert stats.tags == {
        "weights": vmpool.TagStats(True, 3 * MIB, 4 * MIB, 4 * MIB),
        "cache": vmpool.TagStats(True, 8 * MIB, 8 * MIB, 0),
    }
    assert (stats.held_bytes, stats.asleep_bytes, vmpool.is_asleep()) == (2 * MIB, 12 * MIB, False)
    assert 'tag "cache": 8.00 MiB live, 8.00 MiB asleep' in vmpool.report()
    with pytest.raises(vmpool.Error, match='"cache" is asleep'):
        array.resize(12 * MIB)

    vmpool.wake(tag="weights")
    assert ctypes.c_int.from_address(weights.address).value == 7
    assert [vmpool.is_asleep(tag=name) for name in ("weights", "cache")] == [False, True]
    vmpool.wake()
    assert vmpool.stats().asleep_bytes == 0


def test_the_host_gets_its_memory_back_at_the_wake(installed, pools):
    def anonymous():
        status = Path("/proc/self/status").read_text()
        return int(status.split("RssAnon:")[1].split()[0]) * 1024

    _blocks = [pools[1].alloc(2 * MIB, 0, None) for _ in range(32)]
    before = anonymous()
    vmpool.sleep()
    assert anonymous() > before + 60 * MIB
    vmpool.wake()
    assert anonymous() < before + 4 * MIB


def test_a_tag_ends_with_an_exception_too(installed, pools):
    with pytest.raises(KeyError), vmpool.tag("left"):
        raise KeyError
    _block = pools[1].alloc(MIB, 0, None)
    vmpool.sleep(tag="left")
    assert vmpool.stats().asleep_bytes == 0


def test_slips_get_a_message(installed):
    with pytest.raises(vmpool.Error, match='no tag "wieghts"'):
        vmpool.sleep(tag="wieghts")
    with pytest.raises(TypeError, match="tag="):
        vmpool.sleep("weights")
    with pytest.raises(vmpool.Error, match="from 1 to 64 bytes"), vmpool.tag(""):
        pass
    with pytest.raises(vmpool.Error, match="no backup"):
        vmpool.sleep(keep_contents=False, keep_backup=True)


class Tensor(bytes):
    pass


def reduce_tensor(tensor):
    return len, (bytes(tensor),)


@pytest.mark.parametrize("backend", ["vmpool", "native"])
def test_a_receiver_without_vmpool_is_told_the_cure(monkeypatch, backend):
    monkeypatch.setattr(ForkingPickler, "_extra_reducers", {Tensor: reduce_tensor})
    cuda = SimpleNamespace(get_allocator_backend=lambda: backend)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    _sending.mark_sent_tensors()

    def send(handle):
        return pickle.load(io.BytesIO(ForkingPickler.dumps(Tensor(handle))))

    assert send(b"\x01c" + bytes(64)) == 66
    if backend == "vmpool":
        assert send(b"\x01v" + bytes(64)) == 66
    else:
        with pytest.raises(vmpool.Error, match="python -m vmpool"):
            send(b"\x01v" + bytes(64))
