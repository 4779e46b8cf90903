"""Fragments a full card on a busy stream, then asks for all that live tensors do not touch."""

import random
import sys

import cupy
import torch

import vmpool

MIB = 2**20
GRANULE = 2 * MIB
ROOM = 4096 * MIB
# The driver keeps page tables on the card too, and never hands out its last few granules.
DRIVER_SHARE = 32 * MIB


def filled(size, value):
    return torch.full((size,), value, dtype=torch.uint8, device="cuda")


def holds(tensor, value):
    return tensor.min().item() == tensor.max().item() == value


def keep_busy():
    torch.cuda._sleep(2 * 10**9)


def granules(tensor):
    start = tensor.data_ptr()
    return range(start // GRANULE, (start + len(tensor) - 1) // GRANULE + 1)


def fragment(smallest, largest):
    seeded, tensors, left = random.Random(1), [], ROOM - 256 * MIB
    keep_busy()
    filled(left, 0)
    while (size := seeded.randint(smallest, largest)) <= left:
        tensors.append(filled(size, 7))
        left -= size
    torch.cuda.synchronize()  # A launch blocks while the queue is full, which would end the wait.
    keep_busy()
    return tensors[::15]


def main():
    vmpool.install("torch", compact=sys.argv[1] == "compact")
    # Kernels are loaded into the card's memory at their first use.
    keep_busy()
    assert holds(filled(ROOM, 1), 1) and holds(filled(MIB + 1, 1), 1)
    torch.cuda.empty_cache()
    cupy.cuda.runtime.malloc(torch.cuda.mem_get_info()[0] - ROOM)
    room = torch.cuda.mem_get_info()[0] + vmpool.stats().held_bytes - DRIVER_SHARE

    for largest in (20 * MIB, 2 * MIB):
        kept = fragment(300_000, largest)
        touched = {granule for tensor in kept for granule in granules(tensor)}
        assert not torch.cuda.current_stream().query(), "the stream should still be busy"
        large = filled((room // GRANULE - len(touched)) * GRANULE, 9)
        assert large[0].item() == large[-1].item() == 9
        del large
        torch.cuda.empty_cache()
        assert all(holds(tensor, 7) for tensor in kept)
        del kept
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
