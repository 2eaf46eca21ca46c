"""Fills a placed model. transformers loads the plain tensors, and we the quantized ones."""

from __future__ import annotations

import dataclasses
import tempfile
import warnings
from typing import Any

import torch
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.integrations.accelerate import get_device, offload_weight

from ..._errors import CheckpointError, UnsupportedError
from ..experts import FrozenExperts
from ..stacks import stacks_of
from ..weights import Weight, from_parts, parts_of, stated_format, with_shared_tensor_scale
from .checks import refuse_misfits, refuse_missing_layers, refuse_unread_weights
from .layers import FP8Linear
from .placement import Placement
from .released import Quantizer as Quantizer
from .sources import Dequantized, Source

# Activations are always scaled as they come, and the cache stays in 16 bits.
_STATIC_SCALES = (
    "activation_scale",
    "input_scale",
    ".input_scale_ub",
    ".input_global_scale",
    ".k_scale",
    ".v_scale",
)


def load(
    model: Any, stored: dict[str, Any], placement: Placement, options: Any, offloaded: Any
) -> tuple[Any, Any]:
    """Takes and returns what transformers' own loader does."""
    if placement.quantized and options.device_mesh is not None:
        raise UnsupportedError("Quantized layers cannot be divided over a device mesh")
    if placement.misfits and not options.ignore_mismatched_sizes:
        raise next(iter(placement.misfits.values()))
    state = _plain_state(model, stored, placement, options.dtype)
    # What is left on disk would be read from the files as it is stored.
    for name, place in placement.places.items():
        if state.get(name) is not stored.get(name) and place.target not in placement.quantized:
            (offloaded or {}).pop(place.target, None)
    # With a quantizer, transformers skips casts and checks of shapes.
    plain_options = dataclasses.replace(
        options, hf_quantizer=None, dtype_plan=_types(model, options)
    )
    info, offloaded = convert_and_load_state_dict_in_model(model, state, plain_options, offloaded)
    refuse_misfits(info, placement, options)
    # Saving undoes the conversions that were used, and the quantized names passed only ours.
    pairs = zip(options.weight_mapping or (), placement.places.conversions)
    model._weight_conversions = [step for step, ours in pairs if step.was_used() or ours.was_used()]

    for target, source in placement.quantized.items():
        weight = with_shared_tensor_scale(source.assembled(placement.checkpoint.__getitem__))
        _put(model, target, weight, info, options, offloaded)
    refuse_unread_weights(state, info, options)
    refuse_missing_layers(model, info, placement, options)
    return info, offloaded


def _types(model: Any, options: Any) -> dict[str, torch.dtype]:
    """Some releases hold DeepSeek V4's norms in FP32, whose results no 16-bit layer then takes."""
    plan = dict(options.dtype_plan or {})
    if model.config.model_type == "deepseek_v4":
        with torch.device("cpu"):
            norm = type(model.base_model.norm)(1).float()
            if norm(torch.ones(1, dtype=options.dtype)).dtype != options.dtype:
                return {name: dtype for name, dtype in plan.items() if "norm" not in name}
    return plan


def _plain_state(
    model: Any, stored: dict[str, Any], placement: Placement, dtype: torch.dtype
) -> dict[str, Any]:
    checkpoint, expected = placement.checkpoint, model.state_dict()
    ours = {*placement.quantized, *placement.gathered, *placement.misfits}
    state, widened = dict(stored), []
    for name, entry in checkpoint.entries.items():
        place = placement.places.get(name)
        is_ours = place is not None and place.target in ours
        if entry.format or is_ours or (place is None and name.endswith(_STATIC_SCALES)):
            for part in entry.stored_names:
                state.pop(part, None)
        if entry.format and place is not None and place.target not in placement.quantized:
            widened.append(name)
        if entry.format and place is not None and not is_ours:
            wanted = torch.promote_types(expected[place.target].dtype, dtype)
            turns = _lies_across(model, place.target, entry)
            shape = [entry.shape[0], entry.shape[2], entry.shape[1]] if turns else entry.shape
            state[name] = Dequantized(checkpoint, Source([name], turns=turns), shape, wanted)
    for target, source in placement.gathered.items():
        holder = expected[target]
        state[target] = Dequantized(checkpoint, source, list(holder.shape), holder.dtype)
    if widened and placement.keeps:
        count = "all" if not placement.quantized else f"{len(widened)}, such as {widened[0]!r},"
        warnings.warn(f"Of the quantized weights, {count} run on torch, dequantized", stacklevel=2)
    return state


def _lies_across(model: Any, target: str, entry: Any) -> bool:
    """Four-bit stacks are [E, N, K] even where the model's own are transposed."""
    module = model.get_submodule(target.rpartition(".")[0])
    stacks = stacks_of(module)
    return bool(
        stacks and stacks.is_transposed and entry.dtype == "uint8" and len(entry.shape) == 3
    )


def _put(model: Any, target: str, weight: Weight, info: Any, options: Any, offloaded: Any) -> None:
    path, _, name = target.rpartition(".")
    module = model.get_submodule(path)
    stack = [name] if isinstance(module, FrozenExperts) else []
    parts, device = parts_of(weight), get_device(options.device_map, target)
    keys = {part: f"{path}.{key}" for part, key in module.part_names(*stack).items()}
    if device == "disk":
        for part, tensor in parts.items():
            is_in_files = isinstance(module, FP8Linear) and part == "values" and target in offloaded
            if not is_in_files:
                offload_weight(tensor, keys[part], _offload_folder(model, options), offloaded)
    moved = {part: t.to("meta" if device == "disk" else device) for part, t in parts.items()}
    module.hold(*stack, from_parts(moved, stated_format(weight)))
    info.missing_keys.difference_update(keys.values())
    for key in keys.values():
        model.get_parameter(key)._is_hf_initialized = True
    bias = f"{target}_bias" if stack else f"{path}.bias"
    if stack and bias in info.missing_keys:
        raise CheckpointError(f"{options.pretrained_model_name_or_path}: {bias!r} is missing")
    module._is_hf_initialized = bias not in info.missing_keys


def _offload_folder(model: Any, options: Any) -> str:
    """transformers asks for no folder where it could read from the checkpoint itself."""
    if options.disk_offload_folder is not None:
        return str(options.disk_offload_folder)
    if not hasattr(model, "_ferrogemm_offload"):
        model._ferrogemm_offload = tempfile.TemporaryDirectory()
    return str(model._ferrogemm_offload.name)
