"""The allocations and frees that the workers are given: recorded, or made up."""

import gzip
import random
import struct
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import log2
from pathlib import Path

from build import ROOT

# An allocation is (id, bytes, stream), and a free has 0 bytes.
Op = tuple[int, int, int]


@dataclass(frozen=True)
class Workload:
    """A trace in the workers' format, ending with the frees of whatever was still live."""

    name: str
    path: Path
    ops: int
    peak_live: int

    @staticmethod
    def write(name: str, ops: Iterable[Op], folder: Path) -> "Workload":
        live: dict[int, tuple[int, int]] = {}
        streams: dict[int, int] = {}
        spare: list[int] = []
        records: list[Op] = []
        live_bytes = peak = 0
        for block, size, stream in ops:
            if size:
                slot = spare.pop() if spare else len(live)
                live[block] = slot, size
                live_bytes += size
                peak = max(peak, live_bytes)
                records.append((size, slot, streams.setdefault(stream, len(streams))))
            elif block in live:
                slot, size = live.pop(block)
                spare.append(slot)
                live_bytes -= size
                records.append((0, slot, 0))
        records += [(0, slot, 0) for slot, _ in live.values()]
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(b"".join(struct.pack("<QII", *record) for record in records))
        return Workload(name, Path(file.name), len(records), peak)


def read_trace(path: Path) -> Iterator[Op]:
    data = path.read_bytes()
    text = (gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data).decode("utf-8-sig")
    for number, line in enumerate(text.splitlines(), 1):
        match line.partition("#")[0].split():
            case ["a", block, size, stream]:
                yield int(block), int(size), int(stream)
            case ["f", block]:
                yield int(block), 0, 0
            case ["u", _, _] | ["t"]:
                pass  # The workers have no call for a use on another stream, or for a trim.
            case [_, *_]:
                sys.exit(f"{path}:{number}: not an operation of a vmpool trace: {line!r}")


def recorded_traces() -> list[Path]:
    """The project's traces, starting with the one that also runs with kernels."""
    paths = (ROOT / "benches/traces").glob("*.trace.gz")
    return sorted(paths, key=lambda path: (path.name != "gnn_sampled.trace.gz", path))


def loop_blocks(count: int, least: int, most: int) -> list[Op]:
    """Blocks of `least` to `most` bytes, spread evenly by logarithm and freed in another order."""
    seeded, powers = random.Random(1), (log2(least), log2(most))
    allocations = [(block, int(2 ** seeded.uniform(*powers)), 0) for block in range(count)]
    return allocations + [(block, 0, 0) for block in seeded.sample(range(count), count)]


def churn_blocks(count: int, seed: int) -> Iterator[Op]:
    """Blocks of 1 MiB to 1 GiB, spread evenly by logarithm. Random ones go to keep 8 GiB live."""
    seeded, room = random.Random(seed), 8 << 30
    live: list[tuple[int, int]] = []
    for block in range(count):
        size = int(2 ** seeded.uniform(20, 30))
        while room < size:
            gone, freed = live.pop(seeded.randrange(len(live)))
            room += freed
            yield gone, 0, 0
        live.append((block, size))
        room -= size
        yield block, size, 0
