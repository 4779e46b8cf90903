"""The DLPack side of a `GrowableArray`, on the host card."""

import ctypes
import enum
import gc
import subprocess
import sys
import weakref
from pathlib import Path

import pytest

import cupy_stand_in
import vmpool
from dlpack_consumer import OnCpu, View, name_of
from vmpool import GrowableArray, _dlpack
from vmpool._extension import RawVector

pytestmark = pytest.mark.usefixtures("installed")
either_capsule = pytest.mark.parametrize("max_version", [None, (1, 0)])
MIB = 2**20


def sized(dtype="float32", rows=5):
    array = GrowableArray(MIB, dtype, row_shape=(3, 4))
    array.resize(rows)
    return array


@pytest.fixture
def uses(monkeypatch):
    """The streams given to `RawVector.use_on`. Python can make none on the host card."""
    streams = []
    monkeypatch.setattr(RawVector, "use_on", lambda _, stream: streams.append(stream))
    return streams


@either_capsule
def test_the_tensor_describes_the_array(max_version):
    with View(sized("bfloat16"), max_version=max_version) as view:
        tensor = view.tensor
        assert (view.shape, view.strides) == ((5, 3, 4), (12, 4, 1))
        assert (tensor.code, tensor.bits, tensor.lanes) == (4, 16, 1)
        assert (tensor.device[:], tensor.byte_offset, tensor.data % 256) == ([2, 1], 0, 0)


@pytest.mark.parametrize("max_version", [None, (0, 8)])
def test_an_old_consumer_gets_the_plain_capsule(max_version):
    assert name_of(sized().__dlpack__(max_version=max_version)) == b"dltensor"


@pytest.mark.parametrize("max_version", [(1, 0), (1, 3), (2, 0)])
def test_a_new_consumer_gets_a_writable_tensor_of_version_1(max_version):
    with View(sized(), max_version=max_version) as view:
        assert (view.managed.version[:], view.managed.flags) == ([1, 1], 0)


def test_an_empty_tensor_has_no_address():
    with View(sized(rows=0)) as view:
        assert (view.tensor.data, view.shape) == (None, (0, 3, 4))


@pytest.mark.parametrize(
    "name", [it for it in _dlpack.DTYPES if it[:6] not in ("bfloat", "float8")]
)
@pytest.mark.parametrize("is_versioned", [False, True])
def test_numpy_reads_each_of_its_types_and_frees_the_array(name, is_versioned):
    numpy = pytest.importorskip("numpy", minversion="2.2.5")
    array = sized(getattr(numpy, name))
    expected = numpy.arange(60).reshape(5, 3, 4).astype(name)
    numpy.from_dlpack(OnCpu(array))[:] = expected
    view = numpy.from_dlpack(OnCpu(array, is_versioned=is_versioned))
    del array
    assert (view.dtype, view.tolist()) == (expected.dtype, expected.tolist())
    assert vmpool.stats().live_blocks == 1
    del view
    assert vmpool.stats().live_blocks == 0


def test_a_numpy_dtype_must_have_the_machine_s_byte_order():
    dtype = pytest.importorskip("numpy").dtype("int32")
    assert "dtype=int32" in repr(sized(dtype))
    with pytest.raises(ValueError, match="dtype must be"):
        sized(dtype.newbyteorder())


@either_capsule
def test_a_capsule_that_nobody_takes_frees_its_share(max_version):
    capsule = sized().__dlpack__(max_version=max_version)
    assert vmpool.stats().live_blocks == 1
    del capsule
    assert vmpool.stats().live_blocks == 0
    with pytest.raises(ZeroDivisionError):
        print(sized().__dlpack__(max_version=max_version), 1 / 0)
    assert vmpool.stats().live_blocks == 0


@either_capsule
def test_the_deleter_runs_on_a_foreign_thread_while_python_keeps_the_gil(max_version):
    view, thread = View(sized(), max_version=max_version), ctypes.c_ulong()
    assert vmpool.stats().live_blocks == 1
    libc = ctypes.PyDLL(None)
    start = (view.managed.deleter, ctypes.byref(view.managed))
    assert libc.pthread_create(ctypes.byref(thread), None, *start) == 0
    assert libc.pthread_join(thread, None) == 0
    assert vmpool.stats().live_blocks == 0


