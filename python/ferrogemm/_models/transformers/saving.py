"""What `save_pretrained` writes for a model with quantized layers: a standard checkpoint."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.integrations.accelerate import load_offloaded_parameter

from ..._errors import UnsupportedError
from ...nn import FrozenLinear
from ..experts import FrozenExperts
from ..saving import stored_form
from ..stacks import DOWN
from ..weights import (
    Weight,
    from_parts,
    has_square_blocks,
    matrix_of,
    numbers_of,
    parts_of,
    split,
    stated_format,
    transposed,
)
from .layers import FP8Linear
from .names import USUAL_PIECE_NAMES, of_kind, own_piece_names


def stored_state(model: Any) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    """The tensors, before transformers gives them their stored names, and any scheme."""
    state, conversions = model.state_dict(), get_model_conversion_mapping(model, add_legacy=False)
    weights = _take_linear_weights(model, state)
    weights |= _take_experts(model, state, conversions, list(weights.values()))
    if not weights:
        return state, None
    matrices = [key for key, tensor in state.items() if tensor.ndim == 2]
    kept = [key.removesuffix(".weight") for key in matrices if key.endswith(".weight")]
    kept += [key.removesuffix(f".{DOWN}") for key in state if key.endswith(f".{DOWN}")]
    tensors, scheme = _under_stored_names(model, weights, kept, conversions)
    return state | tensors, scheme


def _take(model: Any, state: dict[str, Tensor], keys: Iterable[str], held: Weight) -> Weight:
    """Moves a weight out of the state, and to the CPU, since cutting it up makes copies."""
    parts = {}
    for part, key in zip(parts_of(held), keys):
        tensor = state.pop(key)
        parts[part] = (load_offloaded_parameter(model, key) if tensor.is_meta else tensor).cpu()
    return from_parts(parts, stated_format(held))


def _take_linear_weights(model: Any, state: dict[str, Tensor]) -> dict[str, Weight]:
    weights = {}
    for path, layer in model.named_modules(remove_duplicate=False):
        if not isinstance(layer, (FrozenLinear, FP8Linear)):
            continue
        names = layer._names if isinstance(layer, FrozenLinear) else layer.part_names().values()
        weight = _take(model, state, [f"{path}.{name}" for name in names], layer.quantized_weight)
        if not (isinstance(layer, FrozenLinear) and layer._is_transposed):
            weights[f"{path}.weight"] = weight
        elif has_square_blocks(weight):
            weights[f"{path}.weight"] = transposed(weight)
        else:
            warnings.warn("Conv1D layers are saved dequantized, except in FP8", stacklevel=2)
            state[f"{path}.weight"] = numbers_of(weight, layer._dtype).T.contiguous()
    return weights


def _take_experts(
    model: Any, state: dict[str, Tensor], conversions: list[Any], others: list[Weight]
) -> dict[str, Weight]:
    """One by one, unless the model's published files have stacks in this format."""
    stacks = [
        (path, layer, name)
        for path, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, FrozenExperts)
        for name in layer.stacks.names
        if layer.precision(name) != "bf16"
    ]
    is_block_fp8 = all(map(has_square_blocks, [*others, *(it.stack(n) for _, it, n in stacks)]))
    is_gpt_oss = not others and all(
        layer.stacks.is_interleaved and layer.precision(name) == "mxfp4"
        for _, layer, name in stacks
    )
    weights = {}
    for path, layer, name in stacks:
        layout, keys = layer.stacks, [f"{path}.{key}" for key in layer.part_names(name).values()]
        stack = _take(model, state, keys, layer.stack(name))
        names = own_piece_names(path, name, layout, conversions)
        if is_gpt_oss or (is_block_fp8 and names is None):
            turns = layout.is_transposed and not is_gpt_oss
            weights[f"{path}.{name}"] = transposed(stack) if turns else stack
            continue
        names = names or USUAL_PIECE_NAMES[name]
        weights |= _one_by_one(path, names, "weight", stack, layout.is_interleaved)
        if (bias := getattr(layer, f"{name}_bias")) is not None:
            bias = _take(model, state, [f"{path}.{name}_bias"], bias)[..., None]
            columns = _one_by_one(path, names, "bias", bias, layout.is_interleaved)
            state |= {key: column.flatten().clone() for key, column in columns.items()}
    return weights


def _one_by_one(
    path: str, names: list[str], end: str, stack: Weight, interleaves: bool
) -> dict[str, Weight]:
    pieces = split(stack, len(names), interleaves, as_stored=True)
    return {
        f"{path}.{expert}.{name}.{end}": matrix_of(piece, expert)
        for name, piece in zip(names, pieces)
        for expert in range(len(parts_of(stack)["values"]))
    }


def _under_stored_names(
    model: Any, weights: dict[str, Weight], kept: list[str], usual: list[Any]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The scheme names layers as the files will, after transformers has undone its conversions."""
    conversions = getattr(model, "_weight_conversions", None)
    if conversions is None:
        conversions = [step for step in usual if not isinstance(step, PrefixChange)]

    def stored(names: Iterable[str]) -> dict[str, str]:
        undoing = [step.reverse_transform() for step in of_kind(conversions, WeightRenaming)[::-1]]
        ordered = sorted(names, key=dot_natural_key)
        return {name: rename_source_key(name, undoing, [])[0] for name in ordered}

    names = stored([*weights, *(f"{path}.weight" for path in kept)])
    kept = sorted({*kept, *(names[f"{path}.weight"].removesuffix(".weight") for path in kept)})
    final, scheme = stored_form({names[name]: weight for name, weight in weights.items()}, kept)
    for tensors in stored_form(weights, kept)[0], final:
        if set(stored(tensors).values()) == set(final):
            break
    else:
        raise UnsupportedError("This model's conversions would part weights from their scales")

    def would_touch(converter: Any) -> bool:
        undoing = converter.reverse_transform()
        return any(undoing.rename_source_key(key)[1] is not None for key in tensors)

    # Fusing or permuting would mix values and scales up. transformers reads its own form too.
    touching = list(filter(would_touch, of_kind(conversions, WeightConverter)))
    model._weight_conversions = [step for step in conversions if step not in touching]
    return tensors, scheme
