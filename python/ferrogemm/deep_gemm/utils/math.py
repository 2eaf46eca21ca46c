"""Integer helpers, and casts to FP8 and FP4."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor

from ... import _native
from ..._errors import ArgumentTypeError, InvalidArgumentError
from .. import _settings
from .._device import may_read_back

__all__ = [
    "align",
    "cast_back_from_fp4",
    "ceil_div",
    "ceil_to_ue8m0",
    "pack_ue8m0_to_int",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_custom_dims_cast_to_fp8",
    "per_token_cast_to_fp4",
    "per_token_cast_to_fp8",
    "transpose_packed_fp4",
    "unpack_ue8m0_from_int",
]

_FRACTION_BITS = 23
_FRACTION_MASK = (1 << _FRACTION_BITS) - 1

_FP4_MAX = 6.0
_FP4_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
_SMALLEST_AMAX = 1e-4
_LARGEST_BLOCK = 1 << 14


def ceil_div(x: int, y: int) -> int:
    """`x / y`, rounded up."""
    return -(-x // y)


def align(x: int, y: int) -> int:
    """`x`, rounded up to a multiple of `y`."""
    return x + -x % y


def ceil_to_ue8m0(x: Tensor) -> Tensor:
    """Magnitudes rounded up to FP32 powers of two, from 2^-126 to 2^127."""
    bits = x.float().abs().nan_to_num(math.inf).clamp(2.0**-126, 2.0**127).view(torch.int32)
    return ((bits + _FRACTION_MASK) & ~_FRACTION_MASK).view(torch.float32)


def pack_ue8m0_to_int(x: Tensor) -> Tensor:
    """The exponents of FP32 powers of two, four to an int32 along the last axis.

    It reads the tensor back to make sure that nothing is lost. In a graph the device asserts that.
    """
    packed = _packed_exponents(x)
    message = "x: expected positive powers of two, got other values"
    is_exact = (unpack_ue8m0_from_int(packed) == x).all()
    if not may_read_back(x):
        torch._assert_async(is_exact, message)
    elif not is_exact:
        raise InvalidArgumentError(message)
    return packed


def _packed_exponents(x: Tensor) -> Tensor:
    if x.dtype != torch.float32 or x.dim() == 0 or x.shape[-1] % 4:
        raise InvalidArgumentError(
            "x: expected float32 with a multiple of 4 along the last axis, "
            f"got {x.dtype} of shape {list(x.shape)}"
        )
    exponents = (x.view(torch.int32) >> _FRACTION_BITS).to(torch.uint8)
    return exponents.contiguous().view(torch.int32)


def _in_whole_words(scales: Tensor) -> Tensor:
    """Packed, with scales of one to fill each row's last word."""
    return pack_ue8m0_to_int(torch.nn.functional.pad(scales, (0, -scales.shape[-1] % 4), value=1.0))


def unpack_ue8m0_from_int(packed_sf: Tensor) -> Tensor:
    """The inverse of `pack_ue8m0_to_int`."""
    exponents = packed_sf.contiguous().view(torch.uint8)
    return (exponents.int() << _FRACTION_BITS).view(torch.float32)


