"""transformers would go on with unscaled or random weights, and at most print a note."""

from __future__ import annotations

import re
from typing import Any

from ..._errors import CheckpointError
from .placement import Placement, tensor_error

_SCALES = ("_scale_inv", "_scale", ".scale")
_PACKED = (".weight_packed", ".qweight", "_proj_blocks")
_FROZEN = (".weight_values",)
_IN_A_BLOCK = re.compile(r"\.\d+\.")


def refuse_misfits(info: Any, placement: Placement, options: Any) -> None:
    names = {place.target: name for name, place in placement.places.items()}
    for target, found, expected in sorted(info.mismatched_keys):
        if not options.ignore_mismatched_sizes:
            problem = f"by config.json, expected shape {list(expected)}, got {list(found)}"
            folder = options.pretrained_model_name_or_path
            if target in names:
                raise tensor_error(placement.checkpoint, names[target], problem)
            raise CheckpointError(f"{folder}: tensor {target!r}: {problem}")


def refuse_missing_layers(model: Any, info: Any, placement: Placement, options: Any) -> None:
    """A new head may be meant, but not a hole in a block of a quantized model."""
    is_quantized = any(entry.format for entry in placement.checkpoint.entries.values())
    if not is_quantized or options.ignore_mismatched_sizes:
        return
    ignored, held = model._keys_to_ignore_on_load_missing or (), model.state_dict()
    for key in sorted(info.missing_keys - model.all_tied_weights_keys.keys()):
        is_excused = any(re.search(pattern, key) for pattern in ignored)
        if held[key].ndim > 1 and _IN_A_BLOCK.search(key) and not is_excused:
            folder = options.pretrained_model_name_or_path
            raise CheckpointError(f"{folder}: tensor {key!r}: the checkpoint lacks it")


def refuse_unread_weights(state: dict[str, Any], info: Any, options: Any) -> None:
    folder, unused = options.pretrained_model_name_or_path, sorted(info.unexpected_keys)
    if name := next((key for key in unused if key.endswith(_FROZEN)), None):
        advice = (
            "Optimize the original model in the same way, and give it this with load_state_dict"
        )
        raise CheckpointError(f"{folder}: tensor {name!r}: it is a frozen layer's state. {advice}")
    name = next((key for key in unused if key.endswith(_PACKED)), None)
    if name is None and any(key.endswith(_SCALES) for key in unused):
        name = next((key for key, value in state.items() if _has_one_byte(key, value)), None)
    if name is not None:
        problem = "it is quantized, but quantization_config names no known scheme"
        raise CheckpointError(f"{folder}/config.json: tensor {name!r}: {problem}")


def _has_one_byte(name: str, value: Any) -> bool:
    """The value is a tensor, or one of safetensors' slices."""
    dtype = str(value.get_dtype() if hasattr(value, "get_dtype") else getattr(value, "dtype", ""))
    is_packed = dtype in ("U8", "I8", "torch.uint8", "torch.int8") and name.endswith(".weight")
    return is_packed or dtype.startswith(("F8_", "torch.float8"))
