"""Checks vmpool on two cards against the native allocator: `python python/tests/two_cards.py`.

It needs PyTorch, and uses CuPy if that is there. Name some checks to run only those. Both
allocators must give the same bits.
"""

import hashlib
import importlib.util
import os
import subprocess
import sys

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

import torch
import torch.distributed as dist

import vmpool

MIB = 2**20
# In elements of four bytes: within a granule, over a few chunks, and over many.
LENGTHS = (1000, 3 * MIB + 5, 50 * MIB)


def digest(*tensors):
    data = b"".join(tensor.detach().cpu().numpy().tobytes() for tensor in tensors)
    return hashlib.sha256(data).hexdigest()[:16]


def numbers(length, device, start=0):
    return ((torch.arange(length, device=device) + start) % 251).float()


def scatter_memory(device, count):
    """Leaves holes, so that later tensors are stitched. Keep the result."""
    return [torch.empty(MIB, device=device) for _ in range(count)][::2]


def peer_copies():
    _kept = [scatter_memory(device, 128) for device in (0, 1)]
    for length in LENGTHS:
        for source, target in ((0, 1), (1, 0)):
            tensor = numbers(length, source)
            yield digest(tensor.to(target), tensor[::2].to(target), tensor.to(target, torch.int32))


def peer_copy_in_a_graph():
    if not torch.cuda.can_device_access_peer(0, 1):
        yield "the cards have no link"
        return
    source, target = numbers(LENGTHS[-1], 0), numbers(LENGTHS[-1], 1)
    target.copy_(source)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream(1)
    torch.cuda.synchronize(1)
    # The copy makes the target's current stream join the capture, which the default one cannot.
    with torch.cuda.stream(side), torch.cuda.device(0), torch.cuda.graph(graph):
        target.copy_(source + 1)
        torch.cuda.current_stream(0).wait_stream(side)
    for _ in range(3):
        source += 2
        graph.replay()
        torch.cuda.synchronize(0)
        yield digest(target)


def cupy_copies():
    import cupy

    for length in LENGTHS:
        with cupy.cuda.Device(0):
            array = cupy.arange(length, dtype=cupy.int32)
            cupy.cuda.runtime.deviceSynchronize()
        with cupy.cuda.Device(1):
            yield digest(torch.from_numpy(array.copy().get()))


def train(wrap):
    layers = [torch.nn.Linear(4096, 4096) for _ in range(4)]
    model = wrap(torch.nn.Sequential(*layers).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(dist.get_rank())
    for rows in (64, 3000, 700) * 3:
        loss = model(torch.randn(rows, 4096, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield digest(loss)


def ddp():
    return train(torch.nn.parallel.DistributedDataParallel)


def fsdp():
    from torch.distributed.fsdp import fully_shard

    def shard(model):
        for module in (*model, model):
            fully_shard(module)
        return model

    return train(shard)


def nccl_in_a_graph():
    rank = dist.get_rank()
    _kept = scatter_memory("cuda", 128 + 32 * rank)  # So that the ranks' layouts differ.
    for length in LENGTHS:
        source, graph = numbers(length, "cuda", rank), torch.cuda.CUDAGraph()

        def step(source=source):
            total, gathered = source + 1, torch.empty(2 * len(source), device="cuda")
            dist.all_reduce(total)
            dist.all_gather_into_tensor(gathered, source)
            return total, gathered

        step()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            results = step()
        bystander = numbers(length, "cuda")
        for _ in range(3):
            source += 1
            graph.replay()
            yield digest(*results, bystander)
        graph.reset()


IN_ONE_PROCESS = [peer_copies, peer_copy_in_a_graph]
IN_ONE_PROCESS += [cupy_copies] if importlib.util.find_spec("cupy") else []
IN_TWO_RANKS = [ddp, fsdp, nccl_in_a_graph]
CHECKS = {check.__name__: check for check in IN_ONE_PROCESS + IN_TWO_RANKS}


def work(allocator, check):
    if allocator == "vmpool":
        vmpool.install("cupy" if check is cupy_copies else "torch")
    rank = int(os.environ.get("RANK", 0))
    torch.manual_seed(0)
    if check in IN_TWO_RANKS:
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
    sys.stdout.write(f"result of rank {rank}: {list(check())}\n")
    assert check is cupy_copies or torch.cuda.get_allocator_backend() == allocator
    if check in IN_TWO_RANKS:
        dist.destroy_process_group()


def results(name, allocator):
    """Each rank's line, or None if the check fails or hangs."""
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    command = [
        "timeout",
        "600",
        sys.executable,
        *(torchrun if CHECKS[name] in IN_TWO_RANKS else []),
    ]
    job = subprocess.run([*command, __file__, allocator, name], capture_output=True, text=True)
    if job.returncode:
        print(f"{name} fails under {allocator}, with {job.returncode}:\n{job.stderr[-4000:]}")
        return None
    return sorted(line for line in job.stdout.splitlines() if line.startswith("result"))


def agrees(name):
    native, ours = results(name, "native"), results(name, "vmpool")
    is_same = bool(native) and native == ours
    print(f"{name}: {'the same' if is_same else f'NOT THE SAME: {native} and {ours}'}", flush=True)
    return is_same


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["native" | "vmpool" as allocator, name]:
            work(allocator, CHECKS[name])
        case names if not set(names) <= set(CHECKS):
            sys.exit(f"The checks are {', '.join(CHECKS)}.")
        case names:
            if torch.cuda.device_count() < 2:
                sys.exit("This needs two cards.")
            sys.exit(sum(not agrees(name) for name in names or CHECKS))
