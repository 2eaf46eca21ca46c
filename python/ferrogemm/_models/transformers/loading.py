"""`from_pretrained` on FP8 checkpoints, with our reader's checks and scales."""

from __future__ import annotations

import functools
import json
import re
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
from ..._errors import CheckpointError
from ..._quantize import quantize
from ..checkpoint import Checkpoint
from ..optimize import is_conv1d
from ..precision import BLOCK, WIDE_TYPES
from .layers import FP8_MODULES, FP8Conv1D
from .placement import Place, fp8_modules, is_replaceable, layers_read_directly, odd_experts, places

_OWN_METHODS = ("fp8", "mxfp8")
# Activations are always scaled as they come.
_STATIC_SCALES = ("activation_scale", ".input_scale", ".input_scale_ub")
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
        wide = []
        for name, module in list(model.named_modules()):
            if name not in chosen and is_replaceable(name, module):
                wide.append(name)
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
        config.modules_to_not_convert = [f"{re.escape(name)}$" for name in wide]
        super()._process_model_before_weight_loading(model, **kwargs)
        config.modules_to_not_convert = wide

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
        is_stacked = value.ndim == 3 and key.endswith("gate_up_proj")
        # Gates and ups have blocks of their own where files keep them apart.
        is_split = is_stacked and self.has_two_sources
        matrices = value.reshape(2 * len(value), -1, value.shape[2]) if is_split else value
        rounds_up = self.hf_quantizer.quantization_config.scale_fmt == "ue8m0"
        values, scales = quantize(matrices.detach(), "block", power_of_two=rounds_up)
        scales = scales.view(*value.shape[:-2], -1, scales.shape[-1])
        if is_stacked and not is_split:
            scales = _across_halves(scales, value.shape[1])
        return {key: values.view(value.shape), f"{key}_scale_inv": scales}


def _across_halves(scales: torch.Tensor, rows: int) -> torch.Tensor:
    """Blocks that run on from gates into ups go by row, where their count would not show it."""
    if rows // 2 % BLOCK and scales.shape[1] == 2 * -(-rows // 2 // BLOCK):
        return scales.repeat_interleave(BLOCK, 1)[:, :rows].contiguous()
    return scales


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
    quantizer, folder = load_config.hf_quantizer, load_config.pretrained_model_name_or_path
    checkpoint = quantizer.checkpoint if isinstance(quantizer, Quantizer) else None
    if checkpoint is None:
        result = convert_and_load_state_dict_in_model(model, state_dict, load_config, **rest)
        is_plain = quantizer is None or isinstance(quantizer, Quantizer)
        has_unused_scales = any(key.endswith(_SCALES) for key in result[0].unexpected_keys)
        if is_plain and has_unused_scales and (name := _first_fp8(state_dict)):
            problem = "it is FP8 with scales, but quantization_config names no known scheme"
            raise CheckpointError(f"{folder}/config.json: tensor {name!r}: {problem}")
        return result
    state, changed = _standardized(state_dict, checkpoint, model, load_config)
    # What is left on disk would be read from the files as it is stored.
    for target in changed:
        (rest.get("disk_offload_index") or {}).pop(target, None)
    info, offloaded = convert_and_load_state_dict_in_model(model, state, load_config, **rest)
    for target, fields in (offloaded or {}).items():
        if target.endswith("_scale_inv"):
            # They must fit their placeholder each time that they are fetched.
            with safe_open(fields["safetensors_file"], "pt") as file:
                shape = file.get_slice(fields["weight_name"]).get_shape()
            holder = model.get_parameter(target)
            holder.data = holder.new_empty(shape)
    unused = [key.removesuffix("_scale_inv") for key in info.unexpected_keys]
    if unscaled := sorted(model.state_dict().keys() & unused):
        problem = "it is quantized, but its layer cannot take scales"
        raise CheckpointError(f"{folder}: tensor {unscaled[0]!r}: {problem}")
    return info, offloaded


