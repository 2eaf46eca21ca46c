"""The precisions of a linear layer, and the weights that each one makes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, cast, get_args

import torch
from torch import Tensor

from .._errors import InvalidArgumentError
from .._native import Format
from .._ops.quantize import Quantized, quantize
from .._rules import fp4_types

Precision = Literal["bf16", "fp8", "mxfp8", "mxfp4", "nvfp4", "int4"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
INFERENCE_ONLY = ("mxfp4", "nvfp4", "int4")
FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
FP4_TYPES = fp4_types()
BLOCK = cast(int, Format("block").block[1])
# Block FP8 floors a block's maximum at 1e-4, which would round numbers below 2e-10 to zero.
# Small ones are raised by this power of two, and scales are lowered by it.
GAIN = 2.0**32

_FLOORED_SCALE, _MOST_RAISED_SCALE = 1.01e-4 / 448, 2.0**80
_FP4_ELEMENT, _INT4_ELEMENT = Format("mxfp4").element, Format("int4").element


def check_precision(name: str, value: object) -> None:
    if not isinstance(value, str) or value not in PRECISIONS:
        expected = ", ".join([f"'{precision}'" for precision in PRECISIONS])
        raise InvalidArgumentError(f"{name}: expected one of {expected}, got {value!r}")


def obstacle(precision: Precision, in_features: int) -> str | None:
    """Why no layer of this width can have this precision."""
    if precision in INFERENCE_ONLY and in_features % 2:
        return f"{precision} needs an even number of input features"
    return None


def in_precision(weight: Tensor, precision: Precision, settings: Any = None) -> Any:
    """An [N, K] weight as a product in this precision takes it."""
    if precision == "bf16":
        return weight.to(torch.bfloat16)
    if precision == "mxfp8":
        # The OCP rule clips a block's largest values, by up to an eighth.
        return quantize(weight, "mxfp8", scale_rule="ceil", settings=settings)
    if precision == "int4":
        # Scales of the activations' type go into the values, which every kernel can do.
        is_f16 = weight.dtype == torch.float16
        return quantize(weight, "int4_f16" if is_f16 else "int4", settings=settings)
    return quantize(weight, "block" if precision == "fp8" else precision, settings=settings)


def frozen_weight(master: Tensor, precision: Precision) -> Any:
    """As `in_precision`, but it waits for the scales, and so can tell that a weight is tiny."""
    weight = in_precision(master, precision)
    if precision == "fp8" and master.numel():
        least, most = weight.scales.aminmax()
        if least < _FLOORED_SCALE and most < _MOST_RAISED_SCALE:
            values, scales = quantize(master.float() * GAIN, "block")
            return Quantized(values, scales / GAIN)
    return weight


def holds_fp4(weight: Sequence[Any]) -> bool:
    """Whether a quantized weight, which may end with its format, has FP4 values."""
    last = weight[-1]
    return (
        last.element == _FP4_ELEMENT if isinstance(last, Format) else weight[0].dtype in FP4_TYPES
    )


def holds_int4(weight: Sequence[Any]) -> bool:
    """Only a stated format says so."""
    return isinstance(weight[-1], Format) and weight[-1].element == _INT4_ELEMENT


def precision_of(weight: Sequence[Any]) -> Precision:
    """The precision that such a weight runs in."""
    last = weight[-1]
    if holds_int4(weight):
        return "int4"
    if holds_fp4(weight):
        is_nvfp4 = last._takes_tensor_scale if isinstance(last, Format) else len(weight) == 3
        return "nvfp4" if is_nvfp4 else "mxfp4"
    if isinstance(last, Format) and last.element == "e4m3":
        weight = weight[0].view(torch.float8_e4m3fn), weight[1]
    return "fp8" if is_block_fp8(weight) else "mxfp8"


def is_block_fp8(weight: Sequence[Tensor]) -> bool:
    """Whether a quantized matrix or stack has E4M3 values and FP32 scales for 128 or more of K."""
    values, scales = weight[0], weight[1]
    if (values.dtype, scales.dtype) != (torch.float8_e4m3fn, torch.float32):
        return False
    return scales.ndim == 0 or scales.shape[-1] <= -(-values.shape[-1] // BLOCK)
