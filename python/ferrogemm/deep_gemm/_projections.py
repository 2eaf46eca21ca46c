"""Products that serve one kind of layer each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from .._native import deep_gemm_dual_prenorm, deep_gemm_prenorm, deep_gemm_skip_head_mid
from . import _settings
from ._fp4 import packed_along_k

if TYPE_CHECKING:
    from torch import Tensor

    from .._native import Pair, Recipe

__all__ = ["fp8_gemm_nt_skip_head_mid", "tf32_hc_prenorm_gemm", "tf32_hc_prenorm_gemm_dual"]


def fp8_gemm_nt_skip_head_mid(
    a: Pair,
    b: Pair,
    d: Tensor,
    head_splits: Sequence[int],
    recipe: Recipe = None,
    compiled_dims: str = "",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`a @ b.T`, where each head of `d` is (left, mid, right) columns and `mid` stays untouched."""
    factors = packed_along_k(a, True), packed_along_k(b, True)
    deep_gemm_skip_head_mid(*factors, d, head_splits, recipe, _settings.current)


def tf32_hc_prenorm_gemm(
    a: Tensor, b: Tensor, d: Tensor, sqr_sum: Tensor, num_splits: int | None = None
) -> None:
    """`d = a @ b.T`, with FP32 `b` rounded to TF32, and the sum of squares of each BF16 row of `a`.

    With `num_splits`, both FP32 outputs have a leading axis of that many partial sums.
    """
    deep_gemm_prenorm(a, b, d, sqr_sum, num_splits, _settings.current)


def tf32_hc_prenorm_gemm_dual(
    a: Tensor,
    b: Tensor,
    b2: Tensor,
    d: Tensor,
    d2: Tensor,
    sqr_sum: Tensor,
    num_splits: int | None = None,
) -> None:
    """The same, and `d2 = a @ b2.T`. It is from SGLang's fork, and here reads `a` twice."""
    deep_gemm_dual_prenorm(a, b, b2, d, d2, sqr_sum, num_splits, _settings.current)
