#!/usr/bin/env python3
"""Draw the README's chart from the figures that `run.py measure --json` wrote."""

import argparse
import json
from html import escape
from pathlib import Path

from allocators import ALLOCATORS, is_ours
from tables import Table, figure

# A title, its unit, the table that it comes from, and the row, where None is the worst row.
PANELS = [
    ("Replaying model traces", "ns an operation, warm, geometric mean", "warm", "geometric mean"),
    ("Memory held over memory in use", "at the peak, on the worst trace", "held", None),
    ("Small blocks, 1 thread", "ns to allocate and free", "small", "1 thread"),
    (
        "Small blocks, 16 threads",
        "ns to allocate and free, a stream each",
        "small",
        "16 threads, a stream each",
    ),
    ("Blocks of 0.5 to 8 MiB, 1 thread", "ns to allocate and free", "large", "1 thread"),
    (
        "Blocks of 0.5 to 8 MiB, 16 threads",
        "ns to allocate and free, a stream each",
        "large",
        "16 threads, a stream each",
    ),
]
PANEL_WIDTH, PANEL_HEIGHT, LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT, PAD = 474, 313, 200, 194, 22, 24
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #18202b }
.title { font-size: 15px; font-weight: 600 }
.note { font-size: 12px; fill: #5d6878 }
rect { fill: #aab6c7 }
.ours rect { fill: #0b8f6a }
.ours text { font-weight: 600 }
.page { fill: #fff; stroke: #e2e6ec }
"""


def panel(title: str, unit: str, values: dict[str, float]) -> list[str]:
    marks = [
        f'<text class="title" y="14">{title}</text>',
        f'<text class="note" y="32">{unit}</text>',
    ]
    for index, name in enumerate(sorted(values, key=values.__getitem__)):
        width = max(1.0, BAR_WIDTH * values[name] / max(values.values()))
        side = "ours" if is_ours(name) else "peer"
        marks.append(
            f'<g class="{side}" transform="translate({LABEL_WIDTH} {46 + index * ROW_HEIGHT})">'
            f'<text x="-8" y="12" text-anchor="end">{name}</text>'
            f'<rect width="{width:.1f}" height="15" rx="2"/>'
            f'<text x="{width + 6:.1f}" y="12">{figure(values[name])}</text></g>'
        )
    return marks


def worst(table: Table) -> dict[str, float]:
    complete = [name for name in ALLOCATORS if all(name in row for row in table.values())]
    return {name: max(row[name] for row in table.values()) for name in complete}


def chart(machine: str, tables: dict[str, Table]) -> str:
    width, height = 2 * (PANEL_WIDTH + PAD), len(PANELS) // 2 * PANEL_HEIGHT + 2 * PAD
    marks = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" role="img">',
        f"<title>vmpool and other GPU allocators</title><style>{STYLE}</style>",
        f'<rect class="page" x=".5" y=".5" width="{width - 1}" height="{height - 1}" rx="10"/>',
    ]
    for index, (title, unit, table, row) in enumerate(PANELS):
        x, y = PAD + index % 2 * PANEL_WIDTH, PAD + index // 2 * PANEL_HEIGHT
        values = tables[table][row] if row else worst(tables[table])
        marks += [f'<g transform="translate({x} {y})">', *panel(title, unit, values), "</g>"]
    note = f"Shorter is better. {escape(machine)}."
    marks += [f'<text class="note" x="{PAD}" y="{height - 18}">{note}</text>', "</svg>\n"]
    return "\n".join(marks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, help="JSON with the parts small, large and replay")
    parser.add_argument("svg", type=Path)
    args = parser.parse_args()
    try:
        figures = json.loads(args.figures.read_text())
        args.svg.write_text(chart(figures["machine"], figures["tables"]))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    except KeyError as missing:
        parser.error(f"{args.figures} has no {missing}")


if __name__ == "__main__":
    main()
