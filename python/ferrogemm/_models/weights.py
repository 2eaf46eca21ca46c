"""Quantized weights as tuples of tensors: taking them apart, stacking, joining and splitting."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Callable

import torch
from torch import Tensor

from .. import _native
from .._ops.quantize import Quantized, QuantizedInt4, TensorScaled
from .precision import BLOCK, FP4_TYPES, holds_int4

# A plain tensor, or a result of `quantize`.
Weight = Any

_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def parts_of(weight: Weight) -> dict[str, Tensor]:
    if isinstance(weight, Tensor):
        return {"values": weight}
    names = "values", "scales", "zero_points" if holds_int4(weight) else "tensor_scale"
    return {name: part for name, part in zip(names, weight) if isinstance(part, Tensor)}


def stated_format(weight: Weight) -> _native.Format | None:
    """Only INT4 needs one."""
    return None if isinstance(weight, Tensor) or not holds_int4(weight) else weight[-1]


def from_parts(parts: Mapping[str, Tensor], format: _native.Format | None) -> Weight:
    if "scales" not in parts:
        return parts["values"]
    if format is not None:
        return QuantizedInt4(parts["values"], parts["scales"], parts.get("zero_points"), format)
    if "tensor_scale" in parts:
        return TensorScaled(parts["values"], parts["scales"], parts["tensor_scale"])
    return Quantized(parts["values"], parts["scales"])


def shape_of(weight: Weight) -> list[int]:
    """That of the numbers, which may be two to a byte."""
    values = parts_of(weight)["values"]
    return [*values.shape[:-1], values.shape[-1] * (2 if values.dtype in FP4_TYPES else 1)]


def are_alike(weights: Sequence[Weight]) -> bool:
    """Whether they have one format and one shape."""
    kinds = {
        (str(stated_format(weight)), *[(t.dtype, t.shape) for t in parts_of(weight).values()])
        for weight in weights
    }
    return len(kinds) == 1


def _combined(weights: Sequence[Weight], combine: Callable[[str, list[Tensor]], Tensor]) -> Weight:
    """torch lacks many operations on FP8 types, so `combine` gets integers."""
    each = [parts_of(weight) for weight in weights]
    parts = {
        name: combine(name, [as_bits(parts[name]) for parts in each]).view(first.dtype)
        for name, first in each[0].items()
    }
    return from_parts(parts, stated_format(weights[0]))


def as_bits(tensor: Tensor) -> Tensor:
    return tensor.detach().view(_INTEGERS_BY_SIZE[tensor.element_size()])


def stacked(matrices: Sequence[Weight]) -> Weight:
    return _combined(matrices, lambda _, parts: torch.stack(parts))


def matrix_of(stack: Weight, index: int) -> Weight:
    return _combined([stack], lambda _, parts: parts[0][index])


def host_copy(weight: Weight) -> Weight:
    return _combined([weight], lambda _, parts: parts[0].to("cpu", copy=True).contiguous())


def has_square_blocks(weight: Weight) -> bool:
    """Whether it is block FP8 that can be read along either axis."""
    parts = parts_of(weight)
    grid = [-(-size // BLOCK) for size in parts["values"].shape[-2:]]
    is_fp8 = parts["values"].dtype == torch.float8_e4m3fn
    return is_fp8 and parts["scales"].dtype == torch.float32 and grid == shape_of(weight[1])[-2:]


def transposed(weight: Weight) -> Weight:
    """A copy of a plain weight, or of one with square blocks."""
    return _combined([weight], lambda _, parts: parts[0].mT.contiguous())


def _with_scales_by_row(weight: Weight) -> Weight:
    if isinstance(weight, Tensor) or weight[1].shape[-2] == weight[0].shape[-2]:
        return weight
    values, scales = weight
    return Quantized(values, scales.repeat_interleave(BLOCK, -2)[..., : values.shape[-2], :])


def _with_square_blocks(weight: Weight) -> Weight:
    """Undoes `_with_scales_by_row`, where that loses nothing."""
    if isinstance(weight, Tensor) or len(weight) != 2:
        return weight
    square = Quantized(weight[0], weight[1][..., ::BLOCK, :])
    is_same = has_square_blocks(square) and torch.equal(_with_scales_by_row(square)[1], weight[1])
    return square if is_same else weight


def joined(pieces: Sequence[Weight], interleaves: bool = False) -> Weight:
    """The rows of gates and ups as one stack. NVFP4 gets a `tensor_scale` for each piece."""
    if len(pieces) == 1:
        return pieces[0]
    # A partial block would shift the blocks after it.
    if interleaves or shape_of(pieces[0])[-2] % BLOCK:
        pieces = [_with_scales_by_row(piece) for piece in pieces]

    def join(name: str, parts: list[Tensor]) -> Tensor:
        if name == "tensor_scale":
            return torch.stack(parts, -1)
        return torch.stack(parts, -2 if interleaves else -3).flatten(-3, -2)

    return _combined(pieces, join)


def split(stack: Weight, count: int, interleaves: bool = False, *, as_stored: bool) -> list[Weight]:
    """Undoes `joined`. `as_stored` looks at the scales, to restore their blocks."""
    if count == 1:
        return [stack]
    rows = shape_of(stack)[-2] // count
    is_by_row = interleaves or rows % BLOCK != 0
    stack = _with_scales_by_row(stack) if is_by_row else stack

    def piece(index: int) -> Weight:
        def cut(name: str, parts: list[Tensor]) -> Tensor:
            if name == "tensor_scale":
                return parts[0][:, index] if parts[0].ndim == 2 else parts[0]
            return parts[0][:, index::count] if interleaves else parts[0].chunk(count, 1)[index]

        result = _combined([stack], cut)
        return _with_square_blocks(result) if is_by_row and as_stored else result

    return [piece(index) for index in range(count)]


def has_two_tensor_scales(stack: Weight) -> bool:
    return isinstance(stack, TensorScaled) and stack.tensor_scale.ndim == 2


def with_shared_tensor_scale(stack: Weight) -> Weight:
    """One product can serve gates and ups only if they share it, as they mostly do."""
    if has_two_tensor_scales(stack) and torch.equal(*stack.tensor_scale.unbind(1)):
        return TensorScaled(stack.values, stack.scales, stack.tensor_scale[:, 0].contiguous())
    return stack


def numbers_of(weight: Weight, dtype: torch.dtype) -> Tensor:
    if isinstance(weight, Tensor):
        return weight.to(dtype)
    return _native.dequantize(weight, out_dtype=dtype)


def keeping_bits(
    convert: Callable[[Tensor], Tensor], parts: Sequence[Tensor]
) -> Callable[[Tensor], Tensor]:
    """For `Module._apply`. Casts touch only floats, so these parts pass through as integers."""

    def move(tensor: Tensor) -> Tensor:
        if not any(tensor is part for part in parts):
            return convert(tensor)
        moved = convert(as_bits(tensor))
        # `type()` casts integers too.
        return tensor.to(moved.device) if moved.is_floating_point() else moved.view(tensor.dtype)

    return move
