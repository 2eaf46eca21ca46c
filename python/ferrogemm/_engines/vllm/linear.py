"""vLLM's linear layers on ferrogemm."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod

from ..._errors import UnsupportedError
from .. import calls
from ..interface import check_overrides
from ..weights import Shape, Weight
from .schemes import Stored

# With one of these, a model would hand the layer its input quantized for vLLM's kernel.
_INPUT_FORMAT_ATTRIBUTES = "input_quant_key", "_input_quant_key"


def check_interface() -> None:
    check_overrides(LinearMethodBase, LinearMethod, "apply", "process_weights_after_loading")


def take(layer: LinearBase, config: VllmConfig, is_gate: bool) -> str:
    """Of layers that are not quantized it takes only a gate, which our `route` follows."""
    if type(layer.quant_method) is UnquantizedLinearMethod and not is_gate:
        raise UnsupportedError("not quantized")
    if config.kernel_config.linear_backend != "auto":
        raise UnsupportedError("--linear-backend is set")
    if getattr(layer, "is_bmm", False) or getattr(layer, "_retain_weight_for_gather", False):
        raise UnsupportedError("the model reads its weights itself")
    method = LinearMethod(layer.quant_method, envs.VLLM_BATCH_INVARIANT)
    weight = method.read(layer)
    x = weight.tensors[0].new_zeros(1, _shape(layer).depth, dtype=config.model_config.dtype)
    bias = None if layer.skip_bias_add else layer.bias
    calls.rehearse_linear(weight, x, bias, method.batch_invariant)
    for name in _INPUT_FORMAT_ATTRIBUTES:
        vars(layer).pop(name, None)
    layer.quant_method = method
    return weight.name


def _shape(layer: LinearBase) -> Shape:
    return Shape(
        layer.output_partition_sizes, getattr(layer, "input_size_per_partition", layer.input_size)
    )


class LinearMethod(LinearMethodBase):
    def __init__(self, original: LinearMethodBase, batch_invariant: bool) -> None:
        self.original = original
        self.batch_invariant = batch_invariant

    def create_weights(self, *arguments: Any, **named: Any) -> None:
        self.original.create_weights(*arguments, **named)

    def read(self, layer: LinearBase) -> Weight:
        return Stored(layer, "").read(self.original, _shape(layer))

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        weight = self.read(layer)
        self.names, self.format = Stored(layer, "").replace(weight), weight.format

    def apply(self, layer: LinearBase, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = Weight([getattr(layer, name) for name in self.names], self.format)
        return calls.linear(x, weight, bias, self.batch_invariant)
