"""Dense products, `d = alpha * a @ b + c`.

In `nt`, `a` is [M, K] and `b` is [N, K]; the other letter means the other order of axes.
`compiled_dims` and `disable_ue8m0_cast` are accepted and change nothing: the planner decides what
a kernel is specialised for, and scales are never rounded.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable

import torch
from torch import Tensor

from .._native import deep_gemm_dense
from . import _settings
from ._fp4 import packed_along_k

if TYPE_CHECKING:
    from .._native import Operand, Pair, Recipe

__all__ = [
    "bf16_gemm_nn",
    "bf16_gemm_nt",
    "bf16_gemm_tn",
    "bf16_gemm_tt",
    "cublaslt_gemm_nn",
    "cublaslt_gemm_nt",
    "cublaslt_gemm_tn",
    "cublaslt_gemm_tt",
    "fp4_gemm_nt",
    "fp8_fp4_gemm_nn",
    "fp8_fp4_gemm_nt",
    "fp8_fp4_gemm_tn",
    "fp8_fp4_gemm_tt",
    "fp8_gemm_nn",
    "fp8_gemm_nt",
    "fp8_gemm_tn",
    "fp8_gemm_tt",
]

# Whether K is the last axis of `a` and of `b`.
_K_IS_LAST = {"nt": (True, True), "nn": (True, False), "tn": (False, False), "tt": (False, True)}


def _in_four_layouts(
    name: str, build: Callable[[tuple[bool, bool]], Callable[..., None]]
) -> list[Callable[..., None]]:
    """Builds a call for nt, nn, tn and tt, named so that it prints and pickles like any other."""
    calls = []
    for layout, k_is_last in _K_IS_LAST.items():
        call = build(k_is_last)
        call.__name__ = call.__qualname__ = f"{name}_{layout}"
        calls.append(call)
    return calls


def _fp8(k_is_last: tuple[bool, bool]) -> Callable[..., None]:
    def call(
        a: Pair,
        b: Pair,
        d: Tensor,
        c: Tensor | None = None,
        recipe: Recipe = None,
        recipe_a: Recipe | str = None,
        recipe_b: Recipe = None,
        compiled_dims: str = "",
        disable_ue8m0_cast: bool = False,
        alpha: float | None = None,
    ) -> None:
        """The product of two pairs of FP8 or FP4 values and scales, in the recipe's blocks."""
        if isinstance(recipe_a, str):
            # Version 2.1 has compiled_dims and disable_ue8m0_cast in these two places.
            recipe_a = recipe_b = None
        recipes = (recipe, recipe_a, recipe_b)
        left, right = packed_along_k(a, k_is_last[0]), packed_along_k(b, k_is_last[1])
        deep_gemm_dense(k_is_last, left, right, d, c, alpha, recipes, _settings.current)

    return call


def _bf16(k_is_last: tuple[bool, bool]) -> Callable[..., None]:
    def call(
        a: Tensor,
        b: Tensor,
        d: Tensor,
        c: Tensor | None = None,
        compiled_dims: str = "",
        alpha: float | None = None,
    ) -> None:
        """The product of two BF16 or two FP16 matrices."""
        deep_gemm_dense(k_is_last, a, b, d, c, alpha, None, _settings.current)

    return call


def _unscaled(k_is_last: tuple[bool, bool]) -> Callable[..., None]:
    def call(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
        """The product of two BF16, FP16 or unscaled E4M3 matrices, on ferrogemm's own kernels."""
        factors: tuple[Operand, Operand] = (a, b)
        if isinstance(a, Tensor) and a.dtype == torch.float8_e4m3fn:
            one = torch.ones((), dtype=torch.float32, device=a.device)
            factors = ((a, one), (b, one))
        deep_gemm_dense(k_is_last, *factors, d, c, None, None, _settings.current)

    return call


fp8_gemm_nt, fp8_gemm_nn, fp8_gemm_tn, fp8_gemm_tt = _in_four_layouts("fp8_gemm", _fp8)
fp8_fp4_gemm_nt, fp8_fp4_gemm_nn = fp8_gemm_nt, fp8_gemm_nn
fp8_fp4_gemm_tn, fp8_fp4_gemm_tt = fp8_gemm_tn, fp8_gemm_tt
fp4_gemm_nt = fp8_gemm_nt
bf16_gemm_nt, bf16_gemm_nn, bf16_gemm_tn, bf16_gemm_tt = _in_four_layouts("bf16_gemm", _bf16)
cublaslt_gemm_nt, cublaslt_gemm_nn, cublaslt_gemm_tn, cublaslt_gemm_tt = _in_four_layouts(
    "cublaslt_gemm", _unscaled
)
