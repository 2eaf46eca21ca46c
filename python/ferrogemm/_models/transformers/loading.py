"""`from_pretrained` on FP8 checkpoints, with our reader's checks and scales."""

from __future__ import annotations

import functools
import json
import re
import warnings
from typing import Any

import torch
from safetensors import safe_open
from torch.nn import Module
from transformers import modeling_utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, get_hf_quantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from ... import _native
from ..._errors import CheckpointError, UnsupportedError
from ..._ops.quantize import quantize
from ..checkpoint import Checkpoint
from ..optimize import is_conv1d
from ..precision import BLOCK
from .layers import FP8_MODULES, FP8Conv1D
from .placement import fp8_modules, is_replaceable, layers_read_directly, odd_experts
from .state import joinable, shape_error, spread_partial_halves, standardized, tensor_error

_OWN_METHODS = ("fp8", "mxfp8")
_SCALES = ("_scale_inv", "_scale", ".scale")
_SCHEME_FIELDS = ("quantization_config", "compression_config")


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
        config = self.quantization_config
        if self.pre_quantized and files:
            self.checkpoint = Checkpoint(files, torch.device("cpu"))
            self._follow_checkpoint(self.checkpoint, model, **kwargs)
            return
        if not self.pre_quantized:
            rows, cols = config.weight_block_size or (BLOCK, BLOCK)
            if rows not in (1, 32, BLOCK) or cols not in (32, BLOCK):
                raise UnsupportedError(f"weight_block_size: no kernel takes {rows}x{cols} blocks")
            config.activation_scheme = "dynamic"
            if odd := odd_experts(model) | layers_read_directly(model):
                listed = self.get_modules_to_not_convert(model, config.modules_to_not_convert)
                config.modules_to_not_convert = [*listed, *sorted(odd)]
        super()._process_model_before_weight_loading(model, **kwargs)
        if not self.pre_quantized:
            # A weight is first cast to its placeholder's type, and FP8 would round it unscaled.
            for module in model.modules():
                for name, tensor in list(module.named_parameters(recurse=False)):
                    if tensor.dtype == torch.float8_e4m3fn:
                        setattr(module, name, torch.nn.Parameter(tensor.float()))

    def _follow_checkpoint(self, checkpoint: Checkpoint, model: Any, **kwargs: Any) -> None:
        """The tensors say what is FP8 more surely than a list in any dialect."""
        config = self.quantization_config
        chosen = fp8_modules(checkpoint, model, get_model_conversion_mapping(model))
        unquantized = []
        for name, module in list(model.named_modules()):
            if name not in chosen and is_replaceable(name, module):
                unquantized.append(name)
            elif name in chosen and is_conv1d(module) and not config.dequantize:
                with torch.device("meta"):
                    model.set_submodule(name, FP8Conv1D(module.nf, module.nx))
        config.activation_scheme = "dynamic"
        # A saved model has the scales as we read them, whatever blocks the files had.
        has_small_blocks = any(
            entry.scales and entry.scales[1][-1] > -(-entry.shape[-1] // BLOCK)
            for entry in checkpoint.entries.values()
        )
        config.weight_block_size = [1, 32] if has_small_blocks else [BLOCK, BLOCK]
        # transformers would match bare names as prefixes.
        config.modules_to_not_convert = [f"{re.escape(name)}$" for name in unquantized]
        super()._process_model_before_weight_loading(model, **kwargs)
        config.modules_to_not_convert = unquantized

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        self.checkpoint = None
        for module in filter(lambda module: isinstance(module, FP8_MODULES), model.modules()):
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

    def convert(self, input_dict: Any, **kwargs: Any) -> Any:
        self.has_two_sources = len(kwargs.get("source_patterns") or ()) > 1
        return super().convert(input_dict, **kwargs)

    def _quantize_one(self, key: str, value: torch.Tensor) -> Any:
        if value.ndim not in (2, 3) or self._resolve_block_size(value) != (BLOCK, BLOCK):
            return super()._quantize_one(key, value)
        # Gates and ups have blocks of their own where files keep them apart.
        is_split = value.ndim == 3 and key.endswith("gate_up_proj") and self.has_two_sources
        matrices = value.reshape(2 * len(value), -1, value.shape[2]) if is_split else value
        rounds_up = self.hf_quantizer.quantization_config.scale_fmt == "ue8m0"
        values, scales = quantize(matrices.detach(), "block", power_of_two=rounds_up)
        scales = joinable(scales, matrices.shape[1]) if is_split else scales
        scales = scales.view(*value.shape[:-2], -1, scales.shape[-1])
        return {key: values.view(value.shape), f"{key}_scale_inv": scales}


@functools.wraps(get_hf_quantizer)
def _get_quantizer(config: Any, *args: Any, **kwargs: Any) -> Any:
    """Other tools' FP8 checkpoints differ only in what our reader smooths over."""
    parts = config, config.get_text_config(decoder=True)
    schemes = (getattr(part, field, None) for field in _SCHEME_FIELDS for part in parts)
    scheme = next(filter(None, schemes), None)
    if isinstance(scheme, dict) and _native.Checkpoint.is_known_scheme(
        json.dumps(scheme, default=str)
    ):
        stated = {name: value for name, value in scheme.items() if value is not None}
        is_own = scheme["quant_method"] in _OWN_METHODS
        config.quantization_config = stated if is_own else {"quant_method": "fp8"}
    return get_hf_quantizer(config, *args, **kwargs)


def _load(*, model: Module, state_dict: dict[str, Any], load_config: Any, **rest: Any) -> Any:
    quantizer = load_config.hf_quantizer
    if isinstance(quantizer, Quantizer) and quantizer.pre_quantized:
        return _load_quantized(model, state_dict, load_config, rest)
    result = convert_and_load_state_dict_in_model(model, state_dict, load_config, **rest)
    is_plain = quantizer is None or isinstance(quantizer, Quantizer)
    has_unused_scales = any(key.endswith(_SCALES) for key in result[0].unexpected_keys)
    if is_plain and has_unused_scales and (name := _first_fp8(state_dict)):
        config = f"{load_config.pretrained_model_name_or_path}/config.json"
        problem = "it is FP8 with scales, but quantization_config names no known scheme"
        raise CheckpointError(f"{config}: tensor {name!r}: {problem}")
    return result


def _load_quantized(
    model: Module, stored: dict[str, Any], load_config: Any, rest: dict[str, Any]
) -> Any:
    quantizer, state = load_config.hf_quantizer, dict(stored)
    if quantizer.checkpoint is not None:
        state, changed = standardized(stored, quantizer.checkpoint, model, load_config)
        # What is left on disk would be read from the files as it is stored.
        for target in changed:
            (rest.get("disk_offload_index") or {}).pop(target, None)
    spread_partial_halves(state, model, load_config)
    shapes = {name: tensor.shape for name, tensor in model.named_parameters()}
    info, offloaded = convert_and_load_state_dict_in_model(model, state, load_config, **rest)
    for target, fields in (offloaded or {}).items():
        if target.endswith("_scale_inv"):
            # They must fit their placeholder each time that they are fetched.
            with safe_open(fields["safetensors_file"], "pt") as file:
                shape = file.get_slice(fields["weight_name"]).get_shape()
            holder = model.get_parameter(target)
            holder.data = holder.new_empty(shape)
    _check_loaded(model, shapes, info, load_config)
    has_fp8_modules = any(isinstance(module, FP8_MODULES) for module in model.modules())
    if not (has_fp8_modules or quantizer.quantization_config.dequantize) and _first_fp8(stored):
        warnings.warn("No layer of this model can stay in FP8, so all run on torch", stacklevel=2)
    return info, offloaded


def _check_loaded(
    model: Module, shapes: dict[str, torch.Size], info: Any, load_config: Any
) -> None:
    """transformers would go on with any of these faults, and at most print a note."""
    for name, tensor in model.named_parameters():
        scales = f"{name}_scale_inv"
        if scales in info.unexpected_keys:
            problem = "it is quantized, but its layer cannot take scales"
            raise tensor_error(load_config, name, problem)
        if scales in info.missing_keys and name not in info.missing_keys:
            raise tensor_error(load_config, name, "it has no scales")
        # A stack that lacks an expert shows only here. Ranks of a mesh hold parts by design.
        is_whole = load_config.device_mesh is None and not name.endswith("_scale_inv")
        if is_whole and tensor.shape != shapes.get(name, tensor.shape):
            raise shape_error(load_config, name, shapes[name], tensor.shape)


def _first_fp8(state: dict[str, Any]) -> str | None:
    """The values are tensors, or safetensors' slices."""
    for name, value in state.items():
        dtype = value.get_dtype() if hasattr(value, "get_dtype") else getattr(value, "dtype", "")
        if str(dtype).startswith(("F8_", "torch.float8")):
            return name
    return None
