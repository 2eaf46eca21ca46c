"""A layer's tensors, as an engine has loaded them from a checkpoint, restated as an operand.

Engines stack the projections that share an input, and give each rank its shard. Every function here
takes one matrix or a stack of experts, and raises `UnsupportedError` for what no kernel takes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import UnsupportedError
from .._models.repack import repack
from .._native import Format

_BLOCK = 128
_CODES_PER_WORD = 8
# Where AWQ puts each of a word's eight columns.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]

_formats: dict[str, Format] = {}


class Weight(NamedTuple):
    """An operand in the types that a torch operator can take."""

    tensors: list[Tensor]
    format: str
    """Empty for plain floats."""

    @property
    def operand(self) -> Any:
        return (*self.tensors, _format(self.format)) if self.format else self.tensors[0]

    def repacked(self) -> Weight:
        return Weight([*repack(self.operand)[:-1]], self.format) if self.format else self

    @property
    def name(self) -> str:
        return self.format or str(self.tensors[0].dtype).removeprefix("torch.")


class Shape(NamedTuple):
    """That of one matrix."""

    widths: Sequence[int]
    """The rows of each projection."""
    depth: int

    @property
    def rows(self) -> int:
        return sum(self.widths)


def plain(values: Tensor, shape: Shape) -> Weight:
    _expect(values, (torch.bfloat16, torch.float16), shape.rows, shape.depth)
    return Weight([values], "")


def fp8(values: Tensor, scales: Tensor, shape: Shape, block: Sequence[int] | None) -> Weight:
    """With a scale for each block, or without a `block` for each row."""
    _expect(values, (torch.float8_e4m3fn,), shape.rows, shape.depth)
    if block is None:
        if scales.shape != (*values.shape[:-1], 1):
            raise UnsupportedError("FP8 with a scale for each tensor")
        return Weight([values, scales.float()], "row")
    # Each projection's blocks start at its own first row.
    if list(block) != [_BLOCK] * 2 or any(width % _BLOCK for width in shape.widths[:-1]):
        raise UnsupportedError("FP8 in other blocks than whole ones of 128x128")
    types = torch.float32, torch.bfloat16, torch.float8_e8m0fnu
    _expect(scales, types, -(-shape.rows // _BLOCK), -(-shape.depth // _BLOCK))
    return Weight([values, scales.float()], "block")


def mxfp4(values: Tensor, scales: Tensor, shape: Shape) -> Weight:
    _expect(values, (torch.uint8,), shape.rows, shape.depth / 2)
    _expect(scales, (torch.uint8, torch.float8_e8m0fnu), shape.rows, shape.depth / 32)
    return Weight([values, scales.view(torch.uint8)], "mxfp4")


def nvfp4(values: Tensor, scales: Tensor, tensor_scales: Tensor, shape: Shape) -> Weight:
    """`tensor_scales` has a factor for each projection of each matrix."""
    _expect(values, (torch.uint8,), shape.rows, shape.depth / 2)
    _expect(scales, (torch.float8_e4m3fn,), shape.rows, shape.depth / 16)
    factors = tensor_scales.float().reshape(*values.shape[:-2], -1)
    if not torch.equal(factors, factors[..., :1].expand_as(factors)):
        raise UnsupportedError("NVFP4 whose stacked projections differ in their tensor scale")
    return Weight([values, scales, factors[..., 0].clone()], "nvfp4")


def int4(words: Tensor, scales: Tensor, zero_words: Tensor | None, shape: Shape) -> Weight:
    """As compressed-tensors has it: codes are packed along the rows, and zero points down the
    columns. The transposes of GPTQ's tensors are such too."""
    _expect(words, (torch.int32,), shape.rows, shape.depth / _CODES_PER_WORD)
    zero_points = None if zero_words is None else _codes(zero_words.mT).mT
    return _int4(words.contiguous().view(torch.uint8), scales, zero_points, shape)


def awq(words: Tensor, scales: Tensor, zero_words: Tensor, shape: Shape) -> Weight:
    """The transposed matrix, whose words hold their codes in AWQ's order."""
    _expect(words, (torch.int32,), shape.depth, shape.rows / _CODES_PER_WORD)
    values = words.new_empty(*words.shape[:-2], shape.rows, shape.depth // 2, dtype=torch.uint8)
    # One expert at a time, since the engine may have left little memory.
    for target, source in zip(_matrices(values), _matrices(words)):
        codes = _awq_codes(source)
        target.copy_((codes[0::2] | codes[1::2] << 4).T)
    return _int4(values, scales.mT, _awq_codes(zero_words).mT, shape)


def _int4(values: Tensor, scales: Tensor, zero_points: Tensor | None, shape: Shape) -> Weight:
    group = shape.depth / scales.shape[-1]
    suffix = {32.0: "_g32", 64.0: "_g64", 128.0: ""}.get(group)
    if suffix is None:
        raise UnsupportedError("INT4 in other groups than 32, 64 or 128")
    _expect(scales, (torch.bfloat16, torch.float16), shape.rows, scales.shape[-1])
    name = "int4" + suffix + ("_f16" if scales.dtype == torch.float16 else "")
    if zero_points is None:
        return Weight([values, scales.contiguous()], name)
    _expect(zero_points, (torch.uint8,), *scales.shape[-2:])
    return Weight([values, scales.contiguous(), zero_points.contiguous()], name + "_zp")


def _codes(words: Tensor) -> Tensor:
    pairs = words.flatten().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).view(*words.shape[:-1], -1)


def _awq_codes(words: Tensor) -> Tensor:
    return _codes(words).view(*words.shape, _CODES_PER_WORD)[..., _AWQ_PLACES].flatten(-2)


def _matrices(stack: Tensor) -> Sequence[Tensor]:
    return stack.unbind() if stack.ndim == 3 else [stack]


def _expect(tensor: Tensor, types: Sequence[torch.dtype], rows: float, cols: float) -> None:
    if tensor.dtype not in types or tensor.shape[-2:] != (rows, cols):
        raise UnsupportedError(f"{tensor.dtype} of shape {list(tensor.shape)}")


def _format(name: str) -> Format:
    # torch.compile can trace this, unlike `functools.cache`.
    if name not in _formats:
        _formats[name] = Format(name)
    return _formats[name]
