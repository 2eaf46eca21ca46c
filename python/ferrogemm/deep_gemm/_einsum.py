"""Products whose axes are named by an expression, such as "bhr,hdr->bhd"."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._errors import UnsupportedError
from .._native import deep_gemm_einsum
from . import _settings
from ._fp4 import packed_along_k

if TYPE_CHECKING:
    from torch import Tensor

    from .._native import Pair, Recipe

__all__ = ["einsum", "fp8_einsum"]

_DEFAULT_RECIPE = (1, 128, 128)


def einsum(
    expr: str, a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, use_cublaslt: bool = False
) -> None:
    """`d = einsum(expr, a, b) + c` in BF16 or FP16. `use_cublaslt` changes nothing."""
    deep_gemm_einsum(expr, a, b, d, c, None, _settings.current)


def fp8_einsum(
    expr: str,
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = _DEFAULT_RECIPE,
    *,
    use_128x4_sfd_layout: bool = False,
) -> None:
    """The same for pairs of quantized values and scales, whose axes are in the same order.

    The recipe gives the blocks along the axis that only `a` has, the axis that only `b` has, and
    the summed axis. Pairs of FP4 run along the summed axis.
    """
    if use_128x4_sfd_layout:
        raise UnsupportedError("use_128x4_sfd_layout: no kernel quantizes the result")
    recipe = _DEFAULT_RECIPE if recipe is None else recipe
    factors = packed_along_k(a, None), packed_along_k(b, None)
    deep_gemm_einsum(expr, *factors, d, c, recipe, _settings.current)