def _first_fp8(state: dict[str, Any]) -> str | None:
    """The values are tensors, or safetensors' slices."""
    for name, value in state.items():
        dtype = value.get_dtype() if hasattr(value, "get_dtype") else getattr(value, "dtype", "")
        if str(dtype).startswith(("F8_", "torch.float8")):
            return name
    return None


def _standardized(
    stored: dict[str, Any], checkpoint: Checkpoint, model: Any, load_config: Any
) -> tuple[dict[str, Any], list[str]]:
    """Our reading of the files, and the model's tensors for which it differs from them."""
    expected = model.state_dict(keep_vars=True)
    found = places(checkpoint, model, load_config.weight_mapping or [])
    state, changed = dict(stored), []
    for name, entry in checkpoint.entries.items():
        scales = state.pop(entry.scales[0]) if entry.scales else None
        place = found.get(name)
        if place is None:
            if name.endswith(_STATIC_SCALES):
                del state[name]
            continue
        placeholder = expected[place.target]
        if entry.dtype == "int8" or place.target.endswith("_scale_inv"):
            # FP4 values and their scales are loaded as they are.
            continue
        # With a quantizer, transformers checks no shapes.
        if not place.is_converted and list(placeholder.shape) != entry.shape:
            if not load_config.ignore_mismatched_sizes:
                problem = f"expected shape {list(placeholder.shape)}, got {entry.shape}"
                folder = load_config.pretrained_model_name_or_path
                raise CheckpointError(f"{folder}: tensor {name!r}: by config.json, {problem}")
            del state[name]
        elif scales is not None and placeholder.dtype == torch.float8_e4m3fn:
            ours = checkpoint.scales(name)
            if place.target.endswith("gate_up_proj") and entry.shape == list(placeholder.shape):
                ours = _across_halves(ours, entry.shape[1])
            state[f"{name}_scale_inv"] = ours
            # They are cast to their placeholder's type, and E8M0 would round them.
            holder = expected[f"{place.target}_scale_inv"]
            holder.data = holder.data.float()
            theirs = scales[...]
            if (theirs.dtype, theirs.shape) != (ours.dtype, ours.shape):
                changed.append(f"{place.target}_scale_inv")
        elif placeholder.dtype in WIDE_TYPES:
            planned, stored_type = (
                _planned_type(place, load_config),
                getattr(torch, entry.dtype, None),
            )
            # With a quantizer, transformers casts no tensor that it renames.
            is_uncast = place.target != name and stored_type in WIDE_TYPES and not planned
            if scales is not None or (is_uncast and stored_type != placeholder.dtype):
                state[name] = _Wide(checkpoint, name, planned or placeholder.dtype)
            if scales is not None:
                changed.append(place.target)
    return state, changed


def _planned_type(place: Place, load_config: Any) -> torch.dtype | None:
    """A model may keep some tensors in FP32."""
    plan = (load_config.dtype_plan or {}).items()
    return next((to for glob, to in plan if re.search(glob.replace("*", ".*"), place.target)), None)


class _Wide:
    """Stands in for one of safetensors' slices, so that a tensor is converted only in its turn."""

    def __init__(self, checkpoint: Checkpoint, name: str, dtype: torch.dtype) -> None:
        self.checkpoint, self.name, self.dtype = checkpoint, name, dtype

    def get_dtype(self) -> str:
        return {torch.bfloat16: "BF16", torch.float16: "F16"}.get(self.dtype, "F32")

    def get_shape(self) -> list[int]:
        return self.checkpoint.entries[self.name].shape

    def __getitem__(self, index: Any) -> torch.Tensor:
        weight: Any = self.checkpoint[self.name]
        if isinstance(weight, torch.Tensor):
            return weight[index].to(self.dtype)
        return _native.dequantize(weight, out_dtype=self.dtype)[index]
