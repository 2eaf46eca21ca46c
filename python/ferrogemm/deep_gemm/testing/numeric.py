"""Comparing and sizing tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

__all__ = ["assert_bitwise_equal", "calc_diff", "count_bytes"]


def calc_diff(x: Tensor, y: Tensor) -> Tensor:
    """`|x - y|^2 / (|x|^2 + |y|^2)` in float64, as a scalar tensor. Two zeros differ by zero."""
    x, y = x.double(), y.double()
    energy = sum(part.square().sum() for part in torch.broadcast_tensors(x, y))
    return (x - y).square_().sum() / (energy + torch.finfo(torch.float64).tiny)


def count_bytes(*tensors: Any) -> int:
    """The bytes of all elements, through any nesting of tuples and lists. None has none."""
    return sum(
        count_bytes(*item) if isinstance(item, (tuple, list)) else item.nbytes
        for item in tensors
        if item is not None
    )


def assert_bitwise_equal(x: Tensor, y: Tensor, label: str = "") -> None:
    """Demands the same type, shape and bits, so NaN equals itself and the two zeros differ."""
    prefix = f"{label}: " if label else ""
    if (x.dtype, x.shape) != (y.dtype, y.shape):
        raise AssertionError(f"{prefix}{x.dtype} {list(x.shape)} is not {y.dtype} {list(y.shape)}")
    # One element is contiguous at any stride, but a view of its bytes needs a stride of 1.
    x_bytes, y_bytes = (
        tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8) for tensor in (x, y)
    )
    if not torch.equal(x_bytes, y_bytes):
        wrong = (x_bytes != y_bytes).view(*x.shape, x.element_size()).any(-1).nonzero()
        at = tuple(wrong[0].tolist())
        first = f"{x[at].item()} against {y[at].item()} at {list(at)}"
        raise AssertionError(f"{prefix}{len(wrong)} of {x.numel()} elements differ, first {first}")
