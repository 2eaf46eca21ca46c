"""Fused attention."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._native import attention
from .._rules import Named, Rule, new

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["attention"]


def _results(named: Named) -> list[Tensor]:
    query = named["query"]
    lse = [new(query, query.shape[:-1], "float32")] if named["return_lse"] else []
    return [query.new_empty(query.shape), *lse]


RULES = {"attention": Rule(("out",), _results, refuses_gradients=True)}
