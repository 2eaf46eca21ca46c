"""The list of cases."""

from __future__ import annotations

import json
import math
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

LARGEST_SKEWED_GROUP = 2048
_CONDITIONS = ("skew", "after_other", "hot")
_TINY = {"groups": 3, "batch": 3, "m": 20, "n": 128, "k": 256, "seq": 8, "kv": 200}


@dataclass(frozen=True)
class Case:
    family: str
    op: str
    sizes: dict[str, int]
    skew: float = 0  # The sigma of log-normal group sizes.
    after_other: bool = False  # A torch kernel comes before each call.
    hot: bool = False  # Timings are long enough to reach the power limit.

    @property
    def label(self) -> str:
        words = [f"{name}={size}" for name, size in self.sizes.items()]
        words += [f"{name}={value:g}" for name in _CONDITIONS if (value := getattr(self, name))]
        return " ".join(words)

    def shrunk(self) -> Case:
        sizes = {name: min(size, _TINY.get(name, size)) for name, size in self.sizes.items()}
        return replace(self, sizes=sizes)


def _parse(row: dict[str, Any]) -> Case:
    conditions = {name: row.pop(name) for name in _CONDITIONS if name in row}
    return Case(row.pop("family"), row.pop("op"), row, **conditions)


def load(families: Sequence[str] = (), pattern: str = "") -> list[Case]:
    """The cases whose family starts with one of `families`, and whose label matches `pattern`."""
    lines = Path(__file__).with_name("cases.jsonl").read_text().splitlines()
    cases = [_parse(json.loads(line)) for line in lines]
    return [
        case
        for case in cases
        if case.family.startswith(tuple(families) or "") and re.search(pattern, case.label)
    ]


def random_fp8(count: int, seed: int) -> list[Case]:
    """Log-uniform shapes: M from 1 to 16,384, and N and K in steps of 128 from 512 to 32,768."""
    generator = random.Random(seed)

    def draw(low: int, high: int) -> int:
        return round(math.exp(generator.uniform(math.log(low), math.log(high))))

    return [
        Case(
            "random", "fp8", {"m": draw(1, 16384), "n": draw(4, 256) * 128, "k": draw(4, 256) * 128}
        )
        for _ in range(count)
    ]


def shrink(cases: Sequence[Case]) -> list[Case]:
    """Tiny versions of the cases, without repeats."""
    tiny = [case.shrunk() for case in cases]
    return [case for index, case in enumerate(tiny) if case not in tiny[:index]]


def draw_sizes(mean: int, count: int, skew: float = 0) -> list[int]:
    """Repeatable sizes within 30% of `mean`, or with `skew` log-normal ones, which may be 0."""
    generator = random.Random(mean * 1000 + count)
    if skew:
        factors = [generator.lognormvariate(-(skew**2) / 2, skew) for _ in range(count - 1)]
        return [*(min(LARGEST_SKEWED_GROUP, int(mean * factor)) for factor in factors), mean]
    return [int(mean * generator.uniform(0.7, 1.3)) for _ in range(count)]
