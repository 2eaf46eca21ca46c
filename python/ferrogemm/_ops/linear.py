"""The product behind `ferrogemm.linear`, whose autograd is in `_models.linear`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._rules import Named, Rule, new_floats, values_of

if TYPE_CHECKING:
    from torch import Tensor


def _results(named: Named) -> list[Tensor]:
    x = values_of(named["x"])
    return new_floats(named, x, (x.shape[0], values_of(named["weight"]).shape[0]))


RULES = {"linear": Rule((), _results, refuses_gradients=True)}
