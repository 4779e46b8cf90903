"""Large copies between tensors, which vmpool's kernel does."""

from collections.abc import Callable

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

pytestmark = pytest.mark.usefixtures("pool")
LARGE = 16 * 2**20  # The shortest copy that the kernel takes.


def noise(size: int) -> torch.Tensor:
    """Bytes that are never 0."""
    return torch.randint(1, 256, (size,), dtype=torch.uint8, device="cuda")


def uses_the_kernel(copy: Callable[[], object]) -> bool:
    with profile(activities=[ProfilerActivity.CUDA]) as recording:
        copy()
        torch.cuda.synchronize()
    return any(event.name == "vmpool_copy" for event in recording.events())


@pytest.mark.parametrize(("to", "start"), [(0, 0), (1, 1), (15, 31), (24, 8), (0, 4), (3, 0)])
@pytest.mark.parametrize("size", [LARGE - 1, LARGE, LARGE + 1, LARGE + 17, 3 * LARGE + 4095])
def test_a_copy_moves_its_own_bytes_and_no_others(to: int, start: int, size: int) -> None:
    source = noise(size + 64)
    target = torch.zeros_like(source)
    target[to : to + size].copy_(source[start : start + size])
    assert torch.equal(target[to : to + size], source[start : start + size])
    assert target.count_nonzero() == size


def test_only_a_large_copy_uses_the_kernel() -> None:
    source, target = noise(LARGE), noise(LARGE)
    assert uses_the_kernel(lambda: target.copy_(source))
    assert not uses_the_kernel(lambda: target[16:].copy_(source[16:]))


def test_a_lazy_clone_is_copied_at_its_first_write() -> None:
    source = noise(LARGE)
    clone = torch._lazy_clone(source)
    assert uses_the_kernel(lambda: clone.sub_(1))
    assert torch.equal(clone + 1, source)


def test_a_copy_keeps_its_place_on_a_side_stream() -> None:
    with torch.cuda.stream(torch.cuda.Stream()):
        source, target = noise(LARGE), noise(LARGE)
        torch.cuda._sleep(10**8)
        source.fill_(7)
        target.copy_(source)
        source.fill_(8)
        assert (target == 7).all()


def test_a_captured_copy_runs_at_each_replay() -> None:
    source, target = noise(LARGE + 5), noise(LARGE + 5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        target.copy_(source)
    for _ in range(2):
        source.random_(1, 256)
        assert not torch.equal(target, source)
        graph.replay()
        assert torch.equal(target, source)
