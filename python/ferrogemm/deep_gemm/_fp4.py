"""DeepGEMM's FP4 tensors, which are int8 and pack their pairs along the contiguous axis."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .utils.math import transpose_packed_fp4

if TYPE_CHECKING:
    from .._native import Operand


def as_bytes(values: Any) -> Any:
    """Anything but an int8 tensor is left for the native call to judge."""
    is_int8 = isinstance(values, Tensor) and values.dtype is torch.int8
    return values.view(torch.uint8) if is_int8 else values


def _has_pairs_of_rows(k_last: Tensor, scales: object, row_axis: int) -> bool:
    """The stride of an axis of one means nothing, so there the shapes decide."""
    rows, cols = k_last.shape[-2:]
    if (
        rows == 1
        and isinstance(scales, Tensor)
        and scales.dim() >= 2
        and scales.size(row_axis) == 2
    ):
        return True
    return cols > 1 and k_last.stride(-1) != 1 and k_last.stride(-2) == 1


def packed_along_k(operand: Operand, k_is_last: bool | None) -> Operand:
    """The operand as the library takes it.

    FP4 that is contiguous along M or N is copied, unless K may be any axis, which None says.
    """
    if not isinstance(operand, (tuple, list)) or len(operand) != 2:
        return operand
    if getattr(operand[0], "dtype", None) is not torch.int8:
        return operand
    values = operand[0].view(torch.uint8)
    if k_is_last is not None and values.dim() >= 2:
        k_last = values if k_is_last else values.mT
        if _has_pairs_of_rows(k_last, operand[1], -2 if k_is_last else -1):
            k_last = transpose_packed_fp4(k_last.mT)
            values = k_last if k_is_last else k_last.mT
    return values, operand[1]
