"""Reads the weights that vLLM's quantization methods make, and puts ours in their place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module, Parameter

from ..._errors import UnsupportedError
from .. import weights
from ..weights import Shape, Weight

_VALUES = "weight_packed", "qweight", "weight"
# A model may read these of a block-FP8 layer by name.
_SCALES = "weight_scale_inv", "weight_scale", "scales"
_THIRD = "weight_third"


class Stored(NamedTuple):
    """One weight of a layer: its only one, or the experts' `w13_` or `w2_`."""

    layer: Module
    prefix: str

    def read(self, method: Any, shape: Shape) -> Weight:
        """It changes nothing."""
        scheme = method
        if type(method).__name__ == "CompressedTensorsLinearMethod":
            scheme = self.layer.scheme
        # By name, since a subclass may mean other things by the same tensors.
        kind = type(scheme)
        reader = _READERS.get(kind.__name__) if kind.__module__.startswith("vllm.") else None
        if reader is None:
            raise UnsupportedError(kind.__name__)
        return reader(self, scheme, shape).repacked()

    def replace(self, weight: Weight) -> list[str]:
        """Returns the names of its tensors, which vLLM may move or refill."""
        if not weight.format:
            return [self.prefix + "weight"]
        old = self._name(_VALUES), self._name(_SCALES)
        names = [self.prefix + "weight", old[1], self.prefix + _THIRD][: len(weight.tensors)]
        for name in {*old, self.prefix + "qzeros", self.prefix + "weight_zero_point"}:
            self.layer._parameters.pop(name, None)
        for name, tensor in zip(names, weight.tensors):
            self.layer.register_parameter(name, Parameter(tensor, requires_grad=False))
        return names

    def _name(self, choices: tuple[str, ...]) -> str:
        names = (self.prefix + name for name in choices)
        return next(
            (name for name in names if hasattr(self.layer, name)), self.prefix + choices[-1]
        )

    def tensor(self, *choices: str) -> Tensor:
        parameter: Tensor = getattr(self.layer, self._name(choices))
        return parameter.data


def _plain(stored: Stored, _: Any, shape: Shape) -> Weight:
    return weights.plain(stored.tensor("weight"), shape)


def _fp8(stored: Stored, scheme: Any, shape: Shape) -> Weight:
    tensors = stored.tensor("weight"), stored.tensor(*_SCALES)
    return weights.fp8(*tensors, shape, scheme.weight_block_size)


def _mxfp4(stored: Stored, _: Any, shape: Shape) -> Weight:
    return weights.mxfp4(stored.tensor(*_VALUES), stored.tensor("weight_scale"), shape)


def _compressed_nvfp4(stored: Stored, _: Any, shape: Shape) -> Weight:
    tensors = stored.tensor("weight_packed"), stored.tensor("weight_scale")
    return weights.nvfp4(*tensors, 1 / stored.tensor("weight_global_scale"), shape)


def _modelopt_nvfp4(stored: Stored, _: Any, shape: Shape) -> Weight:
    # One class serves all of ModelOpt's linear layers, and some of those scale their input.
    needed, harmless = ("weight", "weight_scale", "weight_scale_2"), ("input_scale", "bias")
    names = {name for name, _ in stored.layer.named_parameters(recurse=False)}
    if not stored.prefix and names.difference(harmless) != {*needed}:
        raise UnsupportedError("another of ModelOpt's formats than plain NVFP4")
    values, scales, tensor_scales = map(stored.tensor, needed)
    return weights.nvfp4(values, scales, tensor_scales, shape)


def _compressed_int4(stored: Stored, scheme: Any, shape: Shape) -> Weight:
    arguments = getattr(scheme, "weight_quant", None)
    if getattr(scheme, "has_g_idx", False) or getattr(arguments, "actorder", None) == "group":
        raise UnsupportedError("INT4 in activation order")
    words = getattr(stored.layer, stored.prefix + "weight_packed")
    is_transposed = getattr(words, "is_transposed", False)

    def part(name: str) -> Tensor:
        return stored.tensor(name).mT if is_transposed else stored.tensor(name)

    zero_words = None if (arguments or scheme).symmetric else part("weight_zero_point")
    return weights.int4(part("weight_packed"), part("weight_scale"), zero_words, shape)


def _gptq(stored: Stored, method: Any, shape: Shape) -> Weight:
    if getattr(method.quant_config, "desc_act", False) or not method.quant_config.is_sym:
        raise UnsupportedError("GPTQ in activation order or with zero points")
    return weights.int4(stored.tensor("qweight").mT, stored.tensor("scales").mT, None, shape)


def _awq(stored: Stored, method: Any, shape: Shape) -> Weight:
    if not method.quant_config.zero_point:
        raise UnsupportedError("AWQ without zero points")
    words, scales, zero_words = map(stored.tensor, ("qweight", "scales", "qzeros"))
    return weights.awq(words, scales, zero_words, shape)


_READERS: dict[str, Callable[[Stored, Any, Shape], Weight]] = {
    "UnquantizedLinearMethod": _plain,
    "UnquantizedFusedMoEMethod": _plain,
    "Fp8LinearMethod": _fp8,
    "Fp8MoEMethod": _fp8,
    "CompressedTensorsW8A8Fp8": _fp8,
    "CompressedTensorsW8A8Fp8MoEMethod": _fp8,
    "GptOssMxfp4MoEMethod": _mxfp4,
    "Mxfp4MoEMethod": _mxfp4,
    "PackedMxfp4MoEMethod": _mxfp4,
    "CompressedTensorsW4A4Mxfp4": _mxfp4,
    "CompressedTensorsW4A4Mxfp4MoEMethod": _mxfp4,
    "CompressedTensorsW4A4Fp4": _compressed_nvfp4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": _compressed_nvfp4,
    "ModelOptLinearMethod": _modelopt_nvfp4,
    "ModelOptNvFp4LinearMethod": _modelopt_nvfp4,
    "ModelOptNvFp4W4A16LinearMethod": _modelopt_nvfp4,
    "ModelOptNvFp4FusedMoE": _modelopt_nvfp4,
    "CompressedTensorsWNA16": _compressed_int4,
    "CompressedTensorsWNA16MoEMethod": _compressed_int4,
    "CompressedTensorsWNA16MarlinMoEMethod": _compressed_int4,
    "AutoGPTQLinearMethod": _gptq,
    "AutoGPTQMoEMethod": _gptq,
    "AutoAWQLinearMethod": _awq,
    "AutoAWQMarlinLinearMethod": _awq,
    "AutoAWQMoEMethod": _awq,
}
