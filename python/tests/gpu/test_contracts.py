"""What PyTorch, NCCL and CuPy expect of an allocator. Each case is a program of its own."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

START = """
import gc, os, sys, threading, torch, vmpool
vmpool.install("torch", limit="1GiB")
MIB = 2**20
def empty(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")
"""
CUPY = """
import gc, threading, cupy, vmpool
from cupy.cuda import runtime
vmpool.install("cupy")
default, stream = cupy.get_default_memory_pool(), cupy.cuda.Stream(non_blocking=True)
"""
CASES = {}

CASES["devices_can_be_chosen_after_install"] = f"""
import os
visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
{START}
os.environ["CUDA_VISIBLE_DEVICES"] = visible
tensor = empty(1000)
assert vmpool.stats(0).live_bytes == 1000
"""

CASES["a_child_forked_after_install_can_use_the_gpu"] = f"""{START}
if os.fork() == 0:
    tensor = empty(1000)
    os._exit(vmpool.stats().live_bytes != 1000)
assert os.wait()[1] == 0
"""

CASES["caching_can_be_turned_off_before_install"] = f"""
import os
os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
{START}
tensor = empty(MIB)
assert (torch.cuda.get_allocator_backend(), vmpool.stats().held_bytes) == ("native", 0)
"""

CASES["caching_can_be_turned_off_after_install"] = f"""{START}
os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
tensor = empty(MIB)
assert (torch.cuda.get_allocator_backend(), vmpool.stats().held_bytes) == ("native", 0)
assert torch.cuda.memory_reserved() == 0
"""

CASES["running_out_says_first_what_would_fit"] = f"""{START}
kept = empty(24 * MIB)
empty(900 * MIB)
try:
    empty(1536 * MIB)
except torch.OutOfMemoryError as error:
    text = str(error)
start = "CUDA out of memory. Tried to allocate 1.50 GiB, but only 1000.00 MiB would fit"
assert text.startswith(start), text
"""

CASES["a_daemon_thread_allocates_as_python_exits"] = f"""{START}
started = threading.Event()
def allocate():
    for step in range(10**9):
        empty(1 + step**3 % (64 * MIB))
        started.set()
threading.Thread(target=allocate, daemon=True).start()
started.wait()
"""

CASES["a_users_allocator_may_collect_garbage"] = f"""{START}
import ctypes
driver, plain, calls = ctypes.CDLL("libcuda.so.1"), torch.cuda.MemPool(), []
with torch.cuda.use_mem_pool(plain):
    garbage = [empty(MIB), empty(MIB)]
@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
def make(size, device, stream):
    garbage.pop()
    address = ctypes.c_void_p()
    calls.append(driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size)))
    return address.value
@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
def release(address, size, device, stream):
    garbage.pop()
    calls.append(driver.cuMemFree_v2(ctypes.c_void_p(address)))
torch.cuda.synchronize()
addresses = (ctypes.cast(it, ctypes.c_void_p).value for it in (make, release))
own = torch._C._cuda_customAllocator(*addresses)
pool = torch.cuda.MemPool(own)
with torch.cuda.use_mem_pool(pool):
    empty(MIB)
del pool
torch.cuda.empty_cache()
assert (garbage, calls) == ([], [0, 0]), calls
"""

CASES["nccl_s_hook_registers_nothing_and_snapshots_stay_whole"] = f"""{START}
import torch.distributed as dist
os.environ["TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"] = "1"
device, before = torch.device("cuda", 0), empty(40 * MIB)
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
backend, pool = dist.group.WORLD._get_backend(device), torch.cuda.MemPool()
with torch.cuda.use_mem_pool(pool):
    tensor = torch.ones(16 * MIB, device=device)
backend.register_mem_pool(pool)
dist.all_reduce(tensor)
del before
assert tensor.max().item() == 1
assert sum(it["total_size"] for it in torch.cuda.memory_snapshot()) == torch.cuda.memory_reserved()
backend.deregister_mem_pool(pool)
dist.destroy_process_group()
"""

CASES["record_stream_on_a_view_delays_its_array_s_reuse"] = f"""{START}
def view_of(value):
    array = vmpool.GrowableArray(64 * MIB, "uint8")
    array.resize(64 * MIB)
    return torch.from_dlpack(array).fill_(value)
view, seen, side = view_of(1), empty(64 * MIB), torch.cuda.Stream()
seen.copy_(view)
torch.cuda.synchronize()
view.record_stream(side)
with torch.cuda.stream(side):
    torch.cuda._sleep(10**9)
    seen.copy_(view)
del view
others = [view_of(2) for _ in range(4)]
torch.cuda.synchronize()
assert seen.max().item() == 1
"""

CASES["a_cupy_callback_may_hold_the_last_array"] = f"""{CUPY}
may_run, seen = threading.Event(), []
with stream:
    array = cupy.empty(1000, cupy.uint8)
stream.launch_host_func(lambda array: may_run.wait() and seen.append(array.size), array)
del array
may_run.set()
stream.synchronize()
assert (seen, vmpool.stats().live_bytes) == ([1000], 1000), (seen, vmpool.stats())
default.free_all_blocks()
assert vmpool.stats().live_bytes == 0
"""

CASES["a_graph_from_cuda_s_own_call_gives_its_memory_back"] = f"""{CUPY}
import time
with stream:
    stream.begin_capture()
    cupy.empty(2**26, cupy.uint8).data.memset_async(1, 2**26, stream)
    graph = runtime.streamEndCapture(stream.ptr)
default.free_all_blocks()
assert vmpool.stats().held_bytes >= 2**26
runtime.graphDestroy(graph)
deadline = time.monotonic() + 10
while vmpool.stats().held_bytes >= 2**26:  # The driver tells of it from a thread of its own.
    assert time.monotonic() < deadline
    default.free_all_blocks()
"""


def run(source):
    return subprocess.run(
        [sys.executable, "-c", source], capture_output=True, text=True, timeout=240
    )


@pytest.fixture(scope="module")
def results(request):
    """The chosen cases all start at once, since most of their time goes on importing."""
    ours = [item for item in request.session.items if item.module is request.module]
    with ThreadPoolExecutor(os.cpu_count()) as jobs:
        yield {
            it: jobs.submit(run, CASES[it]) for it in (it.callspec.params["case"] for it in ours)
        }


@pytest.mark.parametrize("case", CASES)
def test_contract(case, results):
    result = results[case].result()
    assert result.returncode == 0, result.stderr
