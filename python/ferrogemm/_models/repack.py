"""`ferrogemm.repack`, which lays four-bit weights out as the kernels read them."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import Tensor

from .._native import Format
from .weights import as_bits

Operand = TypeVar("Operand")

# Rows of values arrive by TMA, and those of scales and zero points in words.
_VALUE_ALIGNMENT, _SCALE_ALIGNMENT = 16, 4


def repack(operand: Operand) -> Operand:
    """The same operand, laid out so that no product has to copy any of it. Call it once, at load.

    Four-bit weights, or their `.T`, get rows that run along K and start on aligned addresses, with
    a few bytes between them if need be. Types, shapes and numbers stay the same. Tensors that need
    no change are returned as they are, and so are operands in other formats.
    """
    parts: Any = operand
    if isinstance(parts, (tuple, list)) and any(getattr(it, "is_meta", False) for it in parts):
        return operand
    format = Format.of(parts)
    if format is None or max(format._packing) == 1:
        return operand
    is_transposed = format._packing[0] > 1

    def laid_out(index: int, part: Any) -> Any:
        # A tensor scale has no rows, and scales of four bytes may have any strides.
        if not isinstance(part, Tensor) or part.ndim < 2 or part.element_size() > 2:
            return part
        rows = part.mT if is_transposed else part
        aligned = _with_aligned_rows(rows, _SCALE_ALIGNMENT if index else _VALUE_ALIGNMENT)
        return part if aligned is rows else aligned.mT if is_transposed else aligned

    results = [laid_out(index, part) for index, part in enumerate(parts)]
    return parts._make(results) if hasattr(parts, "_make") else type(parts)(results)  # type: ignore[no-any-return]


def _with_aligned_rows(rows: Tensor, alignment: int) -> Tensor:
    *outer, cols = rows.shape
    per_step = alignment // rows.element_size()
    steps = [stride for size, stride in zip(outer, rows.stride()) if size > 1]
    is_aligned = all(step % per_step == 0 for step in (rows.storage_offset(), *steps))
    if rows.numel() == 0 or (is_aligned and (cols == 1 or rows.stride(-1) == 1)):
        return rows
    bits = as_bits(rows)
    # Tensors made in inference mode could not be loaded into.
    with torch.inference_mode(False):
        padded = bits.new_zeros(*outer, cols + -cols % per_step)
        return padded[..., :cols].copy_(bits).view(rows.dtype)
