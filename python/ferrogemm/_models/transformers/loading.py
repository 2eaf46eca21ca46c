"""`from_pretrained` on FP8 checkpoints, with our reader's checks and scales."""

from __future__ import annotations

import functools
import json
from typing import Any

import torch
from torch.nn import Module
from transformers import modeling_utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear, Fp8Quantize
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, get_hf_quantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from ... import _native
from ..._errors import CheckpointError
from ..._quantize import quantize
from ..checkpoint import Checkpoint
from ..optimize import is_conv1d
from ..precision import BLOCK
from .layers import FP8Conv1D

_OWN_METHODS = ("fp8", "mxfp8")
# Activations are always scaled as they come.
_STATIC_SCALES = ("activation_scale", ".input_scale", ".input_scale_ub")
_FP8_MODULES = (FP8Linear, FP8Experts, FP8Conv1D)


def install() -> None:
    AUTO_QUANTIZER_MAPPING.update(dict.fromkeys(_OWN_METHODS, Quantizer))
    vars(modeling_utils).update(
        get_hf_quantizer=_get_quantizer, convert_and_load_state_dict_in_model=_load
    )


class Quantizer(FineGrainedFP8HfQuantizer):
    # Present while weights that are quantized already come from files.
    checkpoint: Checkpoint | None = None

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        """The original turns to dequantizing wherever its own kernels cannot run."""

    def get_quantize_ops(self) -> Any:
        return _Quantize(self)

    def _normalize_modules_to_not_convert(self, model: Any) -> None:
        """A list that we made has the model's own names already."""
        if self.checkpoint is None:
            super()._normalize_modules_to_not_convert(model)

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        files = [str(file) for file in kwargs.get("checkpoint_files") or []]
        if self.pre_quantized and files:
            self.checkpoint = Checkpoint(files, torch.device("cpu"))
            config = self.quantization_config
            config.modules_to_not_convert = _unquantized_modules(self.checkpoint, model)
            config.activation_scheme = "dynamic"
            if not config.dequantize:
                _swap_conv1d(self.checkpoint, model)
        super()._process_model_before_weight_loading(model, **kwargs)
        if not self.pre_quantized:
            # A weight is first cast to its placeholder's type, and FP8 would round it unscaled.
            for module in model.modules():
                for name, tensor in list(module.named_parameters(recurse=False)):
                    if tensor.dtype == torch.float8_e4m3fn:
                        setattr(module, name, torch.nn.Parameter(tensor.float()))

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        self.checkpoint = None
        for module in filter(lambda module: isinstance(module, _FP8_MODULES), model.modules()):
            module.requires_grad_(False)
            has_fp4 = any(tensor.dtype == torch.int8 for tensor in module.parameters())
            for name, tensor in module.named_parameters():
                if name.endswith("_scale_inv") and not has_fp4:
                    tensor.data = tensor.data.float()
            if isinstance(module, FP8Conv1D):
                module.weight.data = module.weight.data.T.contiguous().T
        return model


class _Quantize(Fp8Quantize):
    """Quantizes while loading. The original leaves partial blocks without any scales."""

    def _quantize_one(self, key: str, value: torch.Tensor) -> Any:
        if value.ndim not in (2, 3) or self._resolve_block_size(value) != (BLOCK, BLOCK):
            return super()._quantize_one(key, value)
        # Gates and ups have blocks of their own, as they do in files.
        is_stacked = value.ndim == 3 and key.endswith("gate_up_proj")
        matrices = value.reshape(2 * len(value), -1, value.shape[2]) if is_stacked else value
        rounds_up = self.hf_quantizer.quantization_config.scale_fmt == "ue8m0"
        values, scales = quantize(matrices.detach(), "block", power_of_two=rounds_up)
        scales = scales.view(*value.shape[:-2], -1, scales.shape[-1])
        return {key: values.view(value.shape), f"{key}_scale_inv": scales}


@functools.wraps(get_hf_quantizer)
def _get_quantizer(config: Any, *args: Any, **kwargs: Any) -> Any:
    """Other tools' FP8 checkpoints differ only in what our reader smooths over."""
    scheme = getattr(config, "quantization_config", None)
    if (
        isinstance(scheme, dict)
        and scheme.get("quant_method") not in _OWN_METHODS
        and _native.Checkpoint.is_known_scheme(json.dumps(scheme, default=str))
    ):
        config.quantization_config = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    return get_hf_quantizer(config, *args, **kwargs)


