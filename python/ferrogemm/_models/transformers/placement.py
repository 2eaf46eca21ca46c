"""Gives a model the layers that keep a checkpoint's weights as they are stored."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from typing import Any

import torch
from torch.nn import Module
from transformers.core_model_loading import Concatenate, Transpose

from ..._errors import CheckpointError
from ..checkpoint import Checkpoint
from ..choice import declared_roles
from ..experts import FrozenExperts
from ..stacks import Stacks, stacks_of
from ..weights import has_square_blocks, shape_of
from .layers import layer_for
from .names import Place, Places
from .readers import layers_read_directly
from .sources import Source
from .strays import check_strays


def tensor_error(checkpoint: Checkpoint, name: str, problem: str) -> CheckpointError:
    return CheckpointError(f"{checkpoint.entries[name].path}: tensor {name!r}: {problem}")


@dataclasses.dataclass
class Placement:
    """Each mapping goes from the name of a tensor in the unquantized model."""

    checkpoint: Checkpoint
    places: Places
    # False where the caller asks for a dequantized model.
    keeps: bool
    quantized: dict[str, Source] = dataclasses.field(default_factory=dict)
    # Experts that are stored one by one, and end up in a plain stack.
    gathered: dict[str, Source] = dataclasses.field(default_factory=dict)
    # What config.json gives another size. It is an error, unless the caller wants it made afresh.
    misfits: dict[str, CheckpointError] = dataclasses.field(default_factory=dict)


def place(checkpoint: Checkpoint, model: Any, conversions: list[Any], keeps: bool) -> Placement:
    placement = Placement(checkpoint, Places(checkpoint, model, conversions), keeps)
    check_strays(checkpoint, model, placement.places)
    arriving: dict[str, dict[str, Place]] = defaultdict(dict)
    for name, found in placement.places.items():
        arriving[found.target][name] = found
    tied = model.all_tied_weights_keys
    shared, wide = {*tied, *tied.values()}, declared_roles(model)[1]
    read = layers_read_directly(model)
    for path, module in list(model.named_modules()):
        may_swap = keeps and module not in wide
        layer = None
        if stacks := stacks_of(module):
            layer = _experts(placement, path, module, stacks, arriving, may_swap)
        elif may_swap and f"{path}.weight" in arriving and f"{path}.weight" not in shared:
            layer = _linear(placement, f"{path}.weight", module, arriving, module in read)
        if layer is not None:
            model.set_submodule(path, layer)
    return placement


def _linear(
    placement: Placement,
    target: str,
    module: Any,
    arriving: dict[str, dict[str, Place]],
    is_read: bool,
) -> Module | None:
    (name, found), *others = arriving[target].items()
    entry = placement.checkpoint.entries[name]
    if others or found.operations or not entry.format or entry.shape != list(module.weight.shape):
        return None
    layer = layer_for(module, placement.checkpoint.outline(name), is_read)
    if layer is not None:
        placement.quantized[target] = Source([name])
    return layer


def _experts(
    placement: Placement,
    path: str,
    module: Any,
    stacks: Stacks,
    arriving: dict[str, dict[str, Place]],
    may_swap: bool,
) -> Module | None:
    checkpoint, sources = placement.checkpoint, {}
    for stack in stacks.names:
        for target in f"{path}.{stack}", f"{path}.{stack}_bias":
            found, is_bias = arriving.get(target, {}), target.endswith("_bias")
            if any(each.expert is not None for each in found.values()):
                shape = stacks.shape(stack)[: 2 if is_bias else 3]
                source = _one_by_one(placement, target, found, stacks, stack, shape)
                if source is not None:
                    turns = stacks.is_transposed and not is_bias
                    placement.gathered[target] = source._replace(turns=turns)
            else:
                source = _whole(checkpoint, found, stacks, stack) if found else None
            if source is not None and not is_bias:
                sources[stack] = source
    is_uniform = len(sources) == 2 and all(s.is_uniform(checkpoint) for s in sources.values())
    if not (may_swap and is_uniform):
        return None
    for stack, source in sources.items():
        placement.gathered.pop(f"{path}.{stack}", None)
        placement.quantized[f"{path}.{stack}"] = source
    outlines = {stack: source.assembled(checkpoint.outline) for stack, source in sources.items()}
    return FrozenExperts(module, stacks, outlines)


def _one_by_one(
    placement: Placement,
    target: str,
    found: dict[str, Place],
    stacks: Stacks,
    stack: str,
    shape: list[int],
) -> Source | None:
    checkpoint, count = placement.checkpoint, stacks.pieces(stack)
    table: dict[tuple[int, int | None], str] = {}
    for name, each in found.items():
        expected, got = [shape[1] // count, *shape[2:]], checkpoint.entries[name].shape
        if each.expert is None or got != expected:
            problem = f"by config.json, expected {shape[0]} experts of shape {expected}"
            placement.misfits[target] = tensor_error(checkpoint, name, f"{problem}, got {got}")
            return None
        if (other := table.setdefault((each.piece, each.expert), name)) != name:
            raise tensor_error(checkpoint, name, f"{other!r} has the same place in the model")
    slots = [[(piece, expert) for expert in range(shape[0])] for piece in range(count)]
    if absent := [slot for piece in slots for slot in piece if slot not in table]:
        problem = f"by config.json, expected shape {shape}, but expert {absent[0][1]} lacks a part"
        folder = checkpoint.entries[next(iter(found))].path
        placement.misfits[target] = CheckpointError(f"{folder}: tensor {target!r}: {problem}")
        return None
    pieces: list[str | list[str]] = [[table[slot] for slot in piece] for piece in slots]
    return Source(pieces, stacks.is_interleaved)


def _whole(
    checkpoint: Checkpoint, found: dict[str, Place], stacks: Stacks, stack: str
) -> Source | None:
    """A stored stack, or one of gates and one of ups. None if a product cannot take it so."""
    names = sorted(found, key=lambda name: found[name].piece)
    source = Source([*names])
    if not source.is_uniform(checkpoint):
        return None
    outline, shape = checkpoint.outline(next(iter(found))), stacks.shape(stack)
    is_turned = stacks.is_transposed
    for step in next(iter(found.values())).operations:
        if isinstance(step, Transpose) and {step.dim0, step.dim1} == {1, 2}:
            own = [shape[0], shape[2], shape[1]] if stacks.is_transposed else shape
            is_turned ^= not (step.check_dims and shape_of(outline) == own)
        elif not (isinstance(step, Concatenate) and step.dim == 1 and not is_turned):
            return None
    # Four-bit values run along K in every layout, as gpt-oss's do under transposed stacks.
    if is_turned and outline[0].dtype != torch.uint8:
        if not has_square_blocks(outline):
            return None
        source = source._replace(turns=True)
    is_stack = len(shape_of(outline)) == 3
    return source if is_stack and shape_of(source.assembled(checkpoint.outline)) == shape else None
