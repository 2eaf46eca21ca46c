"""Which precision `optimize_model` gives each module, or why it gives none."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from typing import Any

import torch
from torch.nn import Module

from .. import _native
from ..nn import FrozenLinear, Linear
from .experts import FrozenExperts
from .modules import (
    depths_of,
    identity,
    is_layer,
    is_linear,
    master_matrix,
    masters_of,
    own_tensors,
)
from .policy import Policy, overridden
from .precision import FLOAT_TYPES, Precision, obstacle
from .stacks import stacks_of

_HOOKS = (
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


def choose(model: Module, policy: Policy) -> list[tuple[list[str], Precision | None, str | None]]:
    """For each module with weights: its names, and a precision or the reason for having none."""
    # A module that is used in several places is one layer.
    places = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        places[module].append(name)
    is_named = {m: is_layer(m) or isinstance(m, FrozenExperts) for m in places}
    asked = overridden(policy, [names for module, names in places.items() if is_named[module]])
    owners = defaultdict(list)
    for module, names in places.items():
        for tensor in own_tensors(module):
            owners[identity(tensor)].append(names[0])
    heads, kept = declared_roles(model)
    adapted = _adapted(model)

    def protection(names: list[str], module: Any) -> str | None:
        if module in heads:
            return "output head"
        for name in names if is_linear(module) else ():
            if role := _native.LayerPattern.role(name, *master_matrix(module).shape):
                return role
        holders = [owner for weight in masters_of(module) for owner in owners[identity(weight)]]
        if others := [owner for owner in holders if owner != names[0]]:
            return f"tied to {others[0]}"
        if module in kept:
            return "the model keeps it in high precision"
        return None

    choices = []
    for module, names in places.items():
        if not (is_linear(module) or own_tensors(module)):
            continue
        precision = asked.get(names[0], policy.precision)
        reason = _hindrance(names, module)
        if reason is None and module in adapted and not (policy.training and is_linear(module)):
            reason = "an adapter trains it"
        if reason is None and policy.training and not is_linear(module):
            reason = "experts cannot be trained in low precision"
        if reason is None and names[0] not in asked:
            reason = protection(names, module)
        for width in depths_of(module) if reason is None else ():
            reason = reason or (obstacle(precision, width) if precision else "the policy")
        choices.append((names, None if reason else precision, reason))
    return choices


def declared_roles(model: Module) -> tuple[set[Module], set[Module]]:
    """The output heads of any transformers models inside, and what those keep in FP32."""
    heads: set[Module] = set()
    kept: set[Module] = set()
    for owner in model.modules():
        with contextlib.suppress(AttributeError, NotImplementedError):
            heads.add(owner.get_output_embeddings())  # type: ignore[operator]
        for listing in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"):
            for entry in getattr(owner, listing, None) or ():
                inside = owner.named_modules(remove_duplicate=False)
                kept.update(module for name, module in inside if f".{entry}." in f".{name}.weight.")
    return heads, kept


def _adapted(model: Module) -> set[Module]:
    """PEFT's own layers, and experts whose stacks it adds to."""
    found: set[Module] = set()
    for owner in model.modules():
        for name in getattr(owner, "adapter_layer_names", ()):
            if isinstance(adapters := getattr(owner, name, None), Module):
                found.update(adapters.modules())
            found.update(filter(stacks_of, owner.children()))
    return found


def _hindrance(names: list[str], module: Any) -> str | None:
    """Why no policy could swap this module."""
    kind = type(module).__name__
    if isinstance(module, FrozenLinear):
        return f"frozen in {module.precision} already"
    if isinstance(module, FrozenExperts):
        return f"frozen in {module.precision(module.stacks.up)} already"
    if isinstance(module, (torch.nn.Embedding, torch.nn.EmbeddingBag)):
        return "embedding"
    if "Router" in kind:
        return "router"
    if not is_layer(module):
        return "norm" if "Norm" in kind else f"{kind} is not a linear layer"
    if isinstance(module, torch.nn.Linear) and type(module) not in (torch.nn.Linear, Linear):
        return f"{kind} has behaviour of its own"
    if any(getattr(module, hooks) for hooks in _HOOKS) or (
        "forward" in vars(module) and not hasattr(module, "_hf_hook")
    ):
        return "it has hooks"
    if any(name.rpartition(".")[2] == "_orig_mod" for name in names):
        return "torch.compile has wrapped it"
    for weight in masters_of(module):
        is_plain = type(weight) is torch.nn.Parameter and weight.layout == torch.strided
        if not is_plain or (is_linear(module) and weight.ndim != 2):
            return "its weight is not a plain parameter"
        if weight.device.type not in ("cpu", "cuda"):
            return f"its weight is on {weight.device.type}"
        if weight.dtype not in FLOAT_TYPES:
            return f"its weight is {weight.dtype}"
    if not is_linear(module):
        return None if all(weight.numel() for weight in masters_of(module)) else "it is empty"
    bias = module.bias
    if bias is not None and (
        type(bias) is not torch.nn.Parameter or bias.shape != master_matrix(module).shape[:1]
    ):
        return "its bias is not a plain parameter with a number for each output"
    held = [*module._parameters, *module._buffers, *module._modules]
    return next((f"it also holds {name}" for name in held if name not in ("weight", "bias")), None)
