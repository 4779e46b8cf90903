#!/usr/bin/env python3
"""Put the same work through vmpool, PyTorch, RMM and cuMemAllocAsync, and print Markdown tables.

Each allocator runs in a worker process of its own, and only one works at a time. A worker says
`ok` when it is ready. It then answers each request, on an empty allocator, with `oom` or with
`ok` and numbers:

    passes LIMIT PASSES KERNELS FILES   peak bytes held; for each pass, host and total seconds;
                                        from vmpool, then each pass's driver calls
    threads THREADS STREAMS MS FILE     passes a second, all threads together

FILE holds records of (u64 bytes, u32 slot, u32 stream), where 0 bytes frees the slot. Tabs
separate FILES, and the passes take them in turn.
"""

import argparse
import bisect
import contextlib
import gzip
import importlib.util
import json
import os
import random
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean, median

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]

OURS, OURS_RAW, EXPANDABLE = "vmpool", "vmpool, raw streams", "PyTorch expandable"
OURS_COMPACT, ASYNC = "vmpool, compaction allowed", "cuMemAllocAsync"
# Each allocator's worker program, and its mode.
ALLOCATORS = {
    OURS: ("vmpool-peer", "own"),
    OURS_RAW: ("vmpool-peer", "raw"),
    OURS_COMPACT: ("vmpool-peer", "compact"),
    "PyTorch": ("torch", "default"),
    EXPANDABLE: ("torch", "expandable"),
    ASYNC: ("async", "default"),
    "RMM pool": ("rmm", "pool"),
    "RMM arena": ("rmm", "arena"),
}
LIMITS = [1.002, 1.005, 1.01, 1.02, 1.03, 1.05, 1.075, 1.1, 1.15, 1.2, 1.3, 1.4, 1.5, 1.75, 2.0]
SMALL_BLOCKS = 64
WARM_PASSES = 5
FULL = 1.05  # The limit over peak live that stands for a full card.
PARTS = ["small", "replay", "kernels", "limits", "churn", "full"]
TITLES = {
    "small": "Small blocks: ns for an allocation and its free, on each thread",
    "first": "First pass: ms (RMM takes its memory beforehand)",
    "warm": f"Warm pass: ns an operation, median of passes 3 to {2 + WARM_PASSES}",
    "held": "Peak held over peak live, in those passes",
    "kernels": "A kernel writes every block: total ms",
    "busy_held": "Peak held over peak live, with those kernels",
    "limits": "Smallest limit that completes, over peak live",
    "churn": "Sizes that never repeat: us an operation",
    "churn_held": "Sizes that never repeat: peak held over peak live",
    "churn_calls": "Sizes that never repeat: driver calls a block",
    "full": f"Under a limit of {FULL} times peak live: ms",
    "full_held": "Under that limit: peak held over peak live",
    "full_calls": "Under that limit: driver calls",
}

# An allocation is (id, bytes, stream), and a free has 0 bytes.
Op = tuple[int, int, int]
# Row, then allocator. Lower is better, and a figure that does not exist is left out.
Table = dict[str, dict[str, float]]


def package_dir(name: str, *inner: str) -> Path:
    """A folder inside an installed package, found without importing it."""
    spec = importlib.util.find_spec(name)
    for location in (spec and spec.submodule_search_locations) or []:
        if (path := Path(location, *inner)).exists():
            return path
    sys.exit(f"no {Path(name, *inner)}: pip install -r {HERE / 'requirements.txt'}")


def library_path() -> str:
    folders = [
        ("torch", "lib"),
        ("nvidia", "cu13/lib"),
        ("librmm", "lib64"),
        ("rapids_logger", "lib64"),
    ]
    return ":".join(str(package_dir(*folder)) for folder in folders)


