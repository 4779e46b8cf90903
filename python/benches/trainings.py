"""Training whose batches vary in shape, with few and wide layers so that the GPU sets the pace.

Each builds its model and returns its step. A step's `load` is its share of the largest batch, and
`seeded` picks the batch's shape.
"""

from collections.abc import Callable
from random import Random

import torch
from torch import nn
from torchvision.models import convnext_tiny
from transformers import LlamaConfig, LlamaForCausalLM, T5Config, T5ForConditionalGeneration

from workloads import DEVICE, descend

Step = Callable[[float, Random], torch.Tensor]


def t5() -> Step:
    """A T5 of 150M parameters, on up to 20,480 tokens in sequences of 256 to 512."""
    config = T5Config(d_model=1024, d_ff=4096, num_heads=16, num_layers=4, decoder_start_token_id=0)
    with torch.device(DEVICE):
        model = T5ForConditionalGeneration._from_config(config, attn_implementation="eager").train()
    optimizer = adamw(model)

    def step(load: float, seeded: Random) -> torch.Tensor:
        length = 8 * seeded.randint(32, 64)
        count = batch(load * 20480 / length)
        source = torch.randint(config.vocab_size, (count, length), device=DEVICE)
        target = torch.randint(config.vocab_size, (count, length // 32 * 8), device=DEVICE)
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(source, labels=target, use_cache=False).loss
        return descend(optimizer, loss)

    return step


def convnext() -> Step:
    """ConvNeXt-T, on the pixels of up to 192 images of 224, in images 160 to 320 wide."""
    with torch.device(DEVICE):
        model = convnext_tiny().to(memory_format=torch.channels_last)
    optimizer = adamw(model)

    def step(load: float, seeded: Random) -> torch.Tensor:
        side = 32 * seeded.randint(5, 10)
        count = batch(load * 192 * (224 / side) ** 2)
        images = torch.randn(count, side, side, 3, device=DEVICE).permute(0, 3, 1, 2)
        labels = torch.randint(1000, (count,), device=DEVICE)
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = nn.functional.cross_entropy(model(images), labels)
        return descend(optimizer, loss)

    return step


class Experts(nn.Module):
    """Sends each token to two of eight networks, so tensors' sizes depend on the data."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, 8, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(
                nn.Linear(width, width, bias=False), nn.GELU(), nn.Linear(width, width, bias=False)
            )
            for _ in range(8)
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        tokens = hidden.flatten(0, 1).bfloat16()
        weights, choices = self.router(tokens).softmax(-1).topk(2)
        choices, order = choices.flatten().sort()
        counts = choices.bincount(minlength=len(self.experts)).tolist()
        shares = tokens.index_select(0, order // 2).split(counts)
        outputs = [expert(share) for expert, share in zip(self.experts, shares, strict=True)]
        pairs = torch.cat(outputs).index_select(0, order.argsort()).unflatten(0, (-1, 2))
        return (pairs * weights.bfloat16().unsqueeze(-1)).sum(1).view_as(hidden)


def experts() -> Step:
    """A 400M Llama with experts, on up to 18,432 tokens in sequences of 512 to 1,024."""
    config = LlamaConfig(
        hidden_size=2048, num_attention_heads=16, num_hidden_layers=4, vocab_size=16384
    )
    with torch.device(DEVICE):
        model = LlamaForCausalLM(config).train()
        for layer in model.model.layers:
            layer.mlp = Experts(config.hidden_size)
    optimizer = adamw(model)

    def step(load: float, seeded: Random) -> torch.Tensor:
        length = 8 * seeded.randint(64, 128)
        shape = batch(load * 18432 / length), length
        tokens = torch.randint(config.vocab_size, shape, device=DEVICE)
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        return descend(optimizer, loss)

    return step


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    # A low rate keeps the experts' shares, and so peak live, near those of the first epoch.
    return torch.optim.AdamW(model.parameters(), lr=1e-7, fused=True)


def batch(count: float) -> int:
    return max(1, int(count))


TRAININGS = {build.__name__: build for build in (t5, convnext, experts)}
