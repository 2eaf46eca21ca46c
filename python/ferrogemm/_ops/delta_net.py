"""The gated delta net, over a pool of states."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._native import gated_delta_net
from .._rules import Named, Rule

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["gated_delta_net"]


def _results(named: Named) -> list[Tensor]:
    return [named["value"].new_empty(named["value"].shape)]


RULES = {"gated_delta_net": Rule(("out", "states"), _results, refuses_gradients=True)}
