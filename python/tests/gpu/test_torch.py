"""PyTorch's everyday calls, on vmpool."""

import threading

import cupy
import pytest
import torch

import vmpool

pytestmark = pytest.mark.usefixtures("pool")
MIB = 2**20


def filled(size, value=0):
    return torch.full((size,), value, dtype=torch.uint8, device="cuda")


def test_statistics_follow_tensors():
    assert torch.cuda.get_allocator_backend() == "vmpool"
    before = torch.cuda.memory_allocated()
    tensor = filled(300 * MIB + 1)
    assert torch.cuda.memory_allocated() == before + 300 * MIB + 512
    assert torch.cuda.memory_stats()["requested_bytes.all.current"] == vmpool.stats().live_bytes
    assert torch.accelerator.memory_allocated() == torch.cuda.memory_allocated()
    assert "live" in vmpool.report()
    assert torch.cuda.memory_reserved() == vmpool.stats().held_bytes > before + 300 * MIB
    del tensor
    assert torch.cuda.max_memory_allocated() > before + 300 * MIB
    torch.cuda.empty_cache()
    assert torch.cuda.max_memory_reserved() >= torch.cuda.memory_reserved() + 256 * MIB
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == before
    assert torch.cuda.max_memory_reserved() == torch.cuda.memory_reserved()
    filled(MIB)
    vmpool.reset_peaks()
    assert torch.cuda.max_memory_allocated() == before
    assert "Allocated memory" in torch.cuda.memory_summary()
    stats = torch.cuda.memory_stats()
    for name in (key.removesuffix(".peak") for key in stats if key.endswith(".peak")):
        assert stats[f"{name}.peak"] >= stats[f"{name}.current"] >= 0, name


def test_empty_tensors_hold_nothing():
    before = vmpool.stats().live_blocks
    tensor = torch.empty(0, 3, device="cuda")
    tensor.record_stream(torch.cuda.Stream())
    assert (tensor.data_ptr(), vmpool.stats().live_blocks) == (0, before)
    assert tensor.resize_(5).fill_(2).sum().item() == 10


def test_the_program_goes_on_after_running_out_of_memory(pool):
    kept = filled(pool // 2, 7)
    for size in (pool // 2 + MIB, 2**60):
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            filled(size)
    assert torch.cuda.memory_stats()["num_ooms"] >= 2
    assert filled(pool // 4, 1).max().item() == 1
    assert kept.min().item() == kept.max().item() == 7


def read_late(size, record, side):
    """What a slow stream reads from a tensor that was freed meanwhile, and its memory wanted."""
    seen, source = filled(size), filled(size, 1)
    seen.copy_(source)  # Loading a kernel would synchronise the streams.
    torch.cuda.synchronize()
    if record:
        source.record_stream(side)
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**9)
        seen.copy_(source)
    del source
    others = [filled(size, 2) for _ in range(8)]
    torch.cuda.synchronize()
    del others
    return seen.max().item()


@pytest.mark.parametrize("size", [4096, 64 * MIB])
@pytest.mark.parametrize("external", [False, True])
def test_record_stream_delays_reuse(size, external):
    owner = cupy.cuda.Stream(non_blocking=True)
    side = torch.cuda.ExternalStream(owner.ptr) if external else torch.cuda.Stream()
    assert read_late(size, False, side) == 2, "the race must be lost without record_stream"
    assert read_late(size, True, side) == 1


def test_cudnn_benchmark_picks_an_algorithm_within_the_limit():
    conv = torch.nn.Conv2d(32, 64, 3)
    images = torch.randn(8, 32, 64, 64)
    expected = conv(images)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        result = conv.cuda()(images.cuda())
        result.sum().backward()
    torch.testing.assert_close(result.cpu(), expected, atol=1e-3, rtol=1e-3)


def test_forked_data_loader_workers_leave_the_pool_alone():
    kept = filled(MIB, 3)
    inherited = [filled(MIB)]

    def drop_inherited(_worker):
        inherited.clear()

    loader = torch.utils.data.DataLoader(
        torch.arange(64),
        batch_size=8,
        num_workers=2,
        pin_memory=True,
        multiprocessing_context="fork",
        worker_init_fn=drop_inherited,
        timeout=30,
    )
    assert sum(batch.cuda(non_blocking=True).sum().item() for batch in loader) == 2016
    assert (kept.min().item(), inherited[0].max().item()) == (3, 0)


def test_threads_with_their_own_streams_keep_their_contents():
    intact = []

    def work(value):
        with torch.cuda.stream(torch.cuda.Stream()):
            for size in range(1, 40):
                tensor = filled(size**4 * 7, value)
                intact.append(tensor.min().item() == tensor.max().item() == value)

    threads = [threading.Thread(target=work, args=(value,)) for value in range(1, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert intact == [True] * 4 * 39


def test_the_profiler_sees_allocations_and_frees():
    cpu = torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[cpu], profile_memory=True) as profile:
        torch.empty(5 * MIB, dtype=torch.uint8, device="cuda")
    assert {5 * MIB, -5 * MIB} <= {event.device_memory_usage for event in profile.events()}


def test_tensors_and_a_graph_outlast_a_sleep():
    values, graph = torch.arange(2**22, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = 2 * values
    vmpool.sleep()
    held = vmpool.stats().held_bytes
    vmpool.wake()
    graph.replay()
    assert held == 0
    assert torch.equal(doubled.cpu(), 2 * torch.arange(2**22))
