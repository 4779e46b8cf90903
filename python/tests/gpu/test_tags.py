"""Tags under PyTorch and CuPy, and the pool beside other libraries."""

import subprocess
import sys
from pathlib import Path

import cupy
import pytest
import torch
from torch import nn

import vmpool

MIB = 2**20
HERE = Path(__file__).parent


def run(*arguments):
    result = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stdout + result.stderr


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def captured(tag, stream):
    """A model and its graph, made under `tag`. The stream has done no product before."""
    with vmpool.tag(tag), torch.no_grad(), torch.cuda.stream(stream):
        model = nn.Sequential(nn.Linear(2048, 2048), nn.Dropout(), nn.Linear(2048, 2048)).cuda()
        given = torch.ones(64, 2048, device="cuda")
        model(given)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            output = model(given)

    def replay():
        torch.manual_seed(0)
        graph.replay()
        return output.cpu()

    replay.keeps = model, given
    return replay


def test_each_model_replays_while_the_other_sleeps(pool):
    stream = torch.cuda.Stream()
    first = captured("first", stream)
    expected = first()
    vmpool.sleep(tag="first")
    second = captured("second", stream)
    assert torch.equal(second(), second())
    vmpool.sleep(tag="second")
    vmpool.wake(tag="first")
    assert torch.equal(first(), expected)
    vmpool.wake()


def test_gradients_and_arrays_have_the_tag(pool):
    weights = torch.ones(16 * MIB, device="cuda", requires_grad=True)
    with vmpool.tag("step"):
        weights.square().sum().backward()
        array = cupy.full(32 * MIB, 3, cupy.uint8)
    assert vmpool.stats().tags["step"].live_bytes == 96 * MIB
    vmpool.sleep(tag="step")
    assert weights.min().item() == 1
    vmpool.wake(tag="step")
    assert (weights.grad.min().item(), int(array.min())) == (2, 3)


def test_the_host_gets_its_memory_back_at_the_wake(pool):
    with vmpool.tag("blocks"):
        blocks = [torch.ones(8 * MIB, dtype=torch.uint8, device="cuda") for _ in range(32)]
    before = resident()
    vmpool.sleep(tag="blocks")
    assert resident() > before + 200 * MIB
    vmpool.wake(tag="blocks")
    assert resident() < before + 32 * MIB
    assert blocks[-1].min().item() == 1


@pytest.mark.parametrize("case", ["after_an_error", "with_overflow", "receiver_without_vmpool"])
def test_beside_others(case):
    run(HERE / "libraries_job.py", case)


def test_a_trainer_and_a_generator_take_turns():
    run(HERE.parents[1] / "examples/take_turns.py")
