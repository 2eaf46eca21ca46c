"""The gated delta net: decoding against a device copy, and prefill against flash-linear-attention.

A ratio is the peer's time over ours. Both normalize queries and keys, and get ready gates.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import itertools
import math
import random
from collections.abc import Mapping, Sequence
from typing import Callable

import torch
from torch import Tensor

import ferrogemm
import timing

SIZE, TOLERANCE = 128, 0.02
HEADS = [(16, 32), (8, 16), (4, 8)]
Call = Callable[[Sequence[Tensor]], Tensor]


def draw(leading: Sequence[int], heads: tuple[int, int], slots: int, device: str) -> list[Tensor]:
    """Queries, keys, values, g, beta and states. Heads remember for 2 to 2,000 tokens."""
    key_heads, value_heads = heads
    rows = [
        torch.randn(*leading, count, SIZE, dtype=torch.bfloat16, device=device)
        for count in (key_heads, key_heads, value_heads)
    ]
    g, beta = torch.rand(2, *leading, value_heads, device=device)
    rates = torch.logspace(-3, 0, value_heads, device=device)
    states = torch.randn(slots, value_heads, SIZE, SIZE, device=device)
    return [*rows, -g * rates, beta.bfloat16(), states]


def ours(settings: ferrogemm.Settings, **indices: Tensor) -> Call:
    def call(inputs: Sequence[Tensor]) -> Tensor:
        query, key, value, g, beta, states = inputs
        return ferrogemm.gated_delta_net(
            *(query, key, value, states),
            g=g,
            beta=beta,
            normalize=True,
            offsets=indices.get("offsets"),
            slots=indices.get("slots"),
            settings=settings,
        )

    return call


def peer(offsets: Tensor | None) -> Call:
    rule = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule

    def call(inputs: Sequence[Tensor]) -> Tensor:
        out: Tensor = rule(
            *inputs[:5],
            initial_state=inputs[5],
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=offsets,
        )[0]
        return out

    return call


def race(calls: Mapping[str, Call], inputs: Sequence[Tensor], device: str) -> dict[str, float]:
    copies = timing.rotation(inputs, sum(tensor.nbytes for tensor in inputs), device)
    bursts = {}
    for name, call in calls.items():
        call(inputs)
        bursts[name] = timing.Burst(call, copies, len(copies), device)
        bursts[name].lengthen(timing.BURST_MICROSECONDS)
    return timing.take_turns(bursts)


def check(call: Call, inputs: Sequence[Tensor], expected: Tensor) -> None:
    found = call([*inputs[:5], inputs[5].clone()]).float()
    error = (found - expected.float()).norm() / expected.float().norm()
    if not error < TOLERANCE:
        raise SystemExit(f"a result is off by {error:.2g}")


def decoding(
    heads: tuple[int, int], batch: int, tokens: int, settings: ferrogemm.Settings, device: str
) -> str:
    inputs = draw((batch, tokens), heads, batch, device)
    # Each state has its own copy to go to, so the copy's writes miss L2 as ours do.
    inputs.append(torch.empty_like(inputs[5]))
    step = ours(settings, slots=torch.randperm(batch, device=device).int())
    calls: dict[str, Call] = {"ours": lambda x: step(x[:6]), "copy": lambda x: x[6].copy_(x[5])}
    times = race(calls, inputs, device)
    rate, share = 2 * inputs[5].nbytes / times["ours"] / 1e6, times["copy"] / times["ours"]
    return f"{times['ours']:8.1f} us {rate:5.2f} TB/s of states, {share:.0%} of the copy"


def prefill(
    heads: tuple[int, int], lengths: Sequence[int], settings: ferrogemm.Settings, device: str
) -> str:
    inputs = draw((1, sum(lengths)), heads, len(lengths), device)
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], device=device)
    ragged = {"offsets": offsets} if len(lengths) > 1 else {}
    by_token = ours(ferrogemm.Settings(batch_invariant=True), **ragged)
    expected = by_token([*inputs[:5], inputs[5].clone()])
    calls = {"ours": ours(settings, **ragged)}
    check(calls["ours"], inputs, expected)
    if device != "cpu" and importlib.util.find_spec("fla"):
        calls["peer"] = peer(ragged.get("offsets"))
        # Its states are [K, V].
        check(calls["peer"], [*inputs[:5], inputs[5].mT.contiguous()], expected)
    times = race(calls, inputs, device)
    other = times.get("peer", math.nan)
    return f"{times['ours']:8.1f} us, the peer {other:7.1f}, ratio {other / times['ours']:.2f}"


def uneven(count: int, total: int) -> list[int]:
    """Lengths between random cuts."""
    cuts = [0, *sorted(random.Random(count).sample(range(1, total), count - 1)), total]
    return [end - start for start, end in zip(cuts, cuts[1:])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192, help="of each prefill")
    parser.add_argument("--portable", action="store_true", help="time the portable kernels")
    parser.add_argument("--dry-run", action="store_true", help="tiny shapes on the CPU")
    options = parser.parse_args()
    device, settings = "cuda", ferrogemm.Settings(portable=options.portable)
    all_heads, tokens, counts = HEADS, options.tokens, [1, 4, 32]
    batches = [(1, 1), (8, 1), (64, 1), (256, 1), (64, 4)]
    if options.dry_run:
        device, all_heads, tokens, counts, batches = "cpu", [(1, 2)], 5, [1, 2], [(2, 1)]
    print(timing.prepare(device))
    for heads in all_heads:
        label = "{:2}/{:<2} heads".format(*heads)
        for batch, each in batches:
            line = decoding(heads, batch, each, settings, device)
            print(f"{label}, decoding {f'{batch}x{each}':12}{line}", flush=True)
        for count in counts:
            line = prefill(heads, uneven(count, tokens), settings, device)
            print(f"{label}, prefill {f'{tokens} in {count}':13}{line}", flush=True)


if __name__ == "__main__":
    main()
