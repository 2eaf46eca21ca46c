"""From FP8 or FP4 values and their scales back to floats."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._native import Format, dequantize
from .._rules import Named, Rule, fp4_types, new_floats

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["dequantize"]


def _inferred_packing(values: Tensor, scales: Tensor) -> list[int]:
    """Pairs of FP4 lie down the columns if only those have a scale each."""
    if values.dtype not in fp4_types():
        return [1, 1]
    if scales.ndim < 2:
        return [1, 2]
    (rows, cols), (down, across) = values.shape[-2:], scales.shape[-2:]
    runs_down = across == cols and (down != rows or (rows == 1 and cols > 1))
    return [2, 1] if runs_down else [1, 2]


def _results(named: Named) -> list[Tensor]:
    values, scales, *_ = operand = named["x"]
    last = operand[-1]
    down, across = last._packing if isinstance(last, Format) else _inferred_packing(values, scales)
    *batch, rows, cols = values.shape
    return new_floats(named, values, (*batch, rows * down, cols * across))


RULES = {"dequantize": Rule(("out",), _results, refuses_gradients=True)}
