"""Products whose axes are named by an expression, such as "bhr,hdr->bhd"."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._errors import InvalidArgumentError
from .._native import deep_gemm_einsum, deep_gemm_quantized_einsum
from . import _settings
from ._arguments import pair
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
    # DeepGEMM never splits the sums of a kept batch, and its callers count on those very bits.
    keeps_batch = getattr(d, "ndim", None) == 3
    settings = _settings.unsplit if keeps_batch else _settings.current
    deep_gemm_einsum(expr, a, b, d, c, None, settings)


def fp8_einsum(
    expr: str,
    a: Pair,
    b: Pair,
    d: Tensor | Pair,
    c: Tensor | None = None,
    recipe: Recipe = _DEFAULT_RECIPE,
    *,
    use_128x4_sfd_layout: bool = False,
) -> None:
    """The same for pairs of quantized values and scales, whose axes are in the same order.

    The recipe gives the blocks along the axis that only `a` has, the axis that only `b` has, and
    the summed axis. Pairs of FP4 run along the summed axis.

    `d` may be a pair of E4M3 values and int32 words, for the BF16 result in MXFP8. The words are
    [rows, columns / 128], or tiles [rows / 128, columns / 128, 128] under `use_128x4_sfd_layout`.
    """
    recipe = _DEFAULT_RECIPE if recipe is None else recipe
    factors = packed_along_k(a, None), packed_along_k(b, None)
    if isinstance(d, (tuple, list)):
        values, words = pair("d", d)
        is_tiled = bool(use_128x4_sfd_layout)
        settings = _settings.current
        deep_gemm_quantized_einsum(expr, *factors, values, words, is_tiled, c, recipe, settings)
    elif use_128x4_sfd_layout:
        raise InvalidArgumentError("use_128x4_sfd_layout: expected a pair as d, got one tensor")
    else:
        deep_gemm_einsum(expr, *factors, d, c, recipe, _settings.current)
