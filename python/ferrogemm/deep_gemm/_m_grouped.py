"""Products whose rows come in groups, each with its own weights.

In `nt`, `b` is [G, N, K], and in `nn` it is [G, K, N]. `m_indices` is version 2.1's name for
`grouped_layout`. `compiled_dims` and `disable_ue8m0_cast` change nothing, as in dense products.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable

from torch import Tensor

from .._native import deep_gemm_m_grouped
from . import _alignment, _settings
from ._fp4 import packed_along_k

if TYPE_CHECKING:
    from .._native import Operand, Pair, Recipe

__all__ = [
    "bf16_m_grouped_gemm_nt_masked",
    "fp8_m_grouped_gemm_nt_masked",
    "m_grouped_bf16_gemm_nn_contiguous",
    "m_grouped_bf16_gemm_nt_contiguous",
    "m_grouped_bf16_gemm_nt_masked",
    "m_grouped_fp4_gemm_nt_contiguous",
    "m_grouped_fp4_gemm_nt_masked",
    "m_grouped_fp8_fp4_gemm_nn_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_masked",
    "m_grouped_fp8_gemm_nn_contiguous",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
]


def _contiguous(
    k_is_last: bool,
    a: Operand,
    b: Operand,
    d: Tensor,
    layout: Tensor | None,
    use_psum_layout: bool,
    ensure_zero_padding: bool,
    expected_m: int | None,
    recipes: tuple[Recipe, Recipe, Recipe] | None,
) -> None:
    form = "ends" if use_psum_layout else "labels"
    # Padding that is labelled -1 gets its zeros whatever the switch says.
    zeros = _alignment.current if ensure_zero_padding or not use_psum_layout else 1
    alignments = (_alignment.current, zeros)
    deep_gemm_m_grouped(
        form, k_is_last, a, b, d, layout, alignments, expected_m, recipes, _settings.current
    )


def _fp8_contiguous(layout: str) -> Callable[..., None]:
    def call(
        a: Pair,
        b: Pair,
        d: Tensor,
        grouped_layout: Tensor | None = None,
        recipe: Recipe = None,
        recipe_a: Recipe | str = None,
        recipe_b: Recipe = None,
        compiled_dims: str = "",
        disable_ue8m0_cast: bool = False,
        use_psum_layout: bool = False,
        ensure_zero_padding: bool = True,
        expected_m_for_psum_layout: int | None = None,
        *,
        m_indices: Tensor | None = None,
    ) -> None:
        """Rows [M, K] with a label each, or with their groups' ends under `use_psum_layout`."""
        if isinstance(recipe_a, str):
            # Version 2.1 has compiled_dims and disable_ue8m0_cast in these two places.
            recipe_a = recipe_b = None
        _contiguous(
            layout == "nt",
            packed_along_k(a, True),
            packed_along_k(b, layout == "nt"),
            d,
            m_indices if grouped_layout is None else grouped_layout,
            use_psum_layout,
            ensure_zero_padding,
            expected_m_for_psum_layout,
            (recipe, recipe_a, recipe_b),
        )

    call.__name__ = call.__qualname__ = f"m_grouped_fp8_gemm_{layout}_contiguous"
    return call


def _bf16_contiguous(layout: str) -> Callable[..., None]:
    def call(
        a: Tensor,
        b: Tensor,
        d: Tensor,
        grouped_layout: Tensor | None = None,
        compiled_dims: str = "",
        use_psum_layout: bool = False,
        ensure_zero_padding: bool = True,
        expected_m_for_psum_layout: int | None = None,
        *,
        m_indices: Tensor | None = None,
    ) -> None:
        """BF16 or FP16 rows [M, K], grouped as in the FP8 call."""
        rows = m_indices if grouped_layout is None else grouped_layout
        padding = (use_psum_layout, ensure_zero_padding)
        _contiguous(layout == "nt", a, b, d, rows, *padding, expected_m_for_psum_layout, None)

    call.__name__ = call.__qualname__ = f"m_grouped_bf16_gemm_{layout}_contiguous"
    return call


def m_grouped_fp8_gemm_nt_masked(
    a: Pair,
    b: Pair,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: Recipe = None,
    recipe_a: Recipe | str = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "",
    disable_ue8m0_cast: bool = False,
) -> None:
    """The first `masked_m[g]` rows of each matrix in [G, M, K]. `expected_m` is a hint."""
    recipes = (recipe, None, None) if isinstance(recipe_a, str) else (recipe, recipe_a, recipe_b)
    left, right = packed_along_k(a, True), packed_along_k(b, True)
    deep_gemm_m_grouped(
        "counts", True, left, right, d, masked_m, (1, 1), expected_m, recipes, _settings.current
    )


def m_grouped_bf16_gemm_nt_masked(
    a: Tensor, b: Tensor, d: Tensor, masked_m: Tensor, expected_m: int, compiled_dims: str = ""
) -> None:
    """The first `masked_m[g]` rows of each BF16 or FP16 matrix in [G, M, K]."""
    deep_gemm_m_grouped(
        "counts", True, a, b, d, masked_m, (1, 1), expected_m, None, _settings.current
    )


m_grouped_fp8_gemm_nt_contiguous = m_grouped_fp8_fp4_gemm_nt_contiguous = _fp8_contiguous("nt")
m_grouped_fp8_gemm_nn_contiguous = m_grouped_fp8_fp4_gemm_nn_contiguous = _fp8_contiguous("nn")
m_grouped_bf16_gemm_nt_contiguous = _bf16_contiguous("nt")
m_grouped_bf16_gemm_nn_contiguous = _bf16_contiguous("nn")
m_grouped_fp8_fp4_gemm_nt_masked = fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
m_grouped_fp4_gemm_nt_contiguous = m_grouped_fp8_gemm_nt_contiguous
m_grouped_fp4_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
bf16_m_grouped_gemm_nt_masked = m_grouped_bf16_gemm_nt_masked
