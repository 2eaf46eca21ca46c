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
from ..precision import BLOCK
from ..saving import stored_form
from ..stacks import DOWN
from ..weights import (
    Weight,
    from_parts,
    has_square_blocks,
    host_copy,
    matrix_of,
    numbers_of,
    parts_of,
    split,
    stated_format,
    transposed,
)
from .layers import FP8Linear
from .names import USUAL_PIECE_NAMES, of_kind, own_piece_names


def stored_state(
    model: Any, state: dict[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    """The tensors, before transformers gives them their stored names, and any scheme."""
    conversions = get_model_conversion_mapping(model, add_legacy=False)
    taker = _Taker(model, state, conversions)
    weights = taker.linear_weights() | taker.expert_weights()
    if not weights:
        return state, None
    wide = [key for key, tensor in state.items() if tensor.ndim > 1 and tensor.element_size() > 1]
    stacks = [key.removesuffix(f".{DOWN}") for key in wide if key.endswith(f".{DOWN}")]
    matrices = [key for key in wide if key.endswith(".weight") and state[key].ndim == 2]
    kept = [key.removesuffix(".weight") for key in matrices] + stacks
    tensors, scheme = _under_stored_names(model, weights, kept, conversions)
    if stacks and scheme["quant_method"] == "compressed-tensors":
        taker.misread.add("unquantized experts")
    if taker.misread:
        what = " and ".join(sorted(taker.misread))
        advice = "Call ferrogemm.patch_transformers() before loading it"
        warnings.warn(f"transformers can misread this model's {what}. {advice}", stacklevel=3)
    return state | tensors, scheme


class _Taker:
    """Moves quantized weights out of a state dict, which may lack some."""

    def __init__(self, model: Any, state: dict[str, Tensor], conversions: list[Any]) -> None:
        self.model, self.state, self.conversions = model, state, conversions
        # What only the patch is sure to read.
        self.misread: set[str] = set()
        self.linears: dict[str, tuple[Any, list[str]]] = {}
        self.stacks: list[tuple[str, FrozenExperts, str, list[str]]] = []
        for path, layer in model.named_modules(remove_duplicate=False):
            if isinstance(layer, (FrozenLinear, FP8Linear)):
                names = (
                    layer.part_names().values() if isinstance(layer, FP8Linear) else layer._names
                )
                keys = [f"{path}.{name}" for name in names]
                self.linears |= {path: (layer, keys)} if set(keys) <= state.keys() else {}
            for name in layer.stacks.names if isinstance(layer, FrozenExperts) else ():
                keys = [f"{path}.{key}" for key in layer.part_names(name).values()]
                if len(keys) > 1 and set(keys) <= state.keys():
                    self.stacks.append((path, layer, name, keys))
        weights = [layer.quantized_weight for layer, _ in self.linears.values()]
        weights += [layer.stack(name) for _, layer, name, _ in self.stacks]
        self.is_block_fp8 = all(map(has_square_blocks, weights))
        if self.is_block_fp8 and any(size % BLOCK for it in weights for size in it[0].shape[-2:]):
            self.misread.add("partial blocks")

    def take(self, keys: list[str], held: Weight, stays_offloaded: bool = False) -> Weight:
        """transformers fetches an offloaded tensor in its turn, if it keeps its name and form."""
        parts = {}
        for part, key in zip(parts_of(held), keys):
            parts[part] = self.state.pop(key)
            if parts[part].is_meta and not stays_offloaded:
                parts[part] = load_offloaded_parameter(self.model, key)
        return from_parts(parts, stated_format(held))

    def linear_weights(self) -> dict[str, Weight]:
        weights = {}
        for path, (layer, keys) in self.linears.items():
            is_frozen = isinstance(layer, FrozenLinear)
            weight = self.take(keys, layer.quantized_weight, self.is_block_fp8 and not is_frozen)
            if is_frozen and layer._is_transposed and not has_square_blocks(weight):
                warnings.warn("Conv1D layers are saved dequantized, except in FP8", stacklevel=2)
                self.state[f"{path}.weight"] = numbers_of(weight, layer._dtype).T.contiguous()
                continue
            turns = is_frozen and layer._is_transposed
            weights[f"{path}.weight"] = transposed(weight) if turns else weight
            self.misread |= {"Conv1D layers"} if layer._is_transposed else set()
        return weights

    def expert_weights(self) -> dict[str, Weight]:
        """One by one, unless the model's published files have stacks in this format."""
        is_gpt_oss = not self.linears and all(
            layer.stacks.is_interleaved and layer.precision(name) == "mxfp4"
            for _, layer, name, _ in self.stacks
        )
        weights = {}
        for path, layer, name, keys in self.stacks:
            layout = layer.stacks
            stays = self.is_block_fp8 and not layout.is_transposed and self.state[keys[0]].is_meta
            stack = self.take(keys, layer.stack(name), stays)
            names = own_piece_names(path, name, layout, self.conversions)
            # transformers drops tensor scales and zero points as it joins experts.
            if not is_gpt_oss and (names is None or stays or len(keys) > 2):
                self.misread.add("experts")
            if is_gpt_oss or stays or (self.is_block_fp8 and names is None):
                turns = layout.is_transposed and not is_gpt_oss
                weights[f"{path}.{name}"] = transposed(stack) if turns else stack
                continue
            names = names or USUAL_PIECE_NAMES[name]
            weights |= _one_by_one(path, names, "weight", stack, layout.is_interleaved)
            if (key := f"{path}.{name}_bias") in self.state:
                bias = self.take([key], self.state[key])[..., None]
                columns = _one_by_one(path, names, "bias", bias, layout.is_interleaved)
                self.state |= {key: column.flatten() for key, column in columns.items()}
        return weights


def _one_by_one(
    path: str, names: list[str], end: str, stack: Weight, interleaves: bool
) -> dict[str, Weight]:
    """Files take no views, and the copies would not fit a GPU."""
    pieces = split(stack, len(names), interleaves, as_stored=True)
    return {
        f"{path}.{expert}.{name}.{end}": host_copy(matrix_of(piece, expert))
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
    is_renamed = any(names[name] != name for name in weights)
    for tensors in stored_form(weights, kept)[0] if is_renamed else final, final:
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
