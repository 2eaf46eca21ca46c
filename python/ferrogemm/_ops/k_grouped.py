"""Products whose K comes in groups."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._native import k_grouped_gemm
from .._rules import Named, Rule, new_floats, values_of

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["k_grouped_gemm"]


def _results(named: Named) -> list[Tensor]:
    a, b = values_of(named["a"]), values_of(named["b"])
    (form,) = (form for form in ("sizes", "ends", "offsets") if named[form] is not None)
    groups = named[form].shape[0] - (1 if form == "offsets" else 0)
    return new_floats(named, a, (groups, a.shape[0], b.shape[1]), "float32")


RULES = {
    "k_grouped_gemm": Rule(("out",), _results, refuses_gradients=True),
    "deep_gemm_k_grouped": Rule(("d",)),
}
