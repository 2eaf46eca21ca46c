"""FP8 operands, and the call that makes them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple

from . import _native

if TYPE_CHECKING:
    from torch import Tensor

Block = Literal["token", "channel", "block", "row"]


class _Pair(NamedTuple):
    values: Tensor
    scales: Tensor


class Quantized(_Pair):
    """E4M3 values and the FP32 scales that multiply them. Any such pair is an FP8 operand."""

    __slots__ = ()

    # torch.compile follows a named tuple's properties only if it has a constructor of its own.
    def __new__(cls, values: Tensor, scales: Tensor) -> Quantized:
        return tuple.__new__(cls, (values, scales))

    @property
    def T(self) -> Quantized:  # noqa: N802
        """The same memory with the last two axes exchanged."""
        values, scales = self
        scales = scales.swapaxes(-1, -2) if scales.ndim >= 2 else scales
        return Quantized(values.swapaxes(-1, -2), scales)


def quantize(
    x: Tensor,
    block: Block = "token",
    *,
    power_of_two: bool = False,
    out: _native.Pair | None = None,
    settings: _native.Settings | None = None,
) -> Quantized:
    """Converts a BF16, FP16 or FP32 matrix, or a stack of them, to E4M3 in one launch.

    `block` names the values that share a scale: "token" is 1x128, "channel" 128x1, "block"
    128x128 and "row" a whole row. `power_of_two` rounds each scale up to a power of two. `out` is
    a pair of values and scales to fill, in any strides.
    """
    return Quantized(*_native.quantize(x, block, power_of_two, out, settings))