def _stored_name(checkpoint: Checkpoint, model: Any, module: str) -> str | None:
    """Files may lack the name of the base model."""
    names = module, module.removeprefix(f"{model.base_model_prefix}.")
    return next((f"{name}.weight" for name in names if f"{name}.weight" in checkpoint), None)


def _unquantized_modules(checkpoint: Checkpoint, model: Any) -> list[str]:
    """The tensors say this more surely than a list in any dialect."""
    renamings = get_model_conversion_mapping(model)
    plain, quantized = set(), set()
    for name, entry in checkpoint.entries.items():
        if len(entry.shape) < 2:
            continue
        for renaming in renamings:
            name, _ = renaming.rename_source_key(name)
        layer, experts, _ = name.partition(".experts.")
        module = f"{layer}.experts" if experts else name.rpartition(".")[0]
        if entry.dtype in ("float8_e4m3fn", "int8"):
            quantized.add(module)
        elif experts or name.endswith(".weight"):
            plain.add(module)
    tied = {name.removesuffix(".weight") for name in model.all_tied_weights_keys}
    return sorted((plain | tied) - quantized)


def _swap_conv1d(checkpoint: Checkpoint, model: Any) -> None:
    for name, module in list(model.named_modules()):
        stored = _stored_name(checkpoint, model, name) if is_conv1d(module) else None
        if stored and checkpoint.entries[stored].scales:
            with torch.device("meta"):
                model.set_submodule(name, FP8Conv1D(module.nf, module.nx))


def _load(*, model: Module, state_dict: dict[str, Any], load_config: Any, **rest: Any) -> Any:
    quantizer = load_config.hf_quantizer
    checkpoint = quantizer.checkpoint if isinstance(quantizer, Quantizer) else None
    if checkpoint is None:
        return convert_and_load_state_dict_in_model(model, state_dict, load_config, **rest)
    state = _standardized(state_dict, checkpoint, model, quantizer.quantization_config.dequantize)
    result = convert_and_load_state_dict_in_model(model, state, load_config, **rest)
    unused = [key.removesuffix("_scale_inv") for key in result[0].unexpected_keys]
    if unscaled := sorted(model.state_dict().keys() & unused):
        place = f"{load_config.pretrained_model_name_or_path}: tensor {unscaled[0]!r}"
        raise CheckpointError(f"{place}: it is FP8, but its layer cannot take scales")
    return result


def _standardized(
    state: dict[str, Any], checkpoint: Checkpoint, model: Any, dequantize: bool
) -> dict[str, Any]:
    """Puts our reading of each weight's scales in place of the file's."""
    state = {name: tensor for name, tensor in state.items() if not name.endswith(_STATIC_SCALES)}
    # Such as subclasses of Linear, which would take FP8 values for the weight itself.
    unconverted = {
        _stored_name(checkpoint, model, name)
        for name, module in model.named_modules()
        if not isinstance(module, _FP8_MODULES)
    }
    for name, entry in checkpoint.entries.items():
        if entry.scales is None:
            continue
        del state[entry.scales[0]]
        if dequantize or name in unconverted:
            state[name] = _Dequantized(checkpoint, name, model.dtype)
        else:
            state[f"{name}_scale_inv"] = checkpoint.scales(name)
    return state


class _Dequantized:
    """Stands in for one of safetensors' slices, so that a weight is widened only in its turn."""

    def __init__(self, checkpoint: Checkpoint, name: str, dtype: torch.dtype) -> None:
        self.checkpoint, self.name, self.dtype = checkpoint, name, dtype

    def get_dtype(self) -> str:
        return {torch.bfloat16: "BF16", torch.float16: "F16"}.get(self.dtype, "F32")

    def get_shape(self) -> list[int]:
        return self.checkpoint.entries[self.name].shape

    def __getitem__(self, index: Any) -> torch.Tensor:
        weight: Any = self.checkpoint[self.name]
        return _native.dequantize(weight, out_dtype=self.dtype)[index]
