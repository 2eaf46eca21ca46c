"""Weight gradients of experts: `d[g]` is `c[g]` plus the product over group g's part of K.

Groups come from the tensor on the device, `grouped_layout`. Version 2.1 calls it `ks_tensor`, and
calls the host's list `ks`. That list may be a dummy. `compiled_dims` changes nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Callable

import torch
from torch import Tensor

from .._errors import InvalidArgumentError
from .._native import deep_gemm_k_grouped
from . import _alignment, _settings
from ._arguments import is_count
from .utils.math import ceil_div

if TYPE_CHECKING:
    from .._native import Pair, Recipe

__all__ = [
    "k_grouped_bf16_gemm_tn_contiguous",
    "k_grouped_fp8_gemm_nt_contiguous",
    "k_grouped_fp8_gemm_tn_contiguous",
]

_RECIPE = (1, 1, 128)
# Packed groups that are padded to this many values never need a copy, nor memory for one.
_ADDRESSABLE = 16
_PER_WORD = 4


def _packed_alignment(ks: Sequence[int] | None) -> int:
    is_aligned = isinstance(ks, (list, tuple)) and ks and not any(k % _ADDRESSABLE for k in ks)
    return _ADDRESSABLE if is_aligned else 1


def _check_words(name: str, pair: Pair, k_axis: int, ks: object, recipe: object) -> None:
    """Scales packed without regard to groups have too few words, and would drop the last groups."""
    values, scales = pair if isinstance(pair, (tuple, list)) and len(pair) == 2 else (None, None)
    if not (isinstance(scales, Tensor) and scales.dtype is torch.int32 and scales.dim() == 2):
        return
    block = recipe[-1] if isinstance(recipe, (tuple, list)) and recipe else None
    if not (isinstance(values, Tensor) and isinstance(ks, (tuple, list)) and block in (32, 128)):
        return
    is_true = all(map(is_count, ks)) and sum(ks) * scales.shape[1 - k_axis] == values.numel()
    words = sum(ceil_div(k, _PER_WORD * block) for k in ks) if is_true else 0
    if scales.shape[k_axis] < words:
        raise InvalidArgumentError(
            f"{name}'s scales: expected {words} words along K, since each group starts a new one, "
            f"got shape {list(scales.shape)}"
        )


def _fp8(layout: str) -> Callable[..., None]:
    is_packed = layout == "nt"

    def call(
        a: Pair,
        b: Pair,
        d: Tensor,
        ks_cpu: Sequence[int] | None = None,
        grouped_layout: Tensor | None = None,
        c: Tensor | None = None,
        recipe: Recipe = _RECIPE,
        compiled_dims: str = "",
        use_psum_layout: bool = False,
        *,
        ks: Sequence[int] | None = None,
        ks_tensor: Tensor | None = None,
    ) -> None:
        """In `nt` the groups' [M, K_g] blocks lie end to end. In `tn`, `a` is [K, M]."""
        alignment = _alignment.current if use_psum_layout else 1
        ks = ks if ks_cpu is None else ks_cpu
        if is_packed:
            a, b = _flattened(a), _flattened(b)
            if not use_psum_layout:
                alignment = _packed_alignment(ks)
        groups = (ks_tensor if grouped_layout is None else grouped_layout, bool(use_psum_layout))
        recipe = _RECIPE if recipe is None else recipe
        if not use_psum_layout:
            for name, operand in (("a", a), ("b", b)):
                _check_words(name, operand, int(is_packed), ks, recipe)
        deep_gemm_k_grouped(is_packed, a, b, d, c, *groups, alignment, recipe, _settings.current)

    call.__name__ = call.__qualname__ = f"k_grouped_fp8_gemm_{layout}_contiguous"
    return call


def _flattened(pair: Pair) -> Pair:
    """Packed values may come in any shape. The native call refuses what is no pair."""
    is_pair = isinstance(pair, (tuple, list)) and len(pair) == 2
    if is_pair and isinstance(pair[0], Tensor) and pair[0].dim() != 1:
        return pair[0].reshape(-1), pair[1]
    return pair


def k_grouped_bf16_gemm_tn_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    ks_cpu: Sequence[int] | None = None,
    grouped_layout: Tensor | None = None,
    c: Tensor | None = None,
    compiled_dims: str = "",
    use_psum_layout: bool = False,
    *,
    ks: Sequence[int] | None = None,
    ks_tensor: Tensor | None = None,
) -> None:
    """`a` is [K, M] and `b` is [K, N], both BF16 or both FP16."""
    alignment = _alignment.current if use_psum_layout else 1
    groups = (ks_tensor if grouped_layout is None else grouped_layout, bool(use_psum_layout))
    deep_gemm_k_grouped(False, a, b, d, c, *groups, alignment, None, _settings.current)


k_grouped_fp8_gemm_nt_contiguous = _fp8("nt")
k_grouped_fp8_gemm_tn_contiguous = _fp8("tn")
