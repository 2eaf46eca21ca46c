"""A whole mixture-of-experts layer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._native import moe
from .._rules import Named, Rule, new_floats, values_of

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["moe"]


def _results(named: Named) -> list[Tensor]:
    tokens = values_of(named["tokens"])
    return new_floats(named, tokens, tokens.shape)


RULES = {"moe": Rule(("out",), _results, refuses_gradients=True)}
