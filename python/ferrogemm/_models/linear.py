"""`ferrogemm.linear`, and its backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable, Literal

import torch
from torch import Tensor

from .. import _native
from .._errors import ArgumentTypeError, InvalidArgumentError, UnsupportedError
from .._ops.quantize import quantize
from .precision import (
    BLOCK,
    FLOAT_TYPES,
    GAIN,
    INFERENCE_ONLY,
    Precision,
    check_precision,
    holds_fp4,
    holds_int4,
    in_precision,
    obstacle,
    precision_of,
)


def linear(
    x: Tensor | Sequence[Tensor],
    weight: Tensor | Sequence[Tensor | _native.Format | None],
    bias: Tensor | None = None,
    *,
    precision: Precision | None = None,
    activation_format: Literal["token", "mxfp8"] | _native.Format | None = None,
    out_dtype: torch.dtype | None = None,
    settings: _native.Settings | None = None,
) -> Tensor:
    """Computes `x @ weight.T + bias` in low precision, with gradients.

    `x` is [..., K] in BF16, FP16 or FP32, and so is the result. `weight` is [N, K]: either a result
    of `quantize`, perhaps followed by its `Format`, or a master weight, which each call converts to
    `precision` ("fp8" by default). Under "bf16", "fp8" and "mxfp8", the backward products are in
    that precision too. FP4 and INT4 have no backward pass. `activation_format` says what the
    forward product quantizes `x` to, as for W4A8. By default four-bit weights leave it in 16 bits.

    `x` may also be a pair of FP8 values and scales, as `rms_norm` and `activate` make them. The
    weight must then be quantized too, there are no gradients, and the result is BF16.
    `out_dtype` asks for another type, where no gradient is needed.
    """
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise UnsupportedError("torch.jit.trace cannot record ferrogemm's calls. Use torch.compile")
    if _is_quantized(x):
        if isinstance(weight, Tensor):
            raise ArgumentTypeError(
                "weight: expected a result of quantize, as x is quantized, got a single tensor"
            )
        _checked_tensors(weight, precision)
        return _of_quantized(x, weight, bias, activation_format, out_dtype, settings)
    x = _checked_activations(x, bias)
    if isinstance(weight, Tensor):
        precision = "fp8" if precision is None else precision
        _check_master(weight, precision)
        parts: Sequence[Any] = (weight,)
        tensors = parts
    else:
        parts, tensors = weight, _checked_tensors(weight, precision)
    rows = x if x.ndim == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])
    autocast_type = _autocast_type(x)
    rows = rows if autocast_type is None else rows.to(autocast_type)
    if torch.is_grad_enabled() and any(
        t is not None and t.requires_grad for t in (x, bias, *tensors)
    ):
        if out_dtype not in (None, rows.dtype):
            raise UnsupportedError(f"out_dtype: only {rows.dtype} has gradients, got {out_dtype}")
        precision = precision or precision_of(parts)
        y: Tensor = _Linear.apply(rows, bias, precision, activation_format, settings, *parts)  # type: ignore[no-untyped-call]
    else:
        y = _forward(rows, bias, precision, activation_format, settings, parts, out_dtype)
    return y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[1])


def _is_quantized(x: object) -> bool:
    return isinstance(x, (tuple, list)) and len(x) == 2 and all(isinstance(it, Tensor) for it in x)


def _of_quantized(x: Any, *rest: Any) -> Tensor:
    leading = x[0].shape[:-1]
    if len(leading) < 2 or x[1].shape[:-1] != leading:
        return _native.linear(tuple(x), *rest)
    y = _native.linear((x[0].flatten(0, -2), x[1].flatten(0, -2)), *rest)
    return y.view(*leading, y.shape[1])


def _checked_activations(x: object, bias: object) -> Tensor:
    if not isinstance(x, Tensor):
        raise ArgumentTypeError(f"x: expected a torch.Tensor, got {type(x).__name__}")
    if x.dtype not in FLOAT_TYPES:
        raise ArgumentTypeError(f"x: expected type bf16 or f16 or f32, got {x.dtype}")
    if x.is_nested:
        raise InvalidArgumentError("x: expected a dense tensor, got a nested one")
    if x.ndim == 0:
        raise InvalidArgumentError("x: expected shape [..., K], got a scalar")
    if bias is not None and not isinstance(bias, Tensor):
        raise ArgumentTypeError(f"bias: expected a torch.Tensor, got {type(bias).__name__}")
    return x


def _check_master(weight: Tensor, precision: Precision) -> None:
    check_precision("precision", precision)
    if weight.dtype not in FLOAT_TYPES:
        expected = "type bf16 or f16 or f32, or quantized values with their scales"
        raise ArgumentTypeError(f"weight: expected {expected}, got {weight.dtype}")
    if weight.ndim != 2:
        raise InvalidArgumentError(f"weight: expected shape [N, K], got {list(weight.shape)}")
    if problem := obstacle(precision, weight.shape[1]):
        raise InvalidArgumentError(f"weight: {problem}, got {weight.shape[1]}")


def _checked_tensors(weight: object, precision: object) -> Sequence[Tensor]:
    """Those of a quantized weight, without its format."""
    parts = weight if isinstance(weight, (tuple, list)) else ()
    if len(parts) > 2 and isinstance(parts[-1], _native.Format):
        lacks_zero_points = len(parts) == 4 and parts[2] is None and holds_int4(parts)
        parts = parts[:2] if lacks_zero_points else parts[:-1]
    if len(parts) < 2 or not all(isinstance(part, Tensor) for part in parts):
        expected = "a torch.Tensor, or a result of quantize"
        raise ArgumentTypeError(f"weight: expected {expected}, got {type(weight).__name__}")
    if precision is not None:
        raise InvalidArgumentError(
            f"precision: expected None for a quantized weight, got {precision!r}"
        )
    if torch.is_grad_enabled() and any(part.requires_grad for part in parts):
        raise InvalidArgumentError("weight: expected a quantized weight that needs no gradient")
    return parts


def _autocast_type(x: Tensor) -> torch.dtype | None:
    if hasattr(torch, "get_autocast_dtype"):
        kind = "cuda" if x.is_cuda else "cpu"
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    # Before torch 2.4.
    if x.is_cuda:
        return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
    return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None


def _product(
    x: Tensor,
    weight: Any,
    bias: Tensor | None,
    dtype: torch.dtype,
    settings: Any,
    activation_format: Any = None,
) -> Tensor:
    """Activations that meet BF16 or four-bit weights stay unquantized, so they need 16 bits."""
    if isinstance(weight, Tensor) or (
        x.dtype == torch.float32
        and activation_format is None
        and (holds_fp4(weight) or holds_int4(weight))
    ):
        x = x.to(torch.bfloat16)
    return _native.linear(x, weight, bias, activation_format, dtype, settings)


def _forward(
    x: Tensor,
    bias: Tensor | None,
    precision: Any,
    activation_format: Any,
    settings: Any,
    parts: Sequence[Any],
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    weight = in_precision(parts[0], precision, settings) if len(parts) == 1 else parts
    return _product(x, weight, bias, out_dtype or x.dtype, settings, activation_format)


def _transposed(parts: Sequence[Any], precision: Precision, settings: Any) -> Any:
    """The weight as [K, N], with blocks that suit a sum along N."""
    if len(parts) == 1:
        return in_precision(parts[0].T, precision, settings)
    values, scales, *_ = parts
    if precision == "fp8" and list(scales.shape) == [-(-size // BLOCK) for size in values.shape]:
        # Under a stated format, the values may be raw bytes.
        return values.view(torch.float8_e4m3fn).T, scales.T
    weight = _native.dequantize(tuple(parts), out_dtype=torch.float32, settings=settings)
    return in_precision(weight.T, precision, settings)


def _no_backward_pass(what: str) -> str:
    advice = 'Train with a master weight in "fp8", "mxfp8" or "bf16"'
    return f"{what} is for inference only and has no backward pass. {advice}"


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        precision: str,
        activation_format: Any,
        settings: Any,
        *parts: Any,
    ) -> Tensor:
        ctx.precision, ctx.settings = precision, settings
        ctx.bias_type = None if bias is None else bias.dtype
        if precision not in INFERENCE_ONLY:
            ctx.save_for_backward(x if parts[0].requires_grad else None, *parts[:2])
            ctx.stated_format = parts[2:]
        return _forward(x, bias, precision, activation_format, settings, parts)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.precision in INFERENCE_ONLY:
            raise UnsupportedError(_no_backward_pass(f"A linear layer in {ctx.precision}"))
        x, *parts = ctx.saved_tensors + tuple(ctx.stated_format)
        # torch's `once_differentiable` cuts the graph, which makes most second derivatives zero.
        dx, dbias, dweight = without_derivative(
            "A linear layer has no second derivatives",
            lambda *inputs: _gradients(ctx, *inputs),
            dy,
            x,
            *parts,
        )
        return dx, dbias, None, None, None, dweight, *[None for _ in parts[1:]]


def _gradients(ctx: Any, dy: Tensor, x: Tensor | None, *parts: Any) -> tuple[Tensor | None, ...]:
    """Those of the input, the bias and the weight."""
    precision, settings = ctx.precision, ctx.settings
    dx = dbias = dweight = None
    if ctx.needs_input_grad[1]:
        dbias = dy.sum(0, dtype=torch.float32).to(ctx.bias_type)
    # FP16 holds neither such small numbers nor the raised ones.
    is_raised = precision == "fp8" and dy.dtype != torch.float16
    dy = dy * GAIN if is_raised else dy

    def product(left: Tensor, right: Any, dtype: torch.dtype) -> Tensor:
        right = (right[0], right[1] / GAIN) if is_raised else right
        return _product(left, right, None, dtype, settings)

    if ctx.needs_input_grad[0]:
        dx = product(dy, _transposed(parts, precision, settings), dy.dtype)
    if x is not None:
        # Features differ widely in size, so each keeps scales of its own.
        if precision == "fp8":
            features = quantize(x.T, "token", settings=settings)
        else:
            features = in_precision(x.T, precision, settings)
        dweight = product(dy.T, features, parts[0].dtype)
    return dx, dbias, dweight


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: str, function: Callable[..., Any], *inputs: Any) -> Any:
        ctx.message = message
        return function(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise UnsupportedError(ctx.message)


def without_derivative(message: str, function: Callable[..., Any], *inputs: Any) -> Any:
    if not torch.is_grad_enabled():
        return function(*inputs)
    return _Refusal.apply(message, function, *inputs)  # type: ignore[no-untyped-call]


def inference_only(what: str, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Calls `function`, so that a backward pass through it fails instead of losing gradients."""
    result: Tensor = without_derivative(_no_backward_pass(what), function, *inputs)
    return result
