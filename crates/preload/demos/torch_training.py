"""PyTorch trains a small network on batches of varying size, with deterministic kernels."""

import torch
from demo import measure
from torch import nn

assert torch.cuda.get_allocator_backend() == "cudaMallocAsync", "run it through compare.py"
torch.use_deterministic_algorithms(True)


def one_pass() -> float:
    torch.manual_seed(0)
    with torch.device("cuda"):
        layers = [part for _ in range(6) for part in (nn.Linear(2048, 2048), nn.GELU())]
        model = nn.Sequential(*layers)
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(49):
            batch = torch.randn(512 * (step % 7 + 1), 2048)
            loss = (model(batch) - batch).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return loss.item()


measure(one_pass)
