"""`ferrogemm.optimize_model`."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .. import _native
from .._errors import ArgumentTypeError, InvalidArgumentError
from ..nn import FrozenLinear, Linear
from .policy import Policy, as_policy, overridden
from .precision import FLOAT_TYPES, Precision, obstacle
from .report import LayerReport, ModelReport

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


def optimize_model(model: Module, config: Policy | Mapping[str, Any] | str = "fp8") -> ModelReport:
    """Swaps the model's Linear and Conv1D layers for `ferrogemm.nn` ones, in place.

    `config` is a `Policy`, a mapping of its fields, or just a precision. Embeddings and norms are
    left alone, and so are routers, the output head and tied weights unless an override picks them.
    The report says what became of each layer. A wrong `config` changes nothing.
    """
    if not isinstance(model, Module):
        raise ArgumentTypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    if _is_linear(model):
        expected = "a module that contains layers, such as torch.nn.Sequential(layer)"
        raise InvalidArgumentError(f"model: expected {expected}, got one layer")
    policy = as_policy(config)
    before, rows = _sizes(model), {}
    # Old layers are reached by name only, so each one's memory is freed before the next is made.
    for names, precision, skipped in _choose(model, policy):
        error = None if precision is None else _swap(model, names, precision, policy.training)
        if precision is not None and error is None:
            precision, skipped = None, "its weight holds a NaN or an infinity"
        for name in names:
            rows[name] = LayerReport(name, precision, error, before[name], 0, skipped)
    _leave_fused_paths(model)
    after = [(rows[name], size) for name, size in _sizes(model).items() if name in rows]
    return ModelReport(tuple(dataclasses.replace(row, bytes_after=size) for row, size in after))


def is_conv1d(module: Module) -> bool:
    """GPT-2's linear layer, which is known by name so that transformers need not be imported."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def _is_linear(module: Module) -> bool:
    return isinstance(module, torch.nn.Linear) or is_conv1d(module)


def _tensors(module: Module) -> list[Tensor]:
    parts = module._tensors() if isinstance(module, FrozenLinear) else ()
    return [*parts, *module.parameters(recurse=False)]


def _identity(tensor: Tensor) -> object:
    """Two parameters may be tied through their memory alone."""
    has_memory = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    address = tensor.data_ptr() if has_memory else 0
    return (tensor.device, address) if address else id(tensor)


def _sizes(model: Module) -> dict[str, int]:
    sizes = {}
    seen: set[object] = set()
    for name, module in model.named_modules(remove_duplicate=False):
        new = {_identity(t): t for t in _tensors(module) if not torch.nn.parameter.is_lazy(t)}
        sizes[name] = sum(t.numel() * t.element_size() for key, t in new.items() if key not in seen)
        seen.update(new)
    return sizes


def _choose(model: Module, policy: Policy) -> list[tuple[list[str], Precision | None, str | None]]:
    """For each module with weights: its names, and a precision or the reason for having none."""
    # A module that is used in several places is one layer.
    places = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        places[module].append(name)
    asked = overridden(policy, [names for module, names in places.items() if _is_linear(module)])
    owners = defaultdict(list)
    for module, names in places.items():
        for tensor in _tensors(module):
            owners[_identity(tensor)].append(names[0])
    heads, kept = _declared(model)

    def protection(names: list[str], module: Any) -> str | None:
        if module in heads:
            return "output head"
        for name in names:
            if role := _native.LayerPattern.role(name, *_matrix(module).shape):
                return role
        if others := [owner for owner in owners[_identity(module.weight)] if owner != names[0]]:
            return f"tied to {others[0]}"
        if module in kept:
            return "the model keeps it in high precision"
        return None

    choices = []
    for module, names in places.items():
        if not (_is_linear(module) or _tensors(module)):
            continue
        precision = asked.get(names[0], policy.precision)
        reason = _hindrance(names, module)
        if reason is None and names[0] not in asked:
            reason = protection(names, module)
        if reason is None:
            reason = obstacle(precision, _matrix(module).shape[1]) if precision else "the policy"
        choices.append((names, None if reason else precision, reason))
    return choices


