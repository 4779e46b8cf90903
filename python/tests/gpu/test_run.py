"""`vmpool run` on real frameworks and tools. It also needs Numba, nvcc and compute-sanitizer."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

RUN = [str(Path(sysconfig.get_path("scripts"), "vmpool")), "run"]
MODULE = [sys.executable, "-m", "vmpool"]
DEMOS = Path(__file__).parents[3] / "crates/preload/demos"

THREE_LIBRARIES = """
import cupy, torch
from numba import cuda
GIB = 2**30
def with_numba(size):
    return cuda.device_array(size, "uint8")
def with_torch(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")
def with_cupy(size):
    return cupy.empty(size, "uint8")
def fits(make, size):
    try:
        make(size)
    except Exception:
        return False
    finally:
        cuda.current_context().deallocations.clear()
    return True
assert torch.ones(1, device="cuda").item() == 1 and torch.cuda.get_allocator_backend() == "vmpool"
"""


def execute(*command, **variables):
    environment = os.environ | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


def succeed(*command):
    done = execute(*command)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demos")
    for name in ("planted", "processes"):
        succeed("nvcc", "-std=c++17", "-arch=native", DEMOS / f"{name}.cu", "-o", folder / name)
    return folder


def test_one_limit_binds_pytorch_cupy_and_numba():
    source = """
assert torch.cuda.mem_get_info()[1] == 4 * GIB
makers = [with_torch, with_cupy, with_numba]
for make in makers:
    held = make(3 * GIB)
    assert not any(fits(other, 2 * GIB) for other in makers)
    del held
    cuda.current_context().deallocations.clear()
    assert all(fits(other, 3 * GIB) for other in makers)
"""
    succeed(*RUN, "--limit=4GiB", sys.executable, "-c", THREE_LIBRARIES + source)


@pytest.mark.parametrize("launcher", [[*RUN, sys.executable], MODULE])
def test_numba_gets_what_pytorch_has_cached(launcher):
    source = """
most = torch.cuda.mem_get_info()[0] // 4 * 3
assert fits(with_torch, most) and fits(with_numba, most) and fits(with_torch, most)
"""
    succeed(*launcher, "-c", THREE_LIBRARIES + source)


@pytest.mark.parametrize("launcher", [RUN, MODULE])
def test_torchrun_s_ranks_get_a_percentage_of_the_card(launcher, tmp_path):
    job = tmp_path / "job.py"
    job.write_text("import torch, vmpool; torch.ones(1).cuda(); print(vmpool.stats().limit_bytes)")
    card = succeed(sys.executable, "-c", "import torch; print(torch.cuda.mem_get_info()[1])")
    torchrun = ["torchrun", "--standalone", "--local-addr=127.0.0.1", job]
    assert int(succeed(*launcher, "--limit=50%", *torchrun)) == int(card) // 2


def test_a_tensor_queue_works_with_the_hooks():
    job = [sys.executable, DEMOS / "tensor_queue.py"]
    assert succeed(*RUN, *job) == succeed(*job)


@pytest.mark.parametrize("bug", "01234")
def test_compute_sanitizer_finds_a_planted_bug_on_either_side_of_the_command(built, bug):
    sanitizer = ["compute-sanitizer", "--error-exitcode=9", "--target-processes=all"]
    for start in (sanitizer, [*sanitizer, *RUN], [*RUN, *sanitizer]):
        done = execute(*start, built / "planted", bug)
        assert done.returncode == 9, done.stdout + done.stderr
        assert (done.stdout + done.stderr).count("vmpool: under") == (start != sanitizer)


def test_a_process_without_vmpool_gets_the_drivers_error_for_a_handle(built):
    done = execute(*RUN, built / "processes", IMPORTER_PREFIX="env -u VMPOOL_RUN")
    assert (done.returncode, "invalid" in done.stderr) == (1, True), done.stderr
