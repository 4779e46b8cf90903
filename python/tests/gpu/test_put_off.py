"""Needless calls of `empty_cache` and `free_all_blocks` are put off, and hand-overs stay real.

The card must have no other process on it.
"""

import contextlib
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import cupy
import outsider
import pytest
import torch
from features_job import own_allocator

import vmpool
from vmpool._installation import installation

pytestmark = pytest.mark.usefixtures("pool")
GIB = 2**30
SLACK = GIB // 4


class Torch:
    empty = staticmethod(torch.cuda.empty_cache)

    def work(self):
        assert torch.ones(GIB, dtype=torch.uint8, device="cuda")[-1].item() == 1


class Cupy:
    def empty(self):
        cupy.get_default_memory_pool().free_all_blocks()

    def work(self):
        assert cupy.ones(GIB, cupy.uint8)[-1].item() == 1


def peek():
    return installation.pools[0].stats(peek=True)


class Loop:
    def __init__(self, framework):
        self.framework = framework
        wait_until(lambda: self.run(1))  # The kernels are loaded, and the last neighbour has left.
        vmpool.trim()
        self.held, self.free = peek().held_bytes, outsider.free_bytes()

    def run(self, steps, after=lambda: None):
        """Returns how many calls were put off."""
        before = peek().trims_put_off
        for _ in range(steps):
            self.framework.work()
            self.framework.empty()
            after()
        return peek().trims_put_off - before

    def leave_pending(self):
        assert self.run(50) >= 48  # An earlier case of the same test may have proved the place.
        assert outsider.free_bytes() < self.free - GIB + SLACK

    def is_gone(self):
        return peek().held_bytes < self.held + SLACK and outsider.free_bytes() > self.free - SLACK


@pytest.fixture(params=[Torch, Cupy])
def loop(request, pool):
    return Loop(request.param())


