"""RMSNorm, with or without a residual."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._native import rms_norm
from .._rules import Named, Rule
from .quantize import floats_or_quantized

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["rms_norm"]


def _results(named: Named) -> list[Tensor]:
    x = named["x"]
    sums = [] if named["residual"] is None else [x.new_empty(x.shape)]
    return floats_or_quantized(x, named["format"]) + sums


RULES = {"rms_norm": Rule(("out",), _results, refuses_gradients=True)}
