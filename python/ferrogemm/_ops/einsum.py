"""Products whose axes are named by an expression."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._native import einsum
from .._rules import Named, Rule, new_floats, values_of

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["einsum"]


def _results(named: Named) -> list[Tensor]:
    a, b = values_of(named["a"]), values_of(named["b"])
    inputs, output = "".join(named["expr"].split()).split("->")
    sizes = dict(zip(inputs.replace(",", ""), (*a.shape, *b.shape)))
    return new_floats(named, a, [sizes[axis] for axis in output])


RULES = {
    "einsum": Rule(("out",), _results, refuses_gradients=True),
    "deep_gemm_einsum": Rule(("d",)),
    "deep_gemm_quantized_einsum": Rule(("d", "sfd")),
}
