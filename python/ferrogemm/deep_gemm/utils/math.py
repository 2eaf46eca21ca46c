"""Integer helpers, and casts to FP8 that each run as one ferrogemm kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from ... import _native
from ..._errors import InvalidArgumentError, UnsupportedError
from .. import _settings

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

_is_compiling = getattr(torch.compiler, "is_compiling", lambda: False)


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

    It reads the tensor back to make sure that nothing is lost.
    """
    packed = _packed_exponents(x)
    message = "x: expected positive powers of two, got other values"
    is_exact = (unpack_ue8m0_from_int(packed) == x).all()
    if _is_compiling():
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


def unpack_ue8m0_from_int(packed_sf: Tensor) -> Tensor:
    """The inverse of `pack_ue8m0_to_int`."""
    exponents = packed_sf.contiguous().view(torch.uint8)
    return (exponents.int() << _FRACTION_BITS).view(torch.float32)


def per_token_cast_to_fp8(
    x: Tensor, use_ue8m0: bool = False, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    """E4M3 values with a scale for each 1x128 block."""
    values, scales = _cast(x, "token", use_ue8m0, gran_k)
    return values, pack_ue8m0_to_int(scales) if use_packed_ue8m0 else scales


def per_channel_cast_to_fp8(
    x: Tensor, use_ue8m0: bool = False, gran_k: int = 128
) -> tuple[Tensor, Tensor]:
    """E4M3 values with a scale for each 128x1 block."""
    return _cast(x, "channel", use_ue8m0, gran_k)


def per_block_cast_to_fp8(
    x: Tensor, use_ue8m0: bool = False, gran_k: int = 128
) -> tuple[Tensor, Tensor]:
    """E4M3 values with a scale for each 128x128 block."""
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
) -> NoReturn:
    """Raises NotImplementedError, like the other FP4 helpers. Callers import them regardless."""
    raise UnsupportedError("x: no kernel makes FP4 values")


def cast_back_from_fp4(
    packed: Tensor, sf: Tensor, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> NoReturn:
    """Raises NotImplementedError."""
    raise UnsupportedError("packed: no kernel takes FP4 values")


def transpose_packed_fp4(a: Tensor) -> NoReturn:
    """Raises NotImplementedError."""
    raise UnsupportedError("a: no kernel takes FP4 values")


def _cast(x: Tensor, block: str, use_ue8m0: bool, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    if gran_k != 128:
        raise UnsupportedError(f"gran_k: no kernel takes blocks of {gran_k} values")
    if isinstance(x, Tensor) and x.requires_grad:
        x = x.detach()
    values, scales = _native.quantize(x, block, bool(use_ue8m0), None, _settings.launching)
    return values, scales
