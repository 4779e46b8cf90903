"""CuPy's default pool, hooks and captures, on the host backend and with a stand-in for CuPy."""

import ctypes
import importlib
import os
import sys

import pytest

from vmpool._extension import retype
from vmpool._installation import installation

MIB = 2**20


@pytest.fixture
def default(stand_in, request):
    """A reference to the default pool from before the pools were attached."""
    pool = stand_in.get_default_memory_pool()
    request.getfixturevalue("cuda")
    return pool


@pytest.fixture
def stream(cuda):
    cuda.streams[0] = cuda.stream._BaseStream()
    return cuda.streams[0]


def recorder(cuda, calls):
    class Recorder(cuda.MemoryHook):
        def __getattr__(self, name):
            return lambda **fields: calls.append((name, fields))

    return Recorder()


def test_the_default_pool_counts_the_arrays_of_the_current_device(default, cuda, pools):
    _arrays = [default.malloc(1), cuda.alloc(513)]
    assert (default.used_bytes(), default.total_bytes()) == (1536, pools[0].stats().held_bytes)
    assert default.free_bytes() == default.total_bytes() - 1536
    cuda.device = 1
    assert (default.used_bytes(), default.total_bytes()) == (0, 0)


def test_another_framework_s_memory_is_neither_used_nor_free(default, pools):
    _tensor, _array = pools[0].alloc(8 * MIB, 0, None), default.malloc(4 * MIB)
    default.free_all_blocks()
    assert (default.used_bytes(), default.free_bytes()) == (4 * MIB, 0)


def test_free_all_blocks_waits_and_empties_the_pool(default, cuda, pools):
    default.malloc(32 * MIB)
    assert default.n_free_blocks() == 16
    default.free_all_blocks()
    assert (default.n_free_blocks(), pools[0].stats().held_bytes, cuda.waits) == (0, 0, [0])


def test_a_limit_is_exact_for_arrays_and_bounds_the_pool(default, cuda, pools):
    default.set_limit(1024)
    assert (default.get_limit(), pools[0].stats().limit_bytes) == (1024, 2 * MIB)
    _array = cuda.alloc(1000)
    with pytest.raises(cuda.memory.OutOfMemoryError) as raised:
        cuda.alloc(1)
    assert (raised.value.args, default.used_bytes()) == ((1, 1000, 1024), 1024)
    default.set_limit(0)
    assert (default.get_limit(), cuda.alloc(32 * MIB).mem.size) == (64 * MIB, 32 * MIB)


def test_a_limit_spares_another_framework(default, cuda, pools):
    default.set_limit(MIB)
    pools[0].share()
    assert pools[0].alloc(32 * MIB, 0, None).address
    with pytest.raises(cuda.memory.OutOfMemoryError):
        cuda.alloc(MIB + 1)


def test_a_limit_from_before_installation_holds(stand_in, request):
    stand_in.get_default_memory_pool().set_limit(MIB)
    with pytest.raises(MemoryError):
        request.getfixturevalue("cuda").alloc(MIB + 1)


def test_hooks_are_called_while_they_are_entered(cuda, pools):
    calls = []
    with recorder(cuda, calls):
        pointer = cuda.alloc(1000)
        found = {"mem_ptr": pointer.ptr, "pmem_id": id(pointer.mem)}
        del pointer
    cuda.alloc(1000)
    block = {"device_id": 0, "mem_size": 1024}
    growth = {"device_id": 0, "mem_size": pools[0].stats().held_bytes}
    assert calls == [
        ("malloc_preprocess", block | {"size": 1000}),
        ("alloc_preprocess", growth),
        ("alloc_postprocess", growth | {"mem_ptr": found["mem_ptr"]}),
        ("malloc_postprocess", block | {"size": 1000} | found),
        ("free_preprocess", block | found),
        ("free_postprocess", block | found),
    ]
    assert pools[0].stats().live_blocks == 0


def test_once_hooks_have_left_the_package_s_python_runs_no_more(cuda):
    with recorder(cuda, []):
        cuda.alloc(1)
    cuda.alloc(1)
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    cuda.alloc(1)
    sys.setprofile(None)
    assert files == {__file__, sys.modules["cupy_stand_in"].__file__}


def test_a_hooked_free_leaves_an_exception_in_flight_alone(cuda):
    calls = []
    with recorder(cuda, calls), pytest.raises(ZeroDivisionError):
        print(cuda.alloc(1), 1 / 0)
    assert calls[-1][0] == "free_postprocess"


