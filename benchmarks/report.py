"""Results, and the table that shows them."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Callable

OURS, OURS_ROW_MAJOR = "ferrogemm", "ferrogemm_row_major"
OURS_INVARIANT = "ferrogemm_batch_invariant"
# Other ways to run ferrogemm, with the headings of their ratios.
VARIANTS = {OURS_ROW_MAJOR: "row-major", OURS_INVARIANT: "invariant"}
OURS_LOW_HINT, OURS_HIGH_HINT = "ferrogemm_low_expected_m", "ferrogemm_high_expected_m"
# Ferrogemm with a wrong `expected_m`, with the headings of its slow-downs.
WRONG_HINTS = {OURS_LOW_HINT: "hint/4", OURS_HIGH_HINT: "hint*4"}
HEADINGS = {**VARIANTS, **WRONG_HINTS}
PEER, PEER_PDL, CUBLAS = "deep_gemm", "deep_gemm_pdl", "cublas"
# How the problem of a contestant ends when it has no call for a case.
MISSING = "is missing"


@dataclass
class Result:
    family: str
    case: str
    flops: int = 0
    bytes: int = 0
    device: str = ""
    op: str = ""
    # The rest is by contestant.
    microseconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)

    @property
    def title(self) -> str:
        """The label, which in a family of mixed types does not tell cases apart."""
        is_unsaid = self.op == "bf16" and not self.family.startswith("bf16")
        return f"{self.case} bf16" if is_unsaid else self.case

    def best(self, *names: str) -> float | None:
        times = (self.microseconds[name] for name in names if name in self.microseconds)
        return min(times, default=None)

    def ratio(self, name: str = OURS) -> float | None:
        """The best peer's time over ours."""
        ours, theirs = self.best(name), self.best(PEER, PEER_PDL, CUBLAS)
        return theirs / ours if ours and theirs else None

    def slowdown(self, name: str) -> float | None:
        """A variant's time over that of plain ferrogemm."""
        plain, variant = self.best(OURS), self.best(name)
        return variant / plain if plain and variant else None


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def heading(family: str, variants: Sequence[str]) -> str:
    extra = "".join(f" {HEADINGS[name]:>9}" for name in variants)
    return f"{'# ' + family:<40}ours us TFLOPS TB/s DeepGEMM  cuBLAS ratio{extra}"


def cell(value: float | None, width: int, digits: int) -> str:
    return "-".rjust(width) if value is None else f"{value:{width}.{digits}f}"


def row(result: Result, variants: Sequence[str]) -> str:
    ours = result.best(OURS)
    cells = [
        cell(ours, 7, 1),
        cell(ours and result.flops / ours / 1e6, 6, 0),
        cell(ours and result.bytes / ours / 1e6, 4, 2),
        cell(result.best(PEER, PEER_PDL), 8, 1),
        cell(result.best(CUBLAS), 7, 1),
        cell(result.ratio(), 5, 2),
        *(
            cell(result.slowdown(name) if name in WRONG_HINTS else result.ratio(name), 9, 2)
            for name in variants
        ),
        *(["!"] if result.problems else []),
    ]
    return f"{result.title:<39} {' '.join(cells)}"


def problems(results: Sequence[Result]) -> Iterator[str]:
    """Each distinct problem once."""
    found = defaultdict(list)
    for result in results:
        for name, problem in result.problems.items():
            found[name, problem[:200]].append(f"{result.family} {result.title}")
    for (name, problem), cases in found.items():
        others = f" and {len(cases) - 1} more" if len(cases) > 1 else ""
        yield f"! {name} on {cases[0]}{others}: {problem}"


def _mean(label: str, values: Sequence[float | None], worst: Callable[[list[float]], float]) -> str:
    """The geometric mean of the values that exist, or nothing."""
    if not (found := list(filter(None, values))):
        return ""
    spread = f"{len(found)} of {len(values)} cases, worst {worst(found):.2f}"
    return f"{label} {statistics.geometric_mean(found):.3f} ({spread})".strip()


def _line(family: str, means: Sequence[str]) -> str:
    return f"  {family:<18} {'; '.join(filter(None, means)) or '-'}"


def summary(results: Sequence[Result]) -> Iterator[str]:
    """The problems, then each family's geometric mean."""
    yield from problems(results)
    families = defaultdict(list)
    for result in results:
        families[result.family].append(result)
    devices = ", ".join(sorted({result.device for result in results} - {""}))
    yield f"Best peer's time over ours on {devices or 'no device'}, geometric mean:"
    for family, members in families.items():
        means = [
            _mean(label, [result.ratio(name) for result in members], min)
            for name, label in {OURS: "", **VARIANTS}.items()
        ]
        yield _line(family, means)
    lines = []
    for family, members in families.items():
        means = [
            _mean(label, [result.slowdown(name) for result in members], max)
            for name, label in WRONG_HINTS.items()
        ]
        if any(means):
            lines.append(_line(family, means))
    if lines:
        yield "Our time with a wrong expected_m over that with the mean, geometric mean:"
        yield from lines
