"""From FP8, FP4 or INT4 values and their scales back to floats."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._native import Format, dequantize
from .._rules import Named, Rule, fp4_types, new_floats, torch_type
from .quantize import TransposedPairs

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["dequantize"]


def _has_only_row_blocks(scales: Tensor, size: int, entries: int) -> bool:
    """Whether so many scales suit an axis of `size` bytes as blocks of rows, but not as K."""
    whole = max(size, 1)
    bytes_of_entry = {torch_type("float8_e4m3fn"): [8], torch_type("int32"): [64, 256]}

    def fit(blocks: Sequence[int]) -> bool:
        return any((size + block - 1) // block == entries for block in blocks)

    return fit([32, 128, whole]) and not fit(bytes_of_entry.get(scales.dtype, [16, 64, whole]))


def _runs_down(operand: Sequence[Tensor]) -> bool:
    """Whether pairs of FP4 lie down the columns, as the core decides it."""
    values, scales, *_ = operand
    rows, cols = values.shape[-2:]
    if scales.ndim >= 2:
        down, across = scales.shape[-2:]
        if down == rows and across != cols:
            return rows == 1 and _has_only_row_blocks(scales, cols, across)
        if down != rows and across == cols:
            return not (cols == 1 and _has_only_row_blocks(scales, rows, down))
        if down == rows and (rows > 1 or (rows == 1 and cols > 1)):
            return rows == 1
    is_turned = rows <= 1 or cols <= 1 or values.numel() == 0 or values.stride(-2) <= 1
    return isinstance(operand, TransposedPairs) and is_turned


def _packing(operand: Sequence[Any]) -> Sequence[int]:
    if isinstance(operand[-1], Format):
        return operand[-1]._packing
    if operand[0].dtype not in fp4_types():
        return 1, 1
    return (2, 1) if _runs_down(operand) else (1, 2)


def _results(named: Named) -> list[Tensor]:
    values, (down, across) = named["x"][0], _packing(named["x"])
    *batch, rows, cols = values.shape
    return new_floats(named, values, (*batch, rows * down, cols * across))


RULES = {"dequantize": Rule(("out",), _results, refuses_gradients=True)}