def per_token_cast_to_fp8(
    x: Tensor, use_ue8m0: bool = False, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    """E4M3 values with a scale for each `gran_k` of a row."""
    values, scales = _cast(x, "token", use_ue8m0, gran_k)
    return values, _in_whole_words(scales) if use_packed_ue8m0 else scales


def per_channel_cast_to_fp8(
    x: Tensor, use_ue8m0: bool = False, gran_k: int = 128
) -> tuple[Tensor, Tensor]:
    """E4M3 values with a scale for each `gran_k` of a column."""
    return _cast(x, "channel", use_ue8m0, gran_k)


def per_block_cast_to_fp8(
    x: Tensor, use_ue8m0: bool = False, gran_k: int = 128
) -> tuple[Tensor, Tensor]:
    """E4M3 values with a scale for each square block of `gran_k`."""
    return _cast(x, "block", use_ue8m0, gran_k)


def per_custom_dims_cast_to_fp8(
    x: Tensor, dims: Sequence[int], use_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    """E4M3 values with a scale for each index along `dims`. The scales have no axes of size one."""
    if not all(-x.dim() <= axis < x.dim() for axis in dims):
        raise InvalidArgumentError(f"dims: expected axes of a {x.dim()}-D tensor, got {dims}")
    kept = sorted({axis % x.dim() for axis in dims})
    front = list(range(len(kept)))
    moved = x.movedim(kept, front)
    outer, inner = moved.shape[: len(kept)], moved.shape[len(kept) :]
    values, scales = _cast(moved.reshape(outer.numel(), inner.numel()), "row", use_ue8m0)
    return values.view(moved.shape).movedim(front, kept).contiguous(), scales.view(outer).squeeze()


def per_token_cast_to_fp4(
    x: Tensor, use_ue8m0: bool = False, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    """Pairs of FP4 in int8, with a scale for each `gran_k` of a row.

    Ties go towards zero, as in DeepGEMM. `ferrogemm.quantize` rounds to even, and is faster.
    """
    blocks = _blocks(x, 1, gran_k).float()
    cols = x.shape[1]
    if cols % 2:
        raise InvalidArgumentError(f"x: expected an even number of columns, got {cols}")
    scales = blocks.abs().amax(-1).clamp(min=_SMALLEST_AMAX) / _FP4_MAX
    scales = ceil_to_ue8m0(scales) if use_ue8m0 else scales
    scaled = (blocks * scales.reciprocal()[..., None]).flatten(1)[:, :cols].contiguous()
    magnitudes = torch.bucketize(scaled.abs(), scaled.new_tensor(_FP4_MIDPOINTS), out_int32=True)
    codes = torch.where((scaled < 0) & (magnitudes > 0), magnitudes + 8, magnitudes).to(torch.uint8)
    scales = _in_whole_words(scales) if use_packed_ue8m0 else scales
    return (codes[:, 0::2] | codes[:, 1::2] << 4).view(torch.int8), scales


def cast_back_from_fp4(
    packed: Tensor, sf: Tensor, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> Tensor:
    """The FP32 numbers that the results of `per_token_cast_to_fp4` stand for."""
    _check_fp4("packed", packed)
    _check_block(gran_k)
    if not isinstance(sf, Tensor):
        raise ArgumentTypeError(f"sf: expected a torch.Tensor, got {type(sf).__name__}")
    k_per_entry = gran_k * (4 if use_packed_ue8m0 else 1)
    shape = [*packed.shape[:-1], -(-2 * packed.shape[-1] // k_per_entry)]
    if list(sf.shape) != shape:
        raise InvalidArgumentError(f"sf: expected shape {shape}, got {list(sf.shape)}")
    one = torch.ones((), dtype=torch.float32, device=packed.device)
    codes = packed.view(torch.uint8), one
    values = _native.dequantize(codes, out_dtype=torch.float32, settings=_settings.launching)
    scales = unpack_ue8m0_from_int(sf) if use_packed_ue8m0 else sf
    return values * scales.repeat_interleave(gran_k, -1)[..., : values.shape[-1]]


def transpose_packed_fp4(a: Tensor) -> Tensor:
    """Transposes the last two axes of FP4 values, whose pairs stay along the last one."""
    _check_fp4("a", a)
    if a.shape[-2] % 2:
        raise InvalidArgumentError(f"a: expected an even number of rows, got {a.shape[-2]}")
    codes = a.view(torch.uint8)
    upper, lower = codes[..., 0::2, :].mT, codes[..., 1::2, :].mT
    even, odd = upper & 0x0F | lower << 4, upper >> 4 | lower & 0xF0
    return torch.stack([even, odd], -2).flatten(-3, -2).contiguous().view(a.dtype)


def _check_fp4(name: str, values: object) -> None:
    if not isinstance(values, Tensor):
        raise ArgumentTypeError(f"{name}: expected a torch.Tensor, got {type(values).__name__}")
    if values.dtype not in (torch.int8, torch.uint8) or values.dim() < 2:
        found = f"{values.dtype} of shape {list(values.shape)}"
        raise InvalidArgumentError(f"{name}: expected a matrix of int8 or uint8, got {found}")


def _check_block(gran_k: object) -> None:
    if not isinstance(gran_k, Integral) or not 1 <= int(gran_k) <= _LARGEST_BLOCK:
        raise InvalidArgumentError(f"gran_k: expected 1 to {_LARGEST_BLOCK}, got {gran_k!r}")


def _blocks(x: Tensor, height: int, width: int) -> Tensor:
    """A matrix padded with zeros, as [blocks down, blocks across, values of a block]."""
    _check_block(height)
    _check_block(width)
    if not isinstance(x, Tensor) or x.dim() != 2:
        found = f"shape {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise InvalidArgumentError(f"x: expected a matrix, got {found}")
    down, across = ceil_div(x.shape[0], height), ceil_div(x.shape[1], width)
    padded = torch.nn.functional.pad(x.detach(), (0, -x.shape[1] % width, 0, -x.shape[0] % height))
    return padded.reshape(down, height, across, width).transpose(1, 2).flatten(2)


def _cast(x: Tensor, block: str, use_ue8m0: bool, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    if isinstance(x, Tensor) and x.requires_grad:
        x = x.detach()
    if gran_k == 128:
        settings = _settings.launching
        values, scales = _native.quantize(x, block, bool(use_ue8m0), None, None, None, settings)
        return values, scales
    # Blocks of other sizes each become a row.
    height, width = (1 if block == "token" else gran_k), (1 if block == "channel" else gran_k)
    blocks = _blocks(x, height, width)
    down, across, size = blocks.shape
    values, scales = _cast(blocks.flatten(0, 1), "token" if size <= 128 else "row", use_ue8m0)
    values = values.view(down, across, height, width).transpose(1, 2)
    values = values.reshape(down * height, across * width)[: x.shape[0], : x.shape[1]]
    return values.contiguous(), scales.view(down, across)
