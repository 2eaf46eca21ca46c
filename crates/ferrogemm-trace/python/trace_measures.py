"""Ways to measure how far a solution's outputs are from right. Each gives figures per output."""

from __future__ import annotations

import json
import math
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

CHUNK = 1 << 24
DRAWS = 2048
# Sums of probabilities round, so the edge of a nucleus is not sharp.
NUCLEUS_SLACK = 1e-3

Figures = dict[str, Any]


class Trial(NamedTuple):
    inputs: dict[str, Any]
    found: list[Tensor]
    expected: list[Tensor]
    call_again: Callable[[], list[Tensor]]
    atol: float
    rtol: float


def elements(trial: Trial) -> list[Figures]:
    return [differences(*pair, trial) for pair in zip(trial.found, trial.expected)]


def differences(found: Tensor, expected: Tensor, trial: Trial) -> Figures:
    if "float4" in str(found.dtype):
        found, expected = found.view(torch.uint8), expected.view(torch.uint8)
    worst = torch.zeros(2, dtype=torch.float64, device=found.device)
    failures = 0
    for start in range(0, found.numel(), CHUNK):
        x, y = (whole.reshape(-1)[start : start + CHUNK].double() for whole in (found, expected))
        # Equal infinities are right, as in the log-sum-exp of an empty row.
        absolute = torch.where(x == y, 0.0, (x - y).abs())
        relative = absolute / (y.abs() + 1e-8)
        failures += int((~((absolute <= trial.atol) | (relative <= trial.rtol))).sum())
        worst = torch.maximum(worst, torch.stack([absolute.max(), relative.max()]))
    largest = [x if math.isfinite(x) else json.dumps(x) for x in worst.tolist()]
    matched = 1 - failures / max(found.numel(), 1)
    return {"absolute": largest[0], "relative": largest[1], "matched": matched}


def unmeasurable(problem: str) -> list[Figures]:
    return [{"absolute": "Infinity", "relative": "Infinity", "matched": 0, "problem": problem}]


def sorted_scores(trial: Trial) -> list[Figures]:
    """For a top-k indexer: neither the order of the keys nor the winner of a near tie matters."""
    queries, cache, weights, lengths, table = trial.inputs.values()
    page_size, size = cache.shape[1], queries.shape[2]
    pages = cache.flatten(1)
    keys = pages[:, : page_size * size].reshape(-1, size)
    scales = pages[:, page_size * size :].reshape(-1).view(torch.float32)
    offsets = torch.arange(page_size, device=cache.device)
    scores = torch.zeros(2, *trial.found[0].shape, dtype=torch.float64, device=cache.device)
    for row, lists in enumerate(zip(trial.found[0].long(), trial.expected[0].long())):
        visible = (table[row].long()[:, None] * page_size + offsets).flatten()[: lengths[row]]
        chosen = lists[0][lists[0] != -1]
        if not torch.isin(chosen, visible).all():
            return unmeasurable(f"names a key outside sequence {row}")
        if (chosen.bincount(minlength=len(keys)) > visible.bincount(minlength=len(keys))).any():
            return unmeasurable(f"names a key of sequence {row} twice")
        if not torch.equal(lists[0] == -1, lists[1] == -1):
            return unmeasurable(f"has other padding than the reference in row {row}")
        for side, tokens in enumerate(lists):
            tokens = tokens[tokens != -1]
            values = keys[tokens].view(torch.float8_e4m3fn).double() * scales[tokens, None]
            logits = (values @ queries[row].double().T).relu() @ weights[row].double()
            scores[side, row, : len(tokens)] = logits.sort().values
    return [differences(scores[0], scores[1], trial)]


def draws(trial: Trial) -> list[Figures]:
    """For a sampler: each draw must be allowed, and together they must follow the distribution."""
    probs = trial.inputs["probs"].double()
    probs = probs.reshape(-1, probs.shape[-1])
    rows, vocabulary = probs.shape
    if rows == 0:
        return elements(trial)
    calls = range(max(math.ceil(DRAWS / rows), 8))
    tokens = torch.stack([trial.call_again()[0].reshape(rows).long() for _ in calls], 1)
    if ((tokens < 0) | (tokens >= vocabulary)).any():
        return unmeasurable("names a token outside the vocabulary")

    def column(name: str, default: float) -> Tensor:
        return torch.as_tensor(trial.inputs.get(name, default), device=probs.device).reshape(-1, 1)

    ranked = probs.sort(descending=True).values
    top_k, top_p = column("top_k", 0), column("top_p", 1.0).clamp(min=1e-30)
    kept = ranked * ((torch.arange(vocabulary, device=probs.device) < top_k) | (top_k <= 0))
    ahead = (kept.cumsum(1) - kept) / kept.sum(1, keepdim=True)
    allowed = (kept > 0) & (ahead <= top_p + NUCLEUS_SLACK)
    drawn = probs.gather(1, tokens)
    if (drawn < torch.where(allowed, ranked, math.inf).amin(1, keepdim=True)).any():
        return unmeasurable("names a token that top_k or top_p rules out")

    # A random point in each draw's stretch of the cumulative distribution is uniform on [0, 1].
    kept = kept * (ahead <= top_p)
    cumulative = torch.nn.functional.pad(kept.cumsum(1) / kept.sum(1, keepdim=True), (1, 0))
    low, high = (
        cumulative.gather(1, torch.searchsorted(-ranked, -drawn, right=right))
        for right in (False, True)
    )
    points = torch.lerp(low, high, torch.rand_like(low)).flatten().sort().values
    even = (torch.arange(len(points), device=probs.device) + 0.5) / len(points)
    distance = float((points - even).abs().max())
    figures = {"absolute": distance, "relative": distance, "matched": 1}
    return [{**figures, "distance": distance, "draws": len(points)}]
