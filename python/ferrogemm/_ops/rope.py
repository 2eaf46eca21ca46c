"""RoPE, and appends to a cache."""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable

from .._native import append_kv, rope, rope_append_kv
from .._rules import Named, Rule

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["append_kv", "rope", "rope_append_kv"]


def _like(*names: str) -> Callable[[Named], list[Tensor]]:
    return lambda named: [named["query"].new_empty(named[name].shape) for name in names]


RULES = {
    "rope": Rule(("out",), _like("query", "key"), refuses_gradients=True),
    "append_kv": Rule(("cache",), refuses_gradients=True),
    "rope_append_kv": Rule(("out", "cache"), _like("query"), refuses_gradients=True),
}
