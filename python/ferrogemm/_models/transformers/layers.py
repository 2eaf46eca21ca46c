"""The linear layers of a loaded model. Their tensors are parameters, which accelerate offloads."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ... import _native
from ..._errors import UnsupportedError
from ..._ops.quantize import Quantized, quantize
from ...nn import FrozenLinear
from ..eager import EagerLayer
from ..linear import inference_only, linear
from ..modules import is_conv1d
from ..precision import BLOCK
from ..weights import Weight, has_square_blocks, keeping_bits, parts_of
from .released import FP8Conv1D as FP8Conv1D


class FP8Linear(EagerLayer, torch.nn.Linear):
    """It has the attributes of transformers' own FP8 layer. A Conv1D's weight stays [K, N]."""

    def __init__(self, original: Any, weight: Weight) -> None:
        Module.__init__(self)
        self._is_transposed = is_conv1d(original)
        self._names = None if self._is_transposed else tuple(self.part_names().values())
        self.hold(weight)
        self.register_parameter("bias", original.bias)
        self.out_features, self.in_features = self.quantized_weight.values.shape

    def hold(self, weight: Weight) -> None:
        values, scales = weight
        values = values.T.contiguous().T if self._is_transposed else values
        self.weight = Parameter(values, requires_grad=False)
        self.weight_scale_inv = Parameter(scales, requires_grad=False)

    def part_names(self) -> dict[str, str]:
        return {"values": "weight", "scales": "weight_scale_inv"}

    @property
    def quantized_weight(self) -> Quantized:
        """As [N, K]."""
        values: Tensor = self.weight
        scales: Tensor = self.weight_scale_inv
        if values.requires_grad or scales.requires_grad:
            values, scales = values.detach(), scales.detach()
        return Quantized(values.T, scales.T) if self._is_transposed else Quantized(values, scales)

    def _general_forward(self, input: Tensor) -> Tensor:
        if input.dtype == self.weight.dtype:
            advice = "Leave the layer out with modules_to_not_convert, or with quantize's --skip"
            problem = "The model cast a layer's input to its FP8 weight's type"
            raise UnsupportedError(f"{problem}. {advice}")
        return linear(input, self.quantized_weight, self.bias)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        parts = self.weight, self.weight_scale_inv
        return super()._apply(keeping_bits(fn, parts), recurse)  # type: ignore[no-untyped-call]


class FP8GroupedLinear(FP8Linear):
    """Each of the groups along the last axis but one has its own share of the weight's rows."""

    def __init__(self, original: Any, weight: Weight) -> None:
        super().__init__(original, weight)
        self.n_groups: int = original.n_groups

    def forward(self, input: Tensor) -> Tensor:
        groups, (values, scales) = self.n_groups, self.quantized_weight
        if len(scales) != len(values) and len(values) // groups % BLOCK:
            scales = scales.repeat_interleave(BLOCK, 0)[: len(values)]
        weight = Quantized(values.unflatten(0, (groups, -1)), scales.unflatten(0, (groups, -1)))

        def product(x: Tensor) -> Tensor:
            rows = quantize(x.reshape(-1, *x.shape[-2:]).transpose(0, 1))
            return _native.gemm(rows, weight.T, out_dtype=x.dtype)

        y = inference_only("An FP8 grouped linear layer", product, input).transpose(0, 1)
        return y.reshape(*input.shape[:-1], y.shape[-1])


class LoadedLinear(FrozenLinear):
    """For any format. Its `weight` is a dequantized copy."""

    def __init__(self, original: Any, weight: Weight) -> None:
        super().__init__(weight, original.bias, dtype=original.weight.dtype)
        self._parts = tuple(parts_of(weight))
        self.hold(weight)

    def hold(self, weight: Weight) -> None:
        for name, part in zip(self._names, parts_of(weight).values()):
            setattr(self, name, Parameter(part, requires_grad=False))

    def part_names(self) -> dict[str, str]:
        return dict(zip(self._parts, self._names))

    def _tensors(self) -> tuple[Any, ...]:
        return tuple([self._parameters[name] for name in self._names])

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        if self._tensors()[0].is_meta:
            shape = self.out_features, self.in_features
            weight = torch.empty(shape, dtype=self._dtype, device="meta")
        else:
            weight = self._dequantized()
        # Without this mark, a parent module would initialize the weight.
        if not torch.compiler.is_compiling():
            weight._is_hf_initialized = True  # type: ignore[attr-defined]
        return weight


def layer_for(
    original: Any, weight: Weight, is_read: bool = False
) -> FP8Linear | LoadedLinear | None:
    """None if no layer of ours computes what the original does with this weight.

    One whose weight `is_read` by the model must give the numbers there, not their FP8 values.
    """
    is_e4m3 = weight[0].dtype == torch.float8_e4m3fn
    if type(original) is torch.nn.Linear:
        return (FP8Linear if is_e4m3 and not is_read else LoadedLinear)(original, weight)
    if is_read:
        return None
    if is_conv1d(original) and has_square_blocks(weight):
        return FP8Linear(original, weight)
    is_grouped = type(original).__name__.endswith("GroupedLinear") and hasattr(original, "n_groups")
    if is_grouped and is_e4m3 and original.bias is None:
        return FP8GroupedLinear(original, weight)
    return None
