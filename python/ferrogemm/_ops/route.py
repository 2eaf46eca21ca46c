"""The choice of experts for a mixture-of-experts layer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple

from .. import _native
from .._rules import Named, Rule, new

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["Routing", "route"]


class Routing(NamedTuple):
    """Each token's experts in int32, best first, and their FP32 weights. Both are [T, top_k]."""

    ids: Tensor
    weights: Tensor


def route(
    logits: Tensor,
    top_k: int,
    scores: Literal["softmax", "sigmoid", "sigmoid_after_top_k", "sqrtsoftplus"] = "softmax",
    *,
    bias: Tensor | None = None,
    groups: int = 1,
    kept_groups: int | None = None,
    group_top_k: int | None = None,
    chosen: Tensor | None = None,
    renormalize: bool = True,
    scale: float = 1.0,
    settings: _native.Settings | None = None,
) -> Routing:
    """Chooses the `top_k` experts with the best `scores` of `logits` [T, E], in one launch.

    A `bias` [E] is added to the scores for the choice only. Of `groups` equal runs of experts, only
    the `kept_groups` compete whose `group_top_k` best scores have the largest sums: by default 1
    for a softmax without a bias, and otherwise 2. The lower id wins a tie. `chosen` [T, top_k]
    replaces the choice. Weights are the chosen scores, divided by their sum if `renormalize`, times
    `scale`.
    """
    choice = bias, groups, kept_groups, group_top_k, chosen
    return Routing(*_native.route(logits, top_k, scores, *choice, renormalize, scale, settings))


def _results(named: Named) -> list[Tensor]:
    logits = named["logits"]
    return [new(logits, (logits.shape[0], named["top_k"]), name) for name in ("int32", "float32")]


RULES = {"route": Rule((), _results, refuses_gradients=True)}
