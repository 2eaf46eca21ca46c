"""Low precision in plain torch: values are rounded as a format would, then multiplied in FP32."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

_E4M3_MAX = 448.0


def rounded(x: Tensor, precision: str, *, is_weight: bool = False) -> Tensor:
    """The numbers that a matrix becomes in "bf16", "fp8" or "mxfp8", with blocks along rows."""
    x = x.detach().float()
    if precision == "bf16":
        return x.bfloat16().float()
    down, across = (1, 32) if precision == "mxfp8" else (128 if is_weight else 1, 128)
    rows, cols = x.shape
    blocks = pad(x, (0, -cols % across, 0, -rows % down))
    blocks = blocks.unflatten(1, (-1, across)).unflatten(0, (-1, down))
    amax = blocks.abs().amax((1, 3), keepdim=True)
    if precision == "fp8":
        scales = amax.clamp(min=1e-4) / _E4M3_MAX
    else:
        scales = (amax.double() / _E4M3_MAX).log2().ceil().clamp(min=-126).exp2().float()
    values = (blocks * (1 / scales)).clamp(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn)
    numbers: Tensor = values.float() * scales
    return numbers.flatten(2).flatten(0, 1)[:rows, :cols]


class SimulatedLinear(torch.nn.Module):
    """For inference, over an [N, K] weight."""

    def __init__(self, weight: Tensor, bias: Tensor | None, precision: str) -> None:
        super().__init__()
        self.weight = rounded(weight, precision, is_weight=True)
        self.bias, self.precision = bias, precision

    def forward(self, x: Tensor) -> Tensor:
        y = rounded(x.flatten(0, -2), self.precision) @ self.weight.T
        return (y if self.bias is None else y + self.bias).view(*x.shape[:-1], -1).to(x.dtype)
