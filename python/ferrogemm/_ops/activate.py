"""The activation of a gated MLP."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._native import activate
from .._rules import Named, Rule
from .quantize import floats_or_quantized

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["activate"]


def _results(named: Named) -> list[Tensor]:
    return floats_or_quantized(named["gate"], named["format"])


RULES = {"activate": Rule(("out",), _results, refuses_gradients=True)}
