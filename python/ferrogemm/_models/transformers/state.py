"""Restates a checkpoint's tensors in the forms that the patched model takes."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

import torch

from ... import _native
from ..._errors import CheckpointError
from ..checkpoint import Checkpoint
from ..precision import BLOCK, FLOAT_TYPES
from .placement import Place, places

# Activations are always scaled as they come.
_STATIC_SCALES = ("activation_scale", ".input_scale", ".input_scale_ub")


def tensor_error(load_config: Any, name: str, problem: str) -> CheckpointError:
    folder = load_config.pretrained_model_name_or_path
    return CheckpointError(f"{folder}: tensor {name!r}: {problem}")


def shape_error(load_config: Any, name: str, expected: Any, found: Any) -> CheckpointError:
    problem = f"by config.json, expected shape {list(expected)}, got {list(found)}"
    return tensor_error(load_config, name, problem)


def standardized(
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
            # FP4 values and their scales keep their bits. transformers knows this name too, but
            # in saving would turn it into one that all layers share.
            if name.endswith(".scale"):
                state[f"{name.removesuffix('.scale')}.weight_scale_inv"] = state.pop(name)
        elif not place.conversion and list(placeholder.shape) != entry.shape:
            # With a quantizer, transformers checks no shapes.
            if not load_config.ignore_mismatched_sizes:
                raise shape_error(load_config, name, placeholder.shape, entry.shape)
            del state[name]
        elif scales is not None and placeholder.dtype == torch.float8_e4m3fn:
            ours = state[f"{name}_scale_inv"] = checkpoint.scales(name)
            # They are cast to their placeholder's type, and E8M0 would round them.
            holder = expected[f"{place.target}_scale_inv"]
            holder.data = holder.data.float()
            theirs = scales[...]
            if (theirs.dtype, theirs.shape) != (ours.dtype, ours.shape):
                changed.append(f"{place.target}_scale_inv")
        elif placeholder.dtype in FLOAT_TYPES:
            wanted = _planned_type(place, load_config) or placeholder.dtype
            stored_type = getattr(torch, entry.dtype, None)
            # With a quantizer, transformers casts no tensor that it renames.
            is_uncast = (
                place.target != name and stored_type in FLOAT_TYPES and stored_type != wanted
            )
            if scales is not None or is_uncast:
                state[name] = _Dequantized(checkpoint, name, wanted)
            if scales is not None:
                changed.append(place.target)
    return state, changed


def spread_partial_halves(state: dict[str, Any], model: Any, load_config: Any) -> None:
    """Readies the scales of gates and ups that files keep apart for being joined."""
    partial = {
        f"{name}_scale_inv": rows
        for name, tensor in model.named_parameters()
        if name.endswith("gate_up_proj") and (rows := tensor.shape[1] // 2) % BLOCK
    }
    if not partial:
        return
    names = [name for name in state if name.endswith("_scale_inv")]
    sources: dict[str, dict[str, str | None]] = defaultdict(dict)
    for name, place in places(names, model, load_config.weight_mapping or []).items():
        sources[place.target][name] = place.conversion
    for target, rows in partial.items():
        if len(set(sources[target].values())) > 1:
            state.update({name: joinable(state[name][...], rows) for name in sources[target]})


def joinable(scales: torch.Tensor, rows: int) -> torch.Tensor:
    """Scales by row, if their last block is partial and so would shift the blocks after it."""
    for height in (BLOCK, 32):
        if rows % height and scales.ndim > 1 and scales.shape[-2] == -(-rows // height):
            return scales.repeat_interleave(height, -2)[..., :rows, :].contiguous()
    return scales


def _planned_type(place: Place, load_config: Any) -> torch.dtype | None:
    """A model may keep some tensors in FP32."""
    plan = (load_config.dtype_plan or {}).items()
    return next((to for glob, to in plan if re.search(glob.replace("*", ".*"), place.target)), None)


class _Dequantized:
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
