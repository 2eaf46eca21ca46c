"""Turns the race's results into a plot, and prints their table by family in Markdown."""

from __future__ import annotations

import argparse
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean
from xml.sax.saxutils import escape

from report import OURS, OURS_INVARIANT, Result

# What an H100 80GB HBM3 can sustain, and the least time between two kernels.
BYTES_PER_US, FP8_FLOPS_PER_US, BF16_FLOPS_PER_US, START_US = 2.95e6, 1550e6, 820e6, 1.3
# The torch kernel that the time of an `after_other` case includes.
OTHER_US = 1.5

WIDTH, LEFT, RIGHT, TOP, ROW = 780, 150, 60, 56, 22
TICKS = (0.8, 1, 1.25, 1.5, 2, 3)
WIN, LOSS = "#1a7f37", "#cf222e"

Families = Mapping[str, Sequence[Result]]


def read(path: Path) -> Families:
    """The cases that ferrogemm and a peer both finished."""
    families = defaultdict(list)
    for record in map(json.loads, path.read_text().splitlines()):
        if record.pop("ratio"):
            families[record["family"]].append(Result(**record))
    return families


def ratios(results: Sequence[Result]) -> list[float]:
    return [ratio for result in results if (ratio := result.ratio())]


def share_of_limit(result: Result) -> float:
    # Older files have no `op`.
    is_bf16 = (result.op or result.family).startswith("bf16")
    rate = BF16_FLOPS_PER_US if is_bf16 else FP8_FLOPS_PER_US
    limit = START_US + max(result.bytes / BYTES_PER_US, result.flops / rate)
    limit += OTHER_US if "after_other=" in result.case else 0
    return limit / result.microseconds[OURS]


def table(families: Families) -> Iterator[str]:
    yield "| Family | Cases | Ratio | Worst | Best | Share of the limit | Batch-invariant time |"
    yield "|---" * 7 + "|"
    for family, results in families.items():
        found, times = ratios(results), [result.microseconds for result in results]
        costs = [time[OURS_INVARIANT] / time[OURS] for time in times if OURS_INVARIANT in time]
        cells = [
            family,
            str(len(found)),
            *(f"{summary(found):.2f}" for summary in (geometric_mean, min, max)),
            f"{geometric_mean(map(share_of_limit, results)):.0%}",
            f"{geometric_mean(costs):.2f}" if costs else "-",
        ]
        yield f"| {' | '.join(cells)} |"


def position(ratio: float) -> float:
    low, high = TICKS[0], TICKS[-1]
    share = math.log(min(max(ratio, low), high) / low) / math.log(high / low)
    return round(LEFT + share * (WIDTH - LEFT - RIGHT), 1)


def text(x: float, y: float, content: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(content)}</text>'


def plot(families: Families) -> Iterator[str]:
    bottom = TOP + ROW * len(families)
    devices = ", ".join(sorted({each.device for results in families.values() for each in results}))
    size = f'width="{WIDTH}" height="{bottom + 28}"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    yield f'<rect {size} fill="white"/>'
    yield text(WIDTH / 2, 20, f"Speed relative to the best peer, {devices}", "middle")
    yield text(WIDTH / 2, 38, "A dot for each case, and a bar for the geometric mean", "middle")
    for tick in TICKS:
        x, colour = position(tick), "black" if tick == 1 else "#ddd"
        yield f'<path d="M{x} {TOP - 6}V{bottom}" stroke="{colour}"/>'
        yield text(x, bottom + 18, f"{tick:g}x", "middle")
    for index, (family, results) in enumerate(families.items()):
        y, mean = TOP + ROW * index + ROW // 2, geometric_mean(ratios(results))
        yield text(LEFT - 12, y + 4, family, "end")
        yield text(WIDTH - 12, y + 4, f"{mean:.2f}x", "end")
        colour = WIN if mean >= 1 else LOSS
        bar = f"M{position(1)} {y}H{position(mean)}"
        yield f'<path d="{bar}" stroke="{colour}" stroke-width="15" opacity=".3"/>'
        for ratio in ratios(results):
            colour = WIN if ratio >= 1 else LOSS
            yield f'<circle cx="{position(ratio)}" cy="{y}" r="2.5" fill="{colour}" opacity=".7"/>'
    yield "</svg>"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="what race.py --json wrote")
    parser.add_argument("plot", type=Path, help="the SVG file to write")
    arguments = parser.parse_args()
    families = read(arguments.results)
    arguments.plot.write_text("\n".join(plot(families)) + "\n")
    print(*table(families), sep="\n")


if __name__ == "__main__":
    main()
