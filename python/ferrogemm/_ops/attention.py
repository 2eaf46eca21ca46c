"""Fused attention, over plain tensors and over caches."""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable

from .._native import attention, mla_attention, paged_attention, sparse_attention
from .._rules import Named, Rule, new

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["attention", "mla_attention", "paged_attention", "sparse_attention"]

_LATENT_SIZE = 512


def _rule(value_size: Callable[[Named], int]) -> Rule:
    def results(named: Named) -> list[Tensor]:
        query = named["query"]
        rows = query.shape[:-1]
        lse = [new(query, rows, "float32")] if named["return_lse"] else []
        return [query.new_empty((*rows, value_size(named))), *lse]

    return Rule(("out",), results, refuses_gradients=True)


RULES = {
    "attention": _rule(lambda named: named["value"].shape[-1]),
    "paged_attention": _rule(lambda named: named["value_cache"].shape[-1]),
    "mla_attention": _rule(lambda _: _LATENT_SIZE),
    "sparse_attention": _rule(lambda _: _LATENT_SIZE),
}
