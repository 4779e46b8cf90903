"""A DistributedDataParallel job for torchrun. Ranks share a GPU if there are too few."""

import copy
import os
import sys

import torch
import torch.distributed as dist

import vmpool

vmpool.install("torch", limit="1GiB")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
dist.init_process_group(sys.argv[1])
rank, ranks = dist.get_rank(), dist.get_world_size()

# One pool could not hold this for two ranks.
ballast = torch.empty(600 * 2**20, dtype=torch.uint8, device="cuda")

torch.manual_seed(0)
layers = [torch.nn.Linear(512, 2048), torch.nn.Tanh(), torch.nn.Linear(2048, 512)]
alone = torch.nn.Sequential(*layers).cuda()
parallel = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
for rows in range(100, 1000, 100):
    batch = torch.randn(ranks, rows, 512, device="cuda")
    for model, share in ((alone, batch), (parallel, batch[rank])):
        model.zero_grad()
        model(share).square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()

torch.testing.assert_close(parallel.module.state_dict(), alone.state_dict())
assert vmpool.stats().live_bytes > ballast.numel()
print(f"rank {rank} matches one process")
dist.destroy_process_group()
