"""`sample` against FlashInfer's samplers, where that is installed, and against `torch.argmax`.

A ratio is the peer's time over ours, and a family's is the geometric mean.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import math
import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

import ferrogemm
import timing

SHAPES = [(1, 128256), (16, 128256), (64, 151936), (256, 151936)]
TOP_K, TOP_P = 50, 0.9
FILTERS = {
    "top-k": ("top_k",),
    "top-p": ("top_p",),
    "joint": ("top_k", "top_p", "joint"),
    "k then p": ("top_k", "top_p"),
}


class Case(NamedTuple):
    family: str
    label: str
    scores: Tensor
    options: dict[str, Any]
    calls: dict[str, Callable[[Tensor], Tensor]]


def flashinfer_call(options: dict[str, Any]) -> Callable[[Tensor], Tensor]:
    """Its seed and offset are given, so that it needs no launch for torch's generator."""
    peer = importlib.import_module("flashinfer.sampling")
    names = [name for name in ("top_k", "top_p") if name in options]
    function = getattr(peer, "_".join([*names, "sampling_from_probs"]))
    order = {"filter_apply_order": "joint"} if "joint" in options else {}
    calls = iter(range(0, 2**62, 4096))
    filters = [options[name] for name in names]
    return lambda scores: function(scores, *filters, **order, seed=1, offset=next(calls))


def listed(rows: int, vocabulary: int, spread: float, device: str) -> Iterator[Case]:
    logits = spread * torch.randn(rows, vocabulary, dtype=torch.bfloat16, device=device)
    probabilities = logits.float().softmax(-1)
    state = torch.tensor([[seed, 0] for seed in range(rows)], device=device)
    by_row = {
        "top_k": torch.full((rows,), TOP_K, dtype=torch.int32, device=device),
        "top_p": torch.full((rows,), TOP_P, device=device),
        "joint": True,
    }
    for label, names in FILTERS.items():
        options = {name: by_row[name] for name in names}
        calls = {"ours": partial(ferrogemm.sample, state=state, probabilities=True, **options)}
        peers = {}
        if device == "cuda" and importlib.util.find_spec("flashinfer"):
            peers["flashinfer"] = flashinfer_call(options)
        yield Case("fp32 probabilities", label, probabilities, options, {**calls, **peers})
    for label, names in {"plain": (), "top-p": ("top_p",), "k then p": ("top_k", "top_p")}.items():
        options = {name: by_row[name] for name in names}
        ours = partial(ferrogemm.sample, state=state, **options)
        yield Case("bf16 logits", label, logits, options, {"ours": ours})
    greedy = {"ours": ferrogemm.sample, "argmax": partial(torch.argmax, dim=-1)}
    yield Case("bf16 greedy", "", logits, {"top_k": 1}, greedy)


def is_allowed(case: Case, tokens: Tensor) -> bool:
    scores = case.scores.float()
    chances = scores if case.family.endswith("probabilities") else scores.softmax(-1)
    above = scores > scores.gather(1, tokens.long()[:, None])
    in_top_k = above.sum(1) < case.options.get("top_k", math.inf)
    in_top_p = (chances * above).sum(1) < case.options.get("top_p", 1) + 1e-3
    return bool((in_top_k & in_top_p).all())


def race(case: Case, copies: Sequence[Tensor], device: str) -> dict[str, float]:
    bursts = {}
    for name, call in case.calls.items():
        if not is_allowed(case, call(case.scores)):
            raise SystemExit(f"{name} chose a token that is not allowed")
        bursts[name] = timing.Burst(call, copies, len(copies), device)
        bursts[name].lengthen(timing.BURST_MICROSECONDS)
    return timing.take_turns(bursts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spread", type=float, default=4, help="the deviation of the logits")
    parser.add_argument("--dry-run", action="store_true", help="tiny shapes on the CPU")
    options = parser.parse_args()
    device = "cpu" if options.dry_run else "cuda"
    print(f"{timing.prepare(device)}\n{'':42}{'us':>8}{'TB/s':>6}{'ratio':>7}")
    ratios: dict[str, list[float]] = {}
    for rows, vocabulary in [(2, 500)] if options.dry_run else SHAPES:
        for case in listed(rows, vocabulary, options.spread, device):
            rotation = timing.rotation([case.scores], case.scores.nbytes, device)
            times = race(case, [scores for (scores,) in rotation], device)
            own = times.pop("ours")
            line = f"{case.family:20}{f'{rows}x{vocabulary}':12}{case.label:10}{own:8.1f}"
            line += f"{case.scores.nbytes / own / 1e6:6.2f}"
            for name, time in times.items():
                ratios.setdefault(case.family, []).append(time / own)
                line += f"{time / own:7.2f}  {name} {time:.1f}"
            print(line, flush=True)
    for family, found in ratios.items():
        print(f"{family}: {statistics.geometric_mean(found):.3f}, at least {min(found):.3f}")


if __name__ == "__main__":
    main()
