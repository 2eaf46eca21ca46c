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
    scores: Literal["softmax", "sigmoid"] = "softmax",
    *,
    bias: Tensor | None = None,
    groups: int = 1,
    kept_groups: int | None = None,
    renormalize: bool = True,
    scale: float = 1.0,
    settings: _native.Settings | None = None,
) -> Routing:
    """Chooses the `top_k` experts with the best `scores` of `logits` [T, E], in one launch.

    Sigmoid scores may have a `bias` [E], which counts for the choice only, and `groups` of experts,
    of which only the `kept_groups` with the largest sums of their two best scores compete. The
    lower id wins a tie. Weights are the chosen scores, divided by their sum if `renormalize`,
    times `scale`.
    """
    return Routing(
        *_native.route(
            logits, top_k, scores, bias, groups, kept_groups, renormalize, scale, settings
        )
    )


def _results(named: Named) -> list[Tensor]:
    logits = named["logits"]
    return [new(logits, (logits.shape[0], named["top_k"]), name) for name in ("int32", "float32")]


RULES = {"route": Rule((), _results, refuses_gradients=True)}
