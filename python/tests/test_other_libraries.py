"""A framework's pool beside another library, under both launchers, on the imitation driver."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

RUN = [str(Path(sysconfig.get_path("scripts"), "vmpool")), "run"]
MODULE = [sys.executable, "-m", "vmpool"]

TORCH = """
import sys, vmpool._installation
cuda = None
pools = []
def prepare(): pass
def attach(given): pools[:] = given
def after_fork(): pass
def empty(size): return pools[0].alloc(size, 0, None)
vmpool._installation.load_framework = sys.modules.get
"""

# The other library calls the driver itself.
PROLOGUE = """
import ctypes, torch
from ctypes import byref, c_size_t
MIB, OUT_OF_MEMORY = 2**20, 2
driver, context, block = ctypes.CDLL("libcuda.so.1"), c_size_t(), c_size_t()
driver.imitation_owns.restype = ctypes.c_bool
assert not (driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(byref(context), 0))
assert not driver.cuCtxSetCurrent(context)
def malloc(size): return driver.cuMemAlloc_v2(byref(block), c_size_t(size))
def reset():
    assert not driver.cuDevicePrimaryCtxReset_v2(0)
    assert not driver.cuDevicePrimaryCtxRetain(byref(context), 0)
    assert not driver.cuCtxSetCurrent(context)
def free_bytes():
    free, total = c_size_t(), c_size_t()
    assert not driver.cuMemGetInfo_v2(byref(free), byref(total))
    return free.value
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has the driver, and the stand-in for PyTorch."""
    command = ["cargo", "build", "--release", "--package=vmpool-imitation-driver"]
    output = subprocess.check_output([*command, "--message-format=json"], cwd=Path(__file__).parent)
    files = (name for line in output.splitlines() for name in json.loads(line).get("filenames", []))
    folder = tmp_path_factory.mktemp("libraries")
    (folder / "libcuda.so.1").symlink_to(next(it for it in files if it.endswith("_driver.so")))
    (folder / "torch.py").write_text(TORCH)
    return folder


@pytest.fixture
def run(folder):
    def run(launcher, source, cards=1):
        variables = dict.fromkeys(["LD_LIBRARY_PATH", "PYTHONPATH", "XDG_CACHE_HOME"], str(folder))
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(cards)))
        environment = os.environ | variables | {"IMITATION_DEVICES": str(cards)}
        command = [*launcher, "-c", PROLOGUE + source]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return done.stderr

    return run


@pytest.mark.parametrize("launcher", [[*RUN, sys.executable], MODULE])
def test_a_library_that_is_refused_gets_the_frameworks_cache(run, launcher):
    source = f"""
assert not driver.cuMemAllocManaged(byref(block), c_size_t(free_bytes() - 1024 * MIB), 1)
torch.empty(800 * MIB)
assert torch.pools[0].stats().held_bytes == 800 * MIB
assert not malloc(800 * MIB)
assert driver.imitation_owns(block) == {launcher == MODULE}
"""
    assert run(launcher, source) == ""


def test_one_limit_binds_the_framework_and_the_library(run):
    source = """
for _ in range(2):
    tensor = torch.empty(40 * MIB)
    assert malloc(40 * MIB) == OUT_OF_MEMORY and free_bytes() == 24 * MIB
    del tensor
    assert not malloc(40 * MIB)
    try:
        torch.empty(40 * MIB)
        raise AssertionError("it is over the limit")
    except MemoryError:
        pass
    assert not driver.cuMemFree_v2(block)
"""
    report = run([*RUN, "--limit=64MiB", "--report", sys.executable], source)
    assert "device 0, torch\n  peak         40.00 MiB live, 40.00 MiB held" in report
    assert "2 from the pool" in report


def test_a_frameworks_pool_keeps_out_of_a_context_that_is_reset(run):
    source = """
tensor = torch.empty(64 * MIB)
assert not driver.cuDevicePrimaryCtxReset_v2(0)
assert not driver.cuDevicePrimaryCtxRetain(byref(context), 0)
del tensor
assert not driver.cuCtxSetCurrent(context) and not malloc(free_bytes() + 64 * MIB)
assert driver.imitation_bad_handles() == 0
"""
    assert run(MODULE, source) == ""


def test_a_frameworks_block_has_a_legacy_handle_under_run(run):
    source = """
class Handle(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_char * 64)]
tensor, handle, start, size = torch.empty(70 * MIB + 1), Handle(), c_size_t(), c_size_t()
inner = c_size_t(tensor.address + 69 * MIB)
assert not driver.cuMemGetAddressRange_v2(byref(start), byref(size), inner)
assert (start.value, size.value) == (tensor.address, 70 * MIB + 1)
assert not driver.cuMemsetD8_v2(inner, 7, c_size_t(1)) and not driver.cuCtxSynchronize()
assert not driver.cuIpcGetMemHandle(byref(handle), start)
assert not driver.cuIpcOpenMemHandle_v2(byref(block), handle, 1)
byte, there = ctypes.c_byte(), c_size_t(block.value + 69 * MIB)
assert not driver.cuMemcpyDtoHAsync_v2(byref(byte), there, c_size_t(1), None) and byte.value == 7
"""
    assert run([*RUN, sys.executable], source) == ""


@pytest.mark.parametrize("launcher", [[*RUN, sys.executable], MODULE])
def test_a_framework_allocates_again_after_a_reset(run, launcher):
    source = """
