"""Paged, latent and sparse attention against FlashInfer and FlashMLA, where those are installed.

A ratio is the best peer's time over ours, and a family's is the geometric mean.
"""

from __future__ import annotations

import argparse
import math
import random
import statistics
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Callable

import cache_cases as cases
import ferrogemm
import timing
from cache_cases import BF16, E4M3, PAGE, Call, Contest

# The peer that rounds its weights to FP8 is this far off.
TOLERANCE, PEER_TOLERANCE = 0.01, 0.1
TYPES = {"bf16": BF16, "e4m3": E4M3}
# Runs of sequences: how many, and their length.
Runs = list[tuple[int, int]]
Case = tuple[str, str, Callable[[str], Contest]]


def listed(shrink: int) -> Iterator[Case]:
    """The family and label of each case, and what makes its inputs on a device."""

    def spelled(runs: Runs) -> tuple[str, list[int]]:
        lengths = [
            max(PAGE, size // shrink) for count, size in runs for _ in range(-(-count // shrink))
        ]
        return " + ".join(f"{count}x{size}" for count, size in runs), lengths

    def uneven(count: int, mean: int) -> tuple[str, list[int]]:
        draw = partial(random.Random(count).lognormvariate, math.log(mean) - 0.5, 1)
        return f"{count}x~{mean}", [1 + int(draw()) // shrink for _ in range(-(-count // shrink))]

    even = [(32, 8, [(1, 8192)]), (32, 8, [(16, 1024)]), (32, 8, [(64, 4096)])]
    even += [(32, 8, [(256, 512)]), (32, 8, [(1, 65536), (31, 1024)])]
    even += [(32, 4, [(64, 4096)]), (8, 1, [(64, 4096)])]
    gqa = [("gqa decode", *heads, *spelled(runs)) for *heads, runs in even]
    gqa += [("gqa uneven", 32, 8, *uneven(24, 700)), ("gqa uneven", 64, 8, *uneven(100, 2500))]
    for family, heads, key_heads, label, lengths in gqa:
        for name, dtype in TYPES.items():
            make = partial(cases.gqa_decode, heads, key_heads, lengths, dtype, PAGE)
            yield family, f"{heads}/{key_heads} heads, {label}, {name}", make
    for runs in [(16, 1024)], [(64, 4096)]:
        label, lengths = spelled(runs)
        make = partial(cases.gqa_decode, 32, 8, lengths, BF16, 1)
        yield "gqa pages of 1", f"32/8 heads, {label}, bf16", make

    even = [(16, 1, [(1, 8192)]), (16, 1, [(16, 2048)]), (16, 1, [(128, 4096)])]
    even += [(128, 1, [(128, 4096)]), (128, 2, [(128, 4096)])]
    mla = [("mla decode", *shape, *spelled(runs)) for *shape, runs in even]
    mla += [("mla uneven", 32, 1, *uneven(40, 3000)), ("mla uneven", 128, 1, *uneven(70, 5000))]
    for family, heads, tokens, label, lengths in mla:
        for name, dtype in TYPES.items():
            make = partial(cases.mla_decode, heads, tokens, lengths, dtype)
            yield family, f"{heads} heads, {tokens} tokens, {label}, {name}", make

    for heads, batch, tokens in (64, 8, 1), (64, 128, 1), (128, 128, 2):
        make = partial(cases.sparse_decode, heads, -(-batch // shrink), tokens, 8192 // shrink)
        yield "sparse", f"decode, {heads} heads, {batch}x{tokens} tokens, 656 bytes", make
    for heads in 64, 128:
        make = partial(cases.sparse_prefill, heads, 4096 // shrink, 32768 // shrink)
        yield "sparse", f"prefill, {heads} heads, 4096 tokens, bf16", make

    for runs, page in ([(16, 512)], 16), ([(4, 2048)], 16), ([(4, 2048)], 1), ([(1, 8192)], 64):
        label, lengths = spelled(runs)
        make = partial(cases.paged_prefill, 32, 8, lengths, page)
        yield "paged prefill", f"32/8 heads, {label}, pages of {page}", make
    for key_heads in 4, 8, 32:
        make = partial(cases.one_query, 32, key_heads, 32768 // shrink)
        yield "one query", f"32/{key_heads} heads, 32768 keys", make


def race(contest: Contest, calls: Mapping[str, Call], device: str) -> dict[str, float]:
    """Microseconds for each contestant. One that is wrong is reported and left out."""
    copies, bursts = timing.rotation(contest.caches, contest.bytes, device), {}
    for name, call in calls.items():
        last = call(contest.caches).flatten()[-contest.expected.numel() :]
        error = (last.float() - contest.expected.flatten()).norm() / contest.expected.norm()
        if error < (TOLERANCE if name.startswith("ours") else PEER_TOLERANCE):
            bursts[name] = timing.Burst(call, copies, len(copies), device)
            bursts[name].lengthen(timing.BURST_MICROSECONDS)
        else:
            print(f"{name} is off by {error:.2g}")
    return timing.take_turns(bursts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=[""], help="how their names start")
    parser.add_argument("--portable", action="store_true", help="time the portable kernel")
    parser.add_argument("--dry-run", action="store_true", help="tiny shapes on the CPU")
    options = parser.parse_args()
    device = "cpu" if options.dry_run else "cuda"
    settings = ferrogemm.Settings(portable=options.portable)
    print(f"{timing.prepare(device)}\n{'':64}{'us':>8}{'TB/s':>6}{'TFLOPS':>7}{'ratio':>7}")
    ratios: dict[str, list[float]] = {}
    has_failed = False
    for family, label, make in listed(64 if options.dry_run else 1):
        if not family.startswith(tuple(options.families)):
            continue
        contest = make(device)
        calls = {"ours": partial(contest.ours, settings=settings), **dict(contest.peers)}
        times = race(contest, calls, device)
        own = times.pop("ours", math.nan)
        ratio = min(times.values(), default=math.nan) / own
        ratios.setdefault(family, []).append(ratio)
        has_failed |= math.isnan(own)
        rates = f"{contest.bytes / own / 1e6:6.2f}{contest.flops / own / 1e6:7.0f}"
        peers = ", ".join(f"{name} {time:.1f}" for name, time in times.items())
        print(f"{family:16}{label:48}{own:8.1f}{rates}{ratio:7.2f}  {peers}", flush=True)
    for family, found in ratios.items():
        print(f"{family}: {statistics.geometric_mean(found):.3f}, at least {min(found):.3f}")
    sys.exit(int(has_failed))


if __name__ == "__main__":
    main()