def test_a_hook_that_fails_in_a_free_is_reported_and_leaks_nothing(cuda, pools, monkeypatch):
    pointer, reported = cuda.alloc(1), []
    monkeypatch.setattr(sys, "unraisablehook", lambda it: reported.append(it.exc_type))
    with cuda.MemoryHook():
        del pointer
    assert (reported, pools[0].stats().live_blocks) == ([AttributeError], 0)


def test_a_graph_keeps_its_memory_until_it_goes(cuda, stream):
    stream.begin_capture()
    assert len({cuda.alloc(48 * MIB).ptr for _ in range(3)}) == 1
    graph = stream.end_capture()
    with pytest.raises(MemoryError):
        cuda.alloc(48 * MIB)
    assert cuda.waits == []
    del graph
    assert (cuda.alloc(48 * MIB).mem.size, cuda.waits) == (48 * MIB, [0])


def test_a_graph_keeps_an_older_array_of_another_stream(default, cuda, pools, request):
    older = cuda.alloc(1000)
    stream = request.getfixturevalue("stream")
    stream.begin_capture()
    del older
    default.free_all_blocks()
    graph = stream.end_capture()
    assert (default.used_bytes(), pools[0].stats().live_bytes, cuda.waits) == (0, 1000, [])
    del graph
    default.free_all_blocks()
    assert pools[0].stats().held_bytes == 0


@pytest.mark.parametrize("then", ["nothing", "a second end", "another capture"])
def test_a_capture_ended_by_cuda_s_own_call_has_its_memory_until_the_graph_goes(cuda, stream, then):
    stream.begin_capture()
    cuda.alloc(48 * MIB)
    cuda.captures.clear()
    if then == "a second end":
        with pytest.raises(KeyError):
            stream.end_capture()
    elif then == "another capture":
        cuda.captures[stream.ptr] = 2
    with pytest.raises(MemoryError):
        cuda.alloc(48 * MIB)
    cuda.captures.clear()
    claim, end = cuda.claims.pop()
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(end)(claim)
    assert cuda.alloc(48 * MIB).mem.size == 48 * MIB


def test_a_visit_to_another_device_leaves_a_per_thread_capture_open(cuda, pools, stream):
    older = cuda.alloc(1000)
    stream.begin_capture()
    cuda.device, number = 1, cuda.captures.pop(stream.ptr)
    cuda.alloc(1000)
    cuda.device, cuda.captures[stream.ptr] = 0, number
    del older
    assert pools[0].stats().live_bytes == 1000
    stream.end_capture()


def test_a_forked_child_has_none_of_its_parent_s_captures(stream, monkeypatch):
    framework = sys.modules["vmpool._cupy"]
    monkeypatch.setattr(installation, "frameworks", {"cupy": framework})
    stream.begin_capture()
    if (child := os.fork()) == 0:
        os._exit(framework._allocator.captures.is_any_open())
    assert (os.waitpid(child, 0)[1], framework._allocator.captures.is_any_open()) == (0, True)
    stream.end_capture()


@pytest.mark.parametrize("first", ["array", "method", "hook", "capture"])
@pytest.mark.parametrize("succeeds", [True, False])
def test_installation_waits_for_the_first_use(stand_in, pools, first, succeeds):
    cuda, attempts = stand_in.cuda, []

    def install():
        attempts.append(first)
        if succeeds:
            sys.modules["vmpool._cupy"].attach(pools)
        return succeeds

    importlib.import_module("vmpool._cupy.lazy").install_at_first_use(install)
    assert attempts == []
    {
        "array": lambda: cuda.alloc(1),
        "method": lambda: stand_in.get_default_memory_pool().total_bytes(),
        "hook": lambda: recorder(cuda, []).__enter__().__exit__(),
        "capture": lambda: (it := cuda.stream._BaseStream()).begin_capture() or it.end_capture(),
    }[first]()
    _array = cuda.alloc(1000)
    assert (attempts, pools[0].stats().live_bytes) == ([first], 1000 * succeeds)
    assert cuda.get_allocator() == stand_in.get_default_memory_pool().malloc


def test_an_object_cannot_get_a_class_of_another_layout():
    class Wider(list):
        __slots__ = ("field",)

    class Same(list):
        __slots__ = ()

    for instance, wrong in [([], Wider), (Wider(), Same), ({}, Same)]:
        with pytest.raises(TypeError, match="differ in layout"):
            retype(instance, wrong)
