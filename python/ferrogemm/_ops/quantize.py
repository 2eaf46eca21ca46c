"""FP8, FP4 and INT4 operands, and the call that makes them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args, overload

from .. import _native
from .._rules import Named, Rule, new

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["Quantized", "QuantizedInt4", "TensorScaled", "quantize"]

Block = Literal["token", "channel", "block", "row", "mxfp8", "mxfp8_e5m2", "mxfp4"]
Int4Name = Literal[
    "int4", "int4_zp", "int4_f16", "int4_f16_zp",
    "int4_g64", "int4_g64_zp", "int4_g64_f16", "int4_g64_f16_zp",
    "int4_g32", "int4_g32_zp", "int4_g32_f16", "int4_g32_f16_zp",
]  # fmt: skip
ScaleRule = Literal["floor", "ceil"]
# torch.compile can look a format up, but cannot make one.
_INT4_FORMATS = {name: _native.Format(name) for name in get_args(Int4Name)}


class _Pair(NamedTuple):
    values: Tensor
    scales: Tensor


class Quantized(_Pair):
    """FP8 or FP4 values and the scales that multiply them. Any such pair is an operand."""

    __slots__ = ()

    # torch.compile follows a named tuple's properties only if it has a constructor of its own.
    def __new__(cls, values: Tensor, scales: Tensor) -> Quantized:
        return tuple.__new__(cls, (values, scales))

    @property
    def T(self) -> Quantized:  # noqa: N802
        """The same memory with the last two axes exchanged."""
        values, scales = self
        scales = scales.swapaxes(-1, -2) if scales.ndim >= 2 else scales
        values = values.swapaxes(-1, -2)
        is_marked = _hides_its_pairs(values, scales) and not isinstance(self, TransposedPairs)
        return TransposedQuantized(values, scales) if is_marked else Quantized(values, scales)


class _Triple(NamedTuple):
    values: Tensor
    scales: Tensor
    tensor_scale: Tensor


class TensorScaled(_Triple):
    """NVFP4: pairs of FP4 values, their E4M3 scales, and an FP32 factor for each matrix."""

    __slots__ = ()

    def __new__(cls, values: Tensor, scales: Tensor, tensor_scale: Tensor) -> TensorScaled:
        return tuple.__new__(cls, (values, scales, tensor_scale))

    @property
    def T(self) -> TensorScaled:  # noqa: N802
        """The same memory with the last two axes exchanged."""
        values, scales, tensor_scale = self
        values, scales = values.swapaxes(-1, -2), scales.swapaxes(-1, -2)
        if _hides_its_pairs(values, scales) and not isinstance(self, TransposedPairs):
            return TransposedTensorScaled(values, scales, tensor_scale)
        return TensorScaled(values, scales, tensor_scale)


class _Int4Parts(NamedTuple):
    values: Tensor
    scales: Tensor
    zero_points: Tensor | None
    format: _native.Format


class QuantizedInt4(_Int4Parts):
    """Pairs of INT4 codes, their 16-bit scales, any zero points, and the format that says so."""

    __slots__ = ()

    def __new__(
        cls, values: Tensor, scales: Tensor, zero_points: Tensor | None, format: _native.Format
    ) -> QuantizedInt4:
        return tuple.__new__(cls, (values, scales, zero_points, format))

    @property
    def T(self) -> QuantizedInt4:  # noqa: N802
        """The same memory with the last two axes exchanged."""
        values, scales, zero_points, format = self
        if zero_points is not None:
            zero_points = zero_points.swapaxes(-1, -2)
        return QuantizedInt4(
            values.swapaxes(-1, -2), scales.swapaxes(-1, -2), zero_points, format.T
        )


def _hides_its_pairs(values: Tensor, scales: Tensor) -> bool:
    """Whether this is FP4 whose shapes leave open which axis is packed, as those of 1x2 do."""
    if "float8" in str(values.dtype):
        return False
    if scales.ndim < 2:
        return True
    # torch.compile cannot compare two symbolic truths.
    if scales.shape[-2] == values.shape[-2]:
        return scales.shape[-1] == values.shape[-1]
    return scales.shape[-1] != values.shape[-1]


class TransposedPairs:
    """Marks such FP4 as the result of `.T`."""

    __slots__ = ()
    _is_transposed = True


class TransposedQuantized(Quantized, TransposedPairs):
    __slots__ = ()


class TransposedTensorScaled(TensorScaled, TransposedPairs):
    __slots__ = ()


@overload
def quantize(
    x: Tensor,
    block: Block = "token",
    *,
    power_of_two: bool = False,
    scale_rule: ScaleRule | None = None,
    out: _native.Pair | None = None,
    settings: _native.Settings | None = None,
) -> Quantized: ...
@overload
def quantize(
    x: Tensor,
    block: Literal["nvfp4"],
    *,
    tensor_scale: Tensor | None = None,
    out: _native.Pair | _native.Triple | None = None,
    settings: _native.Settings | None = None,
) -> TensorScaled: ...
@overload
def quantize(
    x: Tensor,
    block: Int4Name,
    *,
    out: _native.Pair | _native.Triple | QuantizedInt4 | None = None,
    settings: _native.Settings | None = None,
) -> QuantizedInt4: ...
@overload
def quantize(
    x: Tensor,
    block: _native.Format,
    *,
    power_of_two: bool = False,
    scale_rule: ScaleRule | None = None,
    tensor_scale: Tensor | None = None,
    out: _native.Pair | _native.Triple | QuantizedInt4 | None = None,
    settings: _native.Settings | None = None,
) -> Quantized | TensorScaled | QuantizedInt4: ...
def quantize(
    x: Tensor,
    block: str | _native.Format = "token",
    *,
    power_of_two: bool = False,
    scale_rule: ScaleRule | None = None,
    tensor_scale: Tensor | None = None,
    out: _native.Pair | _native.Triple | QuantizedInt4 | None = None,
    settings: _native.Settings | None = None,
) -> Quantized | TensorScaled | QuantizedInt4:
    """Converts a BF16, FP16 or FP32 matrix, or a stack of them, to FP8, FP4 or INT4.

    `block` names the values that share a scale. "token" is 1x128, "channel" 128x1, "block" 128x128
    and "row" a whole row, all in E4M3 with FP32 scales, which `power_of_two` rounds up.

    "mxfp8", "mxfp8_e5m2" and "mxfp4" are 1x32 with E8M0 scales. Their `scale_rule` is "floor", the
    OCP standard's and the default, or "ceil", under which nothing saturates. "nvfp4" is 1x16 with
    E4M3 scales, and finds its `tensor_scale` unless one is given. FP4 values are two to a byte.

    "int4" is 1x128 with BF16 scales. Its name may go on with "_g32" or "_g64" for smaller groups,
    "_f16" for FP16 scales and "_zp" for zero points, in that order.

    `block` may also be the `Format` of such a name. `out` has the tensors to fill, in any strides.
    """
    if isinstance(out, QuantizedInt4):
        pair = out.values, out.scales
        out = pair if out.zero_points is None else (*pair, out.zero_points)
    results = _native.quantize(x, block, power_of_two, scale_rule, tensor_scale, out, settings)
    # Only INT4 has scales of 16 bits.
    if "float16" in str(results[1].dtype):
        zero_points = results[2] if len(results) == 3 else None
        return QuantizedInt4(results[0], results[1], zero_points, _as_format(block))
    if tensor_scale is not None:
        return TensorScaled(results[0], results[1], tensor_scale)
    if len(results) == 2:
        return Quantized(results[0], results[1])
    return TensorScaled(results[0], results[1], results[2])


def _as_format(block: str | _native.Format) -> _native.Format:
    if isinstance(block, _native.Format):
        return block
    return _INT4_FORMATS[block] if block in _INT4_FORMATS else _native.Format(block)


def _results(named: Named) -> list[Tensor]:
    x, target = named["x"], _as_format(named["block"])
    batch = x.shape[:-2]

    def with_one_for_each(sides: Sequence[int | None], type_name: str) -> Tensor:
        sizes = zip((x.shape[-2], x.shape[-1]), sides)
        counts = [1 if side is None else (size + side - 1) // side for size, side in sizes]
        return new(x, (*batch, *counts), type_name)

    results = list(map(with_one_for_each, (target._packing, target.block), target._new_types))
    if target._takes_tensor_scale and named["tensor_scale"] is None:
        results.append(new(x, batch, "float32"))
    if target.has_zero_points:
        results.append(with_one_for_each(target.block, "uint8"))
    return results


def floats_or_quantized(like: Tensor, format: str | _native.Format | None) -> list[Tensor]:
    """The results of an operation that may quantize what it writes."""
    return (
        [like.new_empty(like.shape)] if format is None else _results({"x": like, "block": format})
    )


RULES = {"quantize": Rule(("out",), _results, refuses_gradients=True)}