def test_views_may_go_as_python_exits_and_afterwards():
    command = [sys.executable, Path(__file__).with_name("array_exit_job.py")]
    result = subprocess.run(command, capture_output=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize("stream", [None, -1, 1, 2])
def test_the_library_takes_each_special_stream(stream):
    array = sized()
    with View(array, stream=stream) as view:
        array.resize(MIB)
        assert view.shape == (5, 3, 4)


@pytest.mark.parametrize(("stream", "used"), [(None, [1]), (-1, []), (2, [2]), (0x70, [0x70])])
def test_the_consumer_s_stream_is_ordered(uses, stream, used):
    sized().__dlpack__(stream=stream)
    assert uses == used


def test_streams_wait_again_whenever_the_capacity_grows(uses):
    array = sized()
    for stream in (1, 2, 0x70, 0x80, 0x70):
        array.__dlpack__(stream=stream)
    for grow in (array.resize, array.reserve):
        uses.clear()
        grow(array.capacity)
        assert uses == []
        grow(array.capacity + 1)
        assert sorted(uses) == [0x70, 0x80]


def test_a_growth_counts_only_once_every_stream_has_waited(uses, monkeypatch):
    def refuse(*_):
        raise vmpool.Error("capturing")

    array = sized()
    array.__dlpack__(stream=0x70)
    capacity = array.capacity
    with monkeypatch.context() as patch:
        patch.setattr(RawVector, "use_on", refuse)
        for grow in (array.resize, array.reserve):
            with pytest.raises(vmpool.Error, match="capturing"):
                grow(MIB // 2)
            assert (len(array), array.capacity) == (5, capacity)
    uses.clear()
    array.resize(capacity + 1)
    assert uses == [0x70]


@pytest.mark.usefixtures("uses")
@pytest.mark.parametrize("last", ["array", "view"])
def test_cupy_s_stream_goes_after_the_memory(stand_in, last):
    live_at_end = []

    class Stream(cupy_stand_in.Stream):
        ptr = 0x70

        def __del__(self):
            live_at_end.append(vmpool.stats().live_blocks)

    stand_in.cuda.streams[1] = Stream()
    users = {"array": sized()}
    users["view"] = users["array"].__dlpack__(stream=0x70)
    stand_in.cuda.streams[1] = None
    cycle = [users.pop(last)]
    cycle.append(cycle)
    users.clear()
    gc.collect()
    assert live_at_end == []
    del cycle
    gc.collect()
    if last == "view":  # Its deleter leaves the stream to the next array.
        GrowableArray(1, "int8", device=0)
    assert live_at_end == [0]


@pytest.mark.usefixtures("uses")
def test_a_cupy_stream_that_is_not_the_consumer_s_is_not_kept(stand_in):
    array, alive = sized(), weakref.ref(stand_in.cuda.streams[1])
    array.__dlpack__(stream=0x70)
    stand_in.cuda.streams[1] = None
    assert alive() is None


@pytest.mark.parametrize("kind", [int, enum.IntEnum("A", "CPU CUDA"), enum.Enum("B", "CPU CUDA")])
def test_its_own_device_and_no_copy_may_be_asked_for(kind):
    with View(sized(), dl_device=(kind(2), 1), copy=False) as view:
        assert view.tensor.device[:] == [2, 1]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"stream": 0}, ValueError, "1 for the legacy default stream"),
        ({"stream": -2}, ValueError, "not -2"),
        ({"stream": 2**64 + 1}, ValueError, "stream must be"),
        ({"stream": object()}, TypeError, "stream must be"),
        ({"stream": 0x1234}, vmpool.Error, "INVALID_HANDLE"),
        ({"max_version": 1}, TypeError, "max_version must be"),
        ({"max_version": ("1", "0")}, TypeError, "max_version must be"),
        ({"dl_device": (1, 0)}, BufferError, "cannot go to"),
        ({"dl_device": (2, 0)}, BufferError, "cannot go to"),
        ({"dl_device": 1}, TypeError, "dl_device must be"),
        ({"copy": True}, BufferError, "no copy"),
    ],
)
def test_a_refused_view_leaves_no_trace(arguments, error, message):
    array = sized()
    with pytest.raises(error, match=message):
        array.__dlpack__(**arguments)
    array.resize(MIB)
    array.resize(0)
    assert len(array) == 0
