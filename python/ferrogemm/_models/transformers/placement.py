"""Where transformers puts a checkpoint's tensors, and which modules can keep theirs in FP8."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.integrations.finegrained_fp8 import FP8Experts

from ... import _native
from ..checkpoint import Checkpoint
from ..precision import BLOCK

_READ_DIRECTLY = ("router", "state-space projection")


class Place(NamedTuple):
    target: str
    # The pattern of the conversion that stacks, splits or reorders the tensor on its way.
    conversion: str | None


def places(names: Iterable[str], model: Any, mapping: list[Any]) -> dict[str, Place]:
    """For each stored tensor that the model has a use for."""
    # Some renamings remember the names that they have seen.
    mapping = copy.deepcopy(mapping)
    renamings = [step for step in mapping if isinstance(step, WeightRenaming)]
    converters = [step for step in mapping if isinstance(step, WeightConverter)]
    expected, prefix, found = model.state_dict(), model.base_model_prefix, {}
    for name in sorted(names, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, prefix, expected)
        if target not in expected and name in expected:
            target, pattern = name, None
        if target in expected:
            found[name] = Place(target, pattern)
    return found


def is_replaceable(name: str, module: Any) -> bool:
    """Whether transformers may make an FP8 module of this one."""
    return isinstance(module, torch.nn.Linear) or name.endswith(".experts")


def fp8_modules(checkpoint: Checkpoint, model: Any, mapping: list[Any]) -> set[str]:
    """The modules whose every matrix arrives quantized, and with its blocks intact."""
    tied = model.all_tied_weights_keys
    shared = {*tied, *tied.values()}
    quantized, unquantized, expected = set(), odd_experts(model), model.state_dict()
    for name, place in places(checkpoint, model, mapping).items():
        entry, module = checkpoint.entries[name], place.target.rpartition(".")[0]
        if place.conversion:
            is_intact = module.endswith(".experts")
        else:
            is_intact = entry.dtype == "int8" or entry.shape == list(expected[place.target].shape)
        if (entry.scales or entry.dtype == "int8") and is_intact and place.target not in shared:
            quantized.add(module)
        elif len(entry.shape) > 1:
            unquantized.add(module)
    return quantized - unquantized


def layers_read_directly(model: Any) -> set[str]:
    """Models may use these layers' weights past their modules, and so without any scales."""
    return {
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear)
        and _native.LayerPattern.role(name, module.out_features, module.in_features)
        in _READ_DIRECTLY
    }


def odd_experts(model: Any) -> set[str]:
    """transformers would put its one kind of FP8 experts in place of these too."""
    default = model.config.get_text_config()
    return {
        name
        for name, module in model.named_modules()
        if name.endswith(".experts") and not _is_usual(module, getattr(module, "config", default))
    }


def _is_usual(experts: Any, config: Any) -> bool:
    has_gate = getattr(experts, "has_gate", True)
    if getattr(experts, "is_transposed", False) or not getattr(experts, "is_concatenated", True):
        return False
    try:
        with torch.device("meta"):
            twin = FP8Experts(config, (BLOCK, BLOCK), has_gate=has_gate)
    except (AttributeError, KeyError, TypeError):
        # The config has other names for the sizes or the activation.
        return False

    def outline(module: Any) -> dict[str, torch.Size]:
        """FP4 halves the last axis."""
        tensors = module.named_parameters()
        return {name: t.shape[:-1] for name, t in tensors if not name.endswith("_scale_inv")}

    if outline(experts) != outline(twin):
        return False
    activation = "_apply_gate" if has_gate else "act_fn"
    if not hasattr(experts, activation):
        return True
    # Large enough to meet any clamp.
    sample = torch.linspace(-40, 40, 2 * twin.intermediate_dim, dtype=torch.float32, device="cpu")
    sample = torch.stack([sample, -sample])
    ours, theirs = (getattr(module, activation)(sample) for module in (twin, experts))
    return torch.allclose(ours, theirs, rtol=1e-3, atol=1e-3)
