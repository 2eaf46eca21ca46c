"""SGLang's FP8 linear layers on ferrogemm."""

from __future__ import annotations

from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsLinearMethod,
)
from sglang.srt.layers.quantization.compressed_tensors.schemes import CompressedTensorsW8A8Fp8
from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod
from sglang.srt.layers.quantization.fp8_utils import get_fp8_gemm_runner_backend
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.layers.quantization.w8a8_fp8 import W8A8Fp8LinearMethod
from torch import Tensor

from ..._errors import UnsupportedError
from .. import calls, weights
from ..interface import check_overrides
from ..weights import Shape, Weight
from .settings import is_batch_invariant


def check_interface() -> None:
    for method in Fp8LinearMethod, CompressedTensorsLinearMethod, W8A8Fp8LinearMethod:
        check_overrides(method, _Kernel, "apply")


def take(layer: LinearBase) -> str:
    scale_name, block = _scales(layer)
    if not get_fp8_gemm_runner_backend().is_auto():
        raise UnsupportedError("--fp8-gemm-backend is set")
    if getattr(layer, "input_scale", None) is not None:
        raise UnsupportedError("its input has a fixed scale")
    if "apply" in vars(layer.quant_method):
        raise UnsupportedError("another kernel has taken it")
    kernel = _Kernel(layer, scale_name, "block" if block else "row")
    values, scales = kernel.weight().tensors
    weight = weights.fp8(values, scales, Shape(values.shape[:1], values.shape[1]), block)
    x = values.new_zeros(1, values.shape[1], dtype=layer.params_dtype)
    bias = None if layer.skip_bias_add else getattr(layer, "bias", None)
    calls.rehearse_linear(weight, x, bias, kernel.batch_invariant)
    # The method keeps its class, by which models tell how to read the layer's tensors.
    layer.quant_method.apply = kernel.apply
    return weight.name


def _scales(layer: LinearBase) -> tuple[str, list[int] | None]:
    """Their name and block. Classes must match, since a subclass may mean other things by them."""
    method = layer.quant_method
    if type(method) is CompressedTensorsLinearMethod:
        method = layer.scheme
    if type(method) is CompressedTensorsW8A8Fp8:
        return "weight_scale", method.weight_block_size
    if type(method) is W8A8Fp8LinearMethod:
        return "weight_scale", None
    if type(method) is UnquantizedLinearMethod:
        raise UnsupportedError("not quantized")
    if type(method) is not Fp8LinearMethod:
        raise UnsupportedError(type(method).__name__)
    if method.use_marlin or method.use_mxfp8:
        raise UnsupportedError("Marlin or MXFP8")
    return "weight_scale_inv" if method.block_quant else "weight_scale", method.weight_block_size


class _Kernel:
    def __init__(self, layer: LinearBase, scale_name: str, format: str) -> None:
        self._layer, self._scale_name, self._format = layer, scale_name, format
        self._theirs = layer.quant_method.apply
        self.batch_invariant = is_batch_invariant()

    def weight(self) -> Weight:
        values, scales = self._layer.weight, getattr(self._layer, self._scale_name)
        if self._format == "row":
            # SGLang keeps such a matrix as a transposed view, and its scales as a row or a column.
            values, scales = values.T, scales.view(-1, 1)
        return Weight([values, scales], self._format)

    def apply(self, layer: torch.nn.Module, x: Any, bias: Tensor | None = None) -> Any:
        # A model may hand over an input that it has quantized, or a stand-in for the layer.
        if layer is self._layer and isinstance(x, Tensor) and x.dtype == layer.params_dtype:
            return calls.linear(x, self.weight(), bias, self.batch_invariant)
        return self._theirs(layer, x, bias)