def _declared(model: Module) -> tuple[set[Module], set[Module]]:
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


def _hindrance(names: list[str], module: Any) -> str | None:
    """Why no policy could swap this module."""
    kind = type(module).__name__
    if isinstance(module, FrozenLinear):
        return f"frozen in {module.precision} already"
    if isinstance(module, (torch.nn.Embedding, torch.nn.EmbeddingBag)):
        return "embedding"
    if "Router" in kind:
        return "router"
    if not _is_linear(module):
        return "norm" if "Norm" in kind else f"{kind} is not a linear layer"
    if type(module) not in (torch.nn.Linear, Linear) and not is_conv1d(module):
        return f"{kind} has behaviour of its own"
    if any(getattr(module, hooks) for hooks in _HOOKS) or (
        "forward" in vars(module) and not hasattr(module, "_hf_hook")
    ):
        return "it has hooks"
    if any(name.rpartition(".")[2] == "_orig_mod" for name in names):
        return "torch.compile has wrapped it"
    weight, bias = module.weight, module.bias
    if type(weight) is not torch.nn.Parameter or weight.layout != torch.strided or weight.ndim != 2:
        return "its weight is not a plain parameter"
    if weight.device.type not in ("cpu", "cuda"):
        return f"its weight is on {weight.device.type}"
    if weight.dtype not in FLOAT_TYPES:
        return f"its weight is {weight.dtype}"
    if bias is not None and (
        type(bias) is not torch.nn.Parameter or bias.shape != _matrix(module).shape[:1]
    ):
        return "its bias is not a plain parameter with a number for each output"
    held = [*module._parameters, *module._buffers, *module._modules]
    return next((f"it also holds {name}" for name in held if name not in ("weight", "bias")), None)


def _matrix(module: Any) -> Tensor:
    """The weight as [N, K]."""
    weight: Tensor = module.weight.detach()
    return weight.T if _is_transposed(module) else weight


def _is_transposed(module: Module) -> bool:
    return is_conv1d(module) or getattr(module, "_is_transposed", False)


def _swap(model: Module, names: list[str], precision: Precision, training: bool) -> float | None:
    """Returns the weight's error, or None if that is not finite, and then swaps nothing."""
    old: Any = model.get_submodule(names[0])
    master = _matrix(old)
    layer = Linear(master.shape[1], master.shape[0], device="meta", precision=precision)
    layer.weight, layer.bias, layer._is_transposed = old.weight, old.bias, _is_transposed(old)
    frozen = layer.train(old.training).frozen()
    error = _error(frozen, master)
    if not math.isfinite(error):
        return None
    new = layer if training else frozen
    if hook := getattr(old, "_hf_hook", None):
        # A model that is spread over devices moves each layer's input there with this.
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, hook)
    # Without its mark on a layer, for one, transformers would initialize the weight again.
    vars(new).update({key: value for key, value in vars(old).items() if not hasattr(new, key)})
    for name in names:
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, new)
    return error


def _error(frozen: Linear, master: Tensor) -> float:
    if isinstance(frozen, FrozenLinear):
        rounded = _native.dequantize(frozen.quantized_weight, out_dtype=torch.float32)
    else:
        rounded = _matrix(frozen).to(torch.float32, copy=True)
    size = torch.linalg.vector_norm(master, dtype=torch.float32).item()
    return float(torch.linalg.vector_norm(rounded.sub_(master)).item() / (size or 1.0))


def _leave_fused_paths(model: Module) -> None:
    """torch's own encoder has a fused path for inference, which would bypass our layers."""
    for module in model.modules():
        if isinstance(module, torch.nn.TransformerEncoderLayer) and any(
            isinstance(child, Linear) for child in module.children()
        ):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, torch.nn.TransformerEncoder) and any(
            isinstance(inner, Linear) for inner in module.modules()
        ):
            module.use_nested_tensor = False