@contextlib.contextmanager
def other_process():
    """Yields a function that gives the free bytes as it sees them. It has no context until then."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-S", outsider.__file__], **pipes) as process:

        def ask():
            print(file=process.stdin, flush=True)
            return int(process.stdout.readline())

        yield ask


def wait_until(condition, meanwhile=lambda: time.sleep(0.01), seconds=3):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        meanwhile()


def test_after_a_call_from_another_place_malloc_and_nvml_find_it_gone(loop):
    nvml_free = outsider.nvml_free_bytes()
    loop.leave_pending()
    assert not outsider.can_malloc(loop.free - SLACK)
    loop.framework.empty()
    assert outsider.nvml_free_bytes() > nvml_free - SLACK
    assert outsider.can_malloc(loop.free - SLACK)


def test_after_a_call_from_another_place_another_process_finds_it_gone(loop):
    with other_process() as free_bytes:
        loop.leave_pending()
        loop.framework.empty()
        assert loop.is_gone()
        seen = free_bytes()
        vmpool.trim()
        assert seen > free_bytes() - SLACK


def pynvml_free_bytes():
    pynvml = pytest.importorskip("pynvml")
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).free


FIGURES = {
    "mem_get_info": lambda: torch.cuda.mem_get_info()[0],
    "get_memory_info": lambda: torch.accelerator.get_memory_info()[0],
    "memory_reserved": torch.cuda.memory_reserved,
    "memGetInfo": lambda: cupy.cuda.runtime.memGetInfo()[0],
    "mem_info": lambda: cupy.cuda.Device().mem_info[0],
    "total_bytes": lambda: cupy.get_default_memory_pool().total_bytes(),
    "stats": lambda: vmpool.stats().held_bytes,
    "pynvml": pynvml_free_bytes,
}


@pytest.mark.parametrize("name", FIGURES)
def test_with_no_further_call_a_figure_finds_it_gone(loop, name):
    before = FIGURES[name]()
    loop.leave_pending()
    assert abs(FIGURES[name]() - before) < SLACK


def test_with_no_further_call_a_mem_pools_own_allocator_finds_it_gone(loop):
    allocator, calls = own_allocator()
    mem_pool = torch.cuda.MemPool(allocator.allocator())
    with torch.cuda.use_mem_pool(mem_pool):
        first = torch.empty(1, device="cuda")
    loop.leave_pending()
    with torch.cuda.use_mem_pool(mem_pool):
        second = torch.empty(2**22, device="cuda")
        assert loop.is_gone() and calls()[0] == [2, 16]
    del first, second, mem_pool


def start_process(method):
    multiprocessing.get_context(method).Process(target=os.getpid).start()


CHILDREN = {
    "subprocess": lambda: subprocess.run("true"),
    "system": lambda: os.system("true"),
    "posix_spawn": lambda: os.waitpid(os.posix_spawnp("true", ["true"], {}), 0),
    "fork": lambda: os.waitpid(os.fork() or os._exit(0), 0),
    "spawn": lambda: start_process("spawn"),
    "forkserver": lambda: start_process("forkserver"),
}


@pytest.mark.parametrize("name", CHILDREN)
def test_with_no_further_call_a_new_child_finds_it_gone(loop, name):
    loop.leave_pending()
    CHILDREN[name]()
    assert loop.is_gone()
    for child in multiprocessing.active_children():
        child.join()


def test_an_idle_pool_gives_it_back(loop):
    loop.leave_pending()
    wait_until(loop.is_gone)


def test_a_loop_that_hands_over_at_every_step_is_never_put_off(loop):
    def hand_over():
        _small = torch.empty(1, device="cuda")  # The pool regrows a little first.
        assert loop.is_gone() and outsider.can_malloc(GIB)

    assert loop.run(20, hand_over) == 0


def test_a_loop_that_starts_to_hand_over_is_real_from_its_next_call(loop):
    gone = []

    def hand_over_later():
        gone.append(loop.is_gone())
        assert len(gone) < 10 or outsider.can_malloc(GIB)

    loop.run(15, hand_over_later)
    assert gone == [True] * 2 + [False] * 8 + [True] * 5


def test_no_call_is_put_off_while_a_second_process_is_on_the_card(loop):
    with other_process() as free_bytes:
        free_bytes()
        assert loop.run(20) == 0
    wait_until(lambda: loop.run(1))


def test_a_process_that_arrives_while_the_pool_is_busy_gets_it(loop):
    with other_process() as free_bytes, ThreadPoolExecutor() as threads:
        loop.leave_pending()
        arrival = threads.submit(free_bytes)
        wait_until(lambda: peek().held_bytes < loop.held + SLACK, lambda: cupy.empty(1))
        assert arrival.result() > 0


@pytest.mark.parametrize("empty", [torch.accelerator.empty_cache, vmpool.trim])
def test_the_accelerators_call_is_put_off_and_trim_never(empty):
    loop = Loop(Torch())
    loop.framework.empty = empty
    assert loop.run(10) == (0 if empty is vmpool.trim else 8)


def test_a_capture_completes_it_and_is_unharmed():
    loop, graph, tensor = Loop(Torch()), torch.cuda.CUDAGraph(), torch.ones(8, device="cuda") + 1
    loop.leave_pending()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        assert loop.is_gone()
        result = tensor + 1
        for _ in range(2):
            torch.cuda.empty_cache()  # It looks for neighbours.
        graph.capture_end()
    graph.replay()
    assert result.tolist() == [3] * 8


@pytest.mark.filterwarnings("error::UserWarning")
def test_compiled_code_may_call_it():
    @torch.compile(backend="eager")
    def step(tensor):
        tensor = tensor + 1
        torch.cuda.empty_cache()
        return tensor * (torch.cuda.mem_get_info()[0] > 0)

    assert step(torch.ones(2, device="cuda")).tolist() == [2, 2]


LONE_NVML = """
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(char* id, void** card) { return 0; }
int nvmlDeviceGetComputeRunningProcesses_v3(void* card, int* len, void* to) { *len = 1; return 0; }
int nvmlDeviceGetGraphicsRunningProcesses_v3(void* card, int* len, void* to) { *len = 0; return 0; }
"""


def test_under_vmpool_run_a_malloc_that_would_fail_completes_it(tmp_path):
    """The child gets an NVML that overlooks this process, or it would put nothing off."""
    nvml = tmp_path / "nvml.so"
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1", "-xc", "-", "-o", nvml]
    subprocess.run(command, input=LONE_NVML, text=True, check=True)
    source = """
import ctypes, sys
ctypes.CDLL(sys.argv[1])
import cupy, outsider, vmpool
vmpool.install("cupy")
pool = cupy.get_default_memory_pool()
outsider.open_context()
free = outsider.free_bytes()
for _ in range(10):
    cupy.empty(2**32, cupy.uint8)
    pool.free_all_blocks()
print(vmpool._installation.installation.pools[0].stats(peek=True).held_bytes >= 2**32)
print(outsider.can_malloc(free - 2**30))
"""
    command = [shutil.which("vmpool"), "run", sys.executable, "-c", source, nvml]
    result = subprocess.run(command, cwd=os.path.dirname(__file__), capture_output=True, text=True)
    assert result.stdout.split() == ["True", "True"], result.stderr
