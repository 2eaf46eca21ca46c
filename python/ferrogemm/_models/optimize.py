"""`ferrogemm.optimize_model`."""

from __future__ import annotations

import dataclasses
import math
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._errors import ArgumentTypeError, InvalidArgumentError
from ..nn import FrozenLinear, Linear
from .ahead import compile_ahead
from .choice import choose
from .eager import share_inputs
from .experts import FrozenExperts, frozen_stack
from .fusing import fuse_modules
from .modules import (
    identity,
    is_linear,
    is_transposed,
    master_matrix,
    own_tensors,
)
from .policy import Policy, as_policy
from .precision import Precision, frozen_weight
from .report import LayerReport, ModelReport
from .stacks import stacks_of
from .weights import Weight, matrix_of, numbers_of


def optimize_model(model: Module, config: Policy | Mapping[str, Any] | str = "fp8") -> ModelReport:
    """Swaps the model's Linear and Conv1D layers, and its stacked experts, for ours, in place.

    `config` is a `Policy`, a mapping of its fields, or just a precision. Embeddings are left
    alone, and so are routers, the output head and tied weights unless an override picks them.
    On a GPU, each RMSNorm module runs as one kernel, and so does a gated MLP's activation.
    The report says what became of each layer. A wrong `config` changes nothing.
    """
    if not isinstance(model, Module):
        raise ArgumentTypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    if is_linear(model):
        expected = "a module that contains layers, such as torch.nn.Sequential(layer)"
        raise InvalidArgumentError(f"model: expected {expected}, got one layer")
    policy = as_policy(config)
    before, rows = _sizes(model), {}
    # Old layers are reached by name only, so each one's memory is freed before the next is made.
    for names, precision, skipped in choose(model, policy):
        error = None if precision is None else _swap(model, names, precision, policy.training)
        if precision is not None and error is None:
            precision, skipped = None, "its weight holds a NaN or an infinity"
        for name in names:
            rows[name] = LayerReport(name, precision, error, before[name], 0, skipped)
    _leave_fused_paths(model)
    share_inputs(model)
    fuse_modules(model, policy.fuse_norms and not policy.training)
    if any(isinstance(module, (FrozenLinear, FrozenExperts)) for module in model.modules()):
        _prepare_saving(model)
    compile_ahead(model)
    if not any(row.precision for row in rows.values()):
        warnings.warn("optimize_model converted no layer. Its report says why", stacklevel=2)
    after = [(rows[name], size) for name, size in _sizes(model).items() if name in rows]
    return ModelReport(tuple(dataclasses.replace(row, bytes_after=size) for row, size in after))


def _sizes(model: Module) -> dict[str, int]:
    sizes = {}
    seen: set[object] = set()
    for name, module in model.named_modules(remove_duplicate=False):
        new = {identity(t): t for t in own_tensors(module) if not torch.nn.parameter.is_lazy(t)}
        sizes[name] = sum(t.numel() * t.element_size() for key, t in new.items() if key not in seen)
        seen.update(new)
    return sizes


def _swap(model: Module, names: list[str], precision: Precision, training: bool) -> float | None:
    """Returns the weight's error, or None if that is not finite, and then swaps nothing."""
    old: Any = model.get_submodule(names[0])
    new, error = _linear(old, precision, training) if is_linear(old) else _experts(old, precision)
    if not math.isfinite(error):
        return None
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


def _linear(old: Any, precision: Precision, training: bool) -> tuple[Module, float]:
    master = master_matrix(old)
    layer = Linear(master.shape[1], master.shape[0], device="meta", precision=precision)
    layer.weight, layer.bias, layer._is_transposed = old.weight, old.bias, is_transposed(old)
    frozen = layer.train(old.training).frozen()
    weight = frozen.quantized_weight if isinstance(frozen, FrozenLinear) else master_matrix(frozen)
    return layer if training else frozen, _error([(_storable(weight, precision), master)])


# Tensors made in inference mode could neither be loaded into nor used outside `no_grad`.
@torch.inference_mode(False)
def _experts(old: Any, precision: Precision) -> tuple[Module, float]:
    stacks, weights, pairs = stacks_of(old), {}, []
    assert stacks
    for name in stacks.names:
        master = getattr(old, name).detach()
        if precision == "bf16":
            weights[name] = master.to(torch.bfloat16)
        else:
            weight = frozen_stack(master, name, stacks, lambda w: frozen_weight(w, precision))
            weights[name] = _storable(weight, precision)
    new = FrozenExperts(old, stacks, weights)
    for name in stacks.names:
        masters = getattr(old, name).detach()
        for expert, master in enumerate(masters.mT if stacks.is_transposed else masters):
            pairs.append((matrix_of(new.stack(name), expert), master))
    return new, _error(pairs)


@torch.inference_mode(False)
def _storable(weight: Weight, precision: Precision) -> Weight:
    """Files hold the reciprocal of NVFP4's tensor scale. Only a reciprocal comes back from that."""
    if precision == "nvfp4":
        scale = weight[2].reciprocal().reciprocal()
        weight[2].copy_(scale.where(scale > 0, weight[2]))
    return weight


def _error(pairs: list[tuple[Weight, Tensor]]) -> float:
    """Of rounded matrices against their masters, all together."""

    def norms(weight: Weight, master: Tensor) -> Tensor:
        error = numbers_of(weight, torch.float32) - master
        return torch.stack(
            [torch.linalg.vector_norm(t, dtype=torch.float32) for t in (error, master)]
        )

    error, size = torch.stack([norms(*pair) for pair in pairs]).double().norm(dim=0).tolist()
    return float(error / (size or 1.0))


def _prepare_saving(model: Module) -> None:
    """`save_pretrained` asks a model's quantizer what to write."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    if not any(isinstance(module, base) for module in model.modules()):
        return
    try:
        from .transformers.quantizer import give_quantizers
    except ImportError:
        problem = "This transformers' save_pretrained cannot store frozen layers"
        warnings.warn(f"{problem}. Use 5.17 or later, or the state dict", stacklevel=3)
    else:
        give_quantizers(model, {})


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