torch.empty(64 * MIB)
reset()
torch.empty(64 * MIB)
"""
    assert run(launcher, source) == ""


def test_a_block_from_after_a_reset_is_not_unmapped_under_its_work(run):
    source = """
module, spin = c_size_t(), c_size_t()
first, tensor, last = (torch.empty(300_000) for _ in range(3))
del tensor
reset()
tensor = torch.empty(300_000)
assert not driver.cuModuleLoadData(byref(module), b"")
assert not driver.cuModuleGetFunction(byref(spin), module, b"spin")
assert not driver.cuLaunchKernel(spin, 1, 1, 1, 1, 1, 1, 0, None, None, None)
assert not driver.cuMemsetD8Async(c_size_t(tensor.address), 7, c_size_t(16), None)
del first, tensor, last
assert malloc(200 << 30) == OUT_OF_MEMORY
assert not driver.cuCtxSynchronize()
"""
    assert run(MODULE, source) == ""


def test_a_command_does_not_inherit_the_signals_that_python_ignores():
    status = subprocess.check_output([*MODULE, "cat", "/proc/self/status"], text=True, timeout=60)
    ignored = int(status.partition("SigIgn:")[2].split()[0], 16)
    assert not any(ignored >> (it - 1) & 1 for it in (signal.SIGPIPE, signal.SIGXFSZ))


def test_trims_and_the_limit_go_on_after_a_reset(run):
    source = """
pool = torch.pools[0]
pool.set_limit(128 * MIB)
for trim in (lambda: pool.request_trim(1), lambda: pool.request_trim(2), pool.trim):
    torch.empty(64 * MIB)
    trim()
    assert (pool.stats().held_bytes, pool.stats().limit_bytes) == (0, 128 * MIB)
    reset()
"""
    assert run(MODULE, source) == ""


def test_the_new_pool_gets_what_was_live_at_a_reset_and_is_freed_later(run):
    source = """
def leave(size):
    assert not driver.cuMemAllocManaged(byref(block), c_size_t(max(free_bytes() - size, 1)), 1)
leave(1024 * MIB)
old = torch.empty(800 * MIB)
reset()
leave(224 * MIB)
del old
torch.empty(800 * MIB)
"""
    assert run(MODULE, source) == ""


def test_a_reset_starts_a_second_trace_and_keeps_the_first(run, tmp_path):
    source = "torch.empty(1234); reset(); torch.empty(4321)"
    assert run([*MODULE, f"--trace={tmp_path}/run.trace"], source) == ""
    first, second = (tmp_path / name for name in ("run.trace", "run.trace.context2"))
    assert " 1234 " in first.read_text() and " 4321 " in second.read_text()


@pytest.mark.parametrize("launcher", [[*RUN, sys.executable], MODULE])
def test_a_peer_reaches_the_new_pool_after_a_reset(run, launcher):
    source = """
torch.pools[0].allow_peer(1)
for _ in range(2):
    reset()
    tensor, peer, byte = torch.empty(MIB), c_size_t(), ctypes.c_byte()
    there, one = c_size_t(tensor.address), c_size_t(1)
    assert not (driver.cuDevicePrimaryCtxRetain(byref(peer), 1) or driver.cuCtxSetCurrent(peer))
    assert not driver.cuMemsetD8Async(there, 7, one, None)
    assert not driver.cuMemcpyDtoHAsync_v2(byref(byte), there, one, None) and byte.value == 7
"""
    assert run(launcher, source, cards=2) == ""


@pytest.mark.parametrize("launcher", [[*RUN, sys.executable], MODULE])
def test_a_reset_gives_back_cache_that_work_is_queued_on(run, launcher):
    source = """
driver.imitation_bytes.restype = c_size_t
module, spin, before = c_size_t(), c_size_t(), driver.imitation_bytes()
tensor = torch.empty(64 * MIB)
assert not driver.cuModuleLoadData(byref(module), b"")
assert not driver.cuModuleGetFunction(byref(spin), module, b"spin")
assert not driver.cuLaunchKernel(spin, 1, 1, 1, 1, 1, 1, 0, None, None, None)
assert not driver.cuMemsetD8Async(c_size_t(tensor.address), 7, c_size_t(16), None)
del tensor
reset()
assert driver.imitation_bytes() == before
assert not driver.cuCtxSynchronize()
"""
    assert run(launcher, source) == ""


def test_a_reset_gives_back_the_cache_after_a_fault(run):
    source = """
driver.imitation_bytes.restype = c_size_t
before = driver.imitation_bytes()
torch.empty(64 * MIB)
driver.cuMemsetD8Async(c_size_t(512), 7, c_size_t(16), None)
assert driver.cuCtxSynchronize()
driver.cuDevicePrimaryCtxReset_v2(0)
assert driver.imitation_bytes() == before
"""
    assert run(MODULE, source) == ""


def test_a_trim_from_outside_works_after_a_reset(run):
    source = f"""
import os, subprocess
driver.imitation_bytes.restype = c_size_t
before, old = driver.imitation_bytes(), torch.empty(64 * MIB)
reset()
del old
subprocess.run([{RUN[0]!r}, "trim", str(os.getpid())], check=True)
assert driver.imitation_bytes() == before
"""
    assert run(MODULE, source) == ""