def build(args: argparse.Namespace) -> None:
    """Compile the workers into `args.bin`."""
    args.bin.mkdir(parents=True, exist_ok=True)
    includes = [
        package_dir("librmm", "include/rapids"),
        package_dir("librmm", "include"),
        package_dir("rapids_logger", "include"),
        package_dir("torch", "include"),
        package_dir("nvidia", "cu13/include"),
    ]
    flags = ["-std=c++20", "-O3", "-DNDEBUG", "-Wall", "-Wextra", "-pthread", "-s"]
    flags += [f"-isystem{folder}" for folder in includes]
    flags += [f"-L{folder}" for folder in library_path().split(":")]
    for name, libraries in {
        "async": [],
        "torch": ["-lc10_cuda", "-lc10", "-l:libcudart.so.13"],
        "rmm": ["-lrmm", "-lrapids_logger", "-l:libcudart.so.13"],
    }.items():
        files = [str(HERE / f"{name}.cpp"), "-o", str(args.bin / name)]
        subprocess.run(
            [os.environ.get("CXX", "g++"), *flags, *files, *libraries, "-ldl"], check=True
        )
    cargo = [
        "cargo",
        "build",
        "--release",
        "--package=vmpool-peer",
        "--message-format=json-render-diagnostics",
    ]
    messages = subprocess.run(cargo, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    for message in map(json.loads, messages.splitlines()):
        if message.get("executable"):
            shutil.copy(message["executable"], args.bin)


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
            case [_, *_]:
                sys.exit(f"{path}:{number}: expected `a ID BYTES STREAM` or `f ID`")


def small_blocks() -> list[Op]:
    """Blocks of 256 B to 256 KiB, spread evenly by logarithm and freed in another order."""
    seeded = random.Random(1)
    allocations = [(block, int(2 ** seeded.uniform(8, 18)), 0) for block in range(SMALL_BLOCKS)]
    return allocations + [
        (block, 0, 0) for block in seeded.sample(range(SMALL_BLOCKS), SMALL_BLOCKS)
    ]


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


@dataclass(frozen=True)
class Passes:
    """The reply to `passes`. Each list has an entry for each pass, but peers count no calls."""

    peak_held: float
    host_seconds: list[float]
    total_seconds: list[float]
    driver_calls: list[int]


class Worker:
    """One allocator's process."""

    last = ""  # The one that was asked most recently.

    def __init__(self, name: str, folder: Path) -> None:
        program, mode = ALLOCATORS[name]
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTORCH_")}
        environment["LD_LIBRARY_PATH"] = (
            f"{library_path()}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")
        )
        if name == EXPANDABLE:
            environment["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        self.name = name
        self.process = subprocess.Popen(
            [folder / program, HERE / "touch.ptx", mode],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
            cwd=tempfile.gettempdir(),
        )

    def reply(self) -> list[float] | None:
        """The next reply's numbers, or None for out of memory or a worker that has died."""
        assert self.process.stdout
        for line in self.process.stdout:
            match line.split():
                case ["ok", *numbers]:
                    return [float(number) for number in numbers]
                case ["oom"]:
                    return None
        note(f"the worker for {self.name} ended with code {self.process.wait()}")
        return None

    def ask(self, *request: object) -> list[float] | None:
        if self.process.poll() is not None:
            return None
        Worker.last = self.name
        print(*request, file=self.process.stdin, flush=True)
        return self.reply()

    def passes(
        self, works: list[Workload], count: int, *, limit: float = 0, kernels: bool = False
    ) -> Passes | None:
        # The driver clears released memory in the background, and new mappings wait for that.
        # RMM, which has taken most of the card, leaves the most to clear.
        after_rmm = Worker.last.startswith("RMM") and not self.name.startswith("RMM")
        time.sleep(1.0 if after_rmm else 0.15)
        room = int(limit * max(work.peak_live for work in works))
        paths = "\t".join(str(work.path) for work in works)
        if not (reply := self.ask("passes", room, count, int(kernels), paths)):
            return None
        times, calls = reply[1 : 1 + 2 * count], reply[1 + 2 * count :]
        return Passes(reply[0], times[::2], times[1::2], [int(number) for number in calls])

    def completes(self, work: Workload, limit: float) -> bool:
        return self.ask("passes", int(work.peak_live * limit), 1, 0, work.path) is not None


class Run:
    """The parts of the comparison. Each yields its tables under their keys in TITLES."""

    def __init__(self, args: argparse.Namespace, workers: list[Worker], scratch: Path) -> None:
        self.workers, self.scratch, self.rounds = workers, scratch, args.rounds
        self.churn_count: int = args.churn_blocks
        self.first_trace: Path = args.traces[0]
        self.traces = [
            Workload.write(path.name.split(".")[0], read_trace(path), scratch)
            for path in args.traces
        ]

    def but(self, *names: str) -> list[Worker]:
        return [worker for worker in self.workers if worker.name not in names]

    def small(self) -> Iterator[tuple[str, Table]]:
        work = Workload.write("small", small_blocks(), self.scratch)
        table: Table = {}
        for row, threads, streams in [
            ("1 thread", 1, 1),
            ("16 threads, a stream each", 16, 16),
            ("16 threads, one stream", 16, 1),
        ]:
            samples: dict[str, list[float]] = {}
            for worker in self.but(OURS_COMPACT) * self.rounds:
                if reply := worker.ask("threads", threads, streams, 100, work.path):
                    samples.setdefault(worker.name, []).append(
                        1e9 * threads / SMALL_BLOCKS / reply[0]
                    )
            table[row] = {name: median(values) for name, values in samples.items()}
        yield "small", table

    def replay(self) -> Iterator[tuple[str, Table]]:
        first: Table = {}
        warm: Table = {}
        held: Table = {}
        for work in self.traces:
            for table in first, warm, held:
                table[work.name] = {}
            for worker in self.workers:
                if not (reply := worker.passes([work], 2 + WARM_PASSES)):
                    continue
                again = (worker.passes([work], 1) for _ in range(self.rounds - 1))
                colds = [each.host_seconds[0] for each in (reply, *again) if each]
                first[work.name][worker.name] = 1e3 * median(colds)
                if worker.name == OURS_COMPACT:
                    continue
                warm[work.name][worker.name] = 1e9 * median(reply.host_seconds[2:]) / work.ops
                if reply.peak_held:
                    held[work.name][worker.name] = reply.peak_held / work.peak_live
        yield "first", with_mean(first)
        yield "warm", with_mean(warm)
        yield "held", held

    def limits(self) -> Iterator[tuple[str, Table]]:
        table: Table = {work.name: {} for work in self.traces}
        for work in self.traces:
            for worker in self.but(OURS_RAW, OURS_COMPACT):
                rung = bisect.bisect_left(LIMITS, True, key=partial(worker.completes, work))
                if rung < len(LIMITS):
                    table[work.name][worker.name] = LIMITS[rung]
        yield "limits", table

    def kernels(self) -> Iterator[tuple[str, Table]]:
        total: Table = {}
        held: Table = {}
        ops = list(read_trace(self.first_trace))
        for streams, label in (1, "1 stream"), (8, "8 streams"):
            spread = [(block, size, block % streams) for block, size, _ in ops]
            work = Workload.write(f"{self.traces[0].name}, {label}", spread, self.scratch)
            for worker in self.but(OURS, OURS_COMPACT):  # A launch needs the raw handle.
                if not (reply := worker.passes([work], 2, kernels=True)):
                    continue
                for which, seconds in zip(["first", "second"], reply.total_seconds):
                    total.setdefault(f"{work.name}, {which} pass", {})[worker.name] = 1e3 * seconds
                if reply.peak_held:
                    held.setdefault(work.name, {})[worker.name] = reply.peak_held / work.peak_live
                lead = 1e3 * (reply.total_seconds[-1] - reply.host_seconds[-1])
                note(f"{worker.name}, {label}: the host finished {lead:.0f} ms ahead")
        yield "kernels", total
        yield "busy_held", held

    def churn(self) -> Iterator[tuple[str, Table]]:
        times: Table = {}
        held: Table = {}
        calls: Table = {}
        # A tight limit can cost a hundred driver calls a block, so it gets one short pass.
        for label, limit, count, rows in [
            ("with room", 0, self.churn_count, ["first pass", "second pass, other sizes"]),
            (f"limit {FULL}", FULL, self.churn_count // 10, ["first pass"]),
        ]:
            works = [
                Workload.write(f"{label}, {row}", churn_blocks(count, seed), self.scratch)
                for seed, row in enumerate(rows)
            ]
            times |= {work.name: {} for work in works}
            for worker in self.but(OURS_RAW, OURS_COMPACT):
                if not (reply := worker.passes(works, len(works), limit=limit)):
                    continue
                for work, seconds in zip(works, reply.host_seconds):
                    times[work.name][worker.name] = 1e6 * seconds / work.ops
                for work, number in zip(works, reply.driver_calls):
                    calls.setdefault(work.name, {})[worker.name] = number / count
                if reply.peak_held:
                    live = max(work.peak_live for work in works)
                    held.setdefault(label, {})[worker.name] = reply.peak_held / live
        yield "churn", times
        yield "churn_held", held
        yield "churn_calls", calls

    def full(self) -> Iterator[tuple[str, Table]]:
        times: Table = {}
        held: Table = {work.name: {} for work in self.traces}
        calls: Table = {}
        workers = [worker for worker in self.workers if worker.name in (OURS, EXPANDABLE, ASYNC)]
        for work in self.traces:
            rows = [f"{work.name}, pass {number}" for number in (1, 2, 3)]
            times |= {row: {} for row in rows}
            for worker in workers:
                if not (reply := worker.passes([work], len(rows), limit=FULL)):
                    continue
                for row, seconds in zip(rows, reply.host_seconds):
                    times[row][worker.name] = 1e3 * seconds
                for row, number in zip(rows, reply.driver_calls):
                    calls.setdefault(row, {})[worker.name] = number
                held[work.name][worker.name] = reply.peak_held / work.peak_live
        yield "full", times
        yield "full_held", held
        yield "full_calls", calls


def with_mean(table: Table) -> Table:
    complete = [name for name in ALLOCATORS if all(name in row for row in table.values())]
    means = {name: geometric_mean(row[name] for row in table.values()) for name in complete}
    return table | {"geometric mean": means}


def markdown(key: str, table: Table) -> str:
    """The figures, then each row's ratios: above 1, vmpool is ahead."""
    names = [name for name in ALLOCATORS if any(name in row for row in table.values())]
    ours = [name for name in names if ALLOCATORS[name][0].startswith("vmpool")]
    peers = [name for name in names if name not in ours]
    ratios = [(f"best peer / {name}", peers, name) for name in ours if peers]
    if key == "first":
        ratios += [(f"expandable / {name}", [EXPANDABLE], name) for name in (OURS, OURS_COMPACT)]

    rows = [["", *names, *(heading for heading, _, _ in ratios)]]
    rows.append(["---"] + ["--:"] * (len(rows[0]) - 1))
    for label, row in table.items():
        cells = [figure(row.get(name)) for name in names]
        for _, rivals, name in ratios:
            best = min((row[rival] for rival in rivals if rival in row), default=None)
            cells.append(f"**{figure(best / row[name])}**" if best and name in row else "-")
        rows.append([label, *cells])
    return f"### {TITLES[key]}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.{3 if value < 10 else 1 if value < 100 else 0}f}"


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def describe_machine() -> str:
    query = ["nvidia-smi", "--id=0", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    card, driver = subprocess.check_output(query, text=True).strip().split(", ")
    peers = f"PyTorch {version('torch')}, RMM {version('librmm-cu13')}"
    return f"{card}, driver {driver}, {os.cpu_count()} CPU cores; {peers}"


def measure(args: argparse.Namespace) -> None:
    """Run the chosen parts, printing each table as soon as it is known."""
    if not shutil.which("nvidia-smi"):
        sys.exit("no nvidia-smi: the comparison needs an NVIDIA GPU")
    machine = describe_machine()
    print(f"{machine}. Lower figures are better; a ratio above 1 favours vmpool.\n", flush=True)
    tables: dict[str, Table] = {}
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workers = [Worker(name, args.bin.resolve()) for name in ALLOCATORS if name not in args.skip]
        for worker in workers:
            stack.enter_context(worker.process)
        run = Run(args, workers, scratch)
        for worker in workers:
            worker.reply()
        for part in args.parts:
            start = time.monotonic()
            for key, table in getattr(run, part)():
                tables[key] = table
                print(markdown(key, table), flush=True)
            note(f"{part} took {time.monotonic() - start:.0f} s")
            if args.json:
                args.json.write_text(json.dumps({"machine": machine, "tables": tables}, indent=1))
    if dead := [worker.name for worker in workers if worker.process.returncode]:
        sys.exit(f"the tables are incomplete, since these failed: {'; '.join(dead)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("action", choices=["build", "measure"])
    add = parser.add_argument
    add("--bin", type=Path, default=ROOT / "target/peers", help="the workers' folder")
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--skip", nargs="+", choices=ALLOCATORS, default=[], help="allocators to leave out")
    traces = sorted((ROOT / "benches/traces").glob("*.trace.gz"))
    add("--traces", nargs="+", type=Path, default=traces, help="the first also runs with kernels")
    add("--rounds", type=int, default=3, help="repeats of each thread loop and first pass")
    add("--churn-blocks", type=int, default=20000, help="a tenth of them run under the limit")
    add("--json", type=Path, help="also write the figures to this file")
    args = parser.parse_args()
    if args.churn_blocks < 10:
        parser.error("--churn-blocks must be at least 10")
    try:
        {"build": build, "measure": measure}[args.action](args)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
