"""RMSNorm, with or without a residual."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._native import rms_norm
from .._rules import Named, Rule

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["rms_norm"]


def _results(named: Named) -> list[Tensor]:
    x = named["x"]
    return [x.new_empty(x.shape) for _ in range(1 if named["residual"] is None else 2)]


RULES = {"rms_norm": Rule(("out",), _results, refuses_gradients=True)}
