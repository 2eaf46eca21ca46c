"""`ferrogemm.wait_for_kernels`, and the calls from which a model's kernels are compiled ahead."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._errors import ArgumentTypeError
from .._native import Backlog
from ..nn import Linear, _is_compiling
from .eager import EagerLayer, is_ours
from .experts import FrozenExperts
from .fused import Fused
from .modules import own_tensors
from .precision import FLOAT_TYPES
from .stacks import is_llama4

_TOP_K = "top_k", "num_experts_per_tok", "top_k_experts"


def wait_for_kernels(model: Module) -> None:
    """Returns once the model's frozen and fused layers on a GPU have all their kernels.

    `optimize_model` and `patch_transformers` start compiling those in the background. This call
    adds any that are missing, as after a move, a cast or under autocast, and puts every core to
    work. If a kernel fails to compile it raises `CompileError`. On the CPU it does nothing.
    """
    if not isinstance(model, Module):
        raise ArgumentTypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    _rehearse(model)
    Backlog.wait()


def compile_ahead(model: Module) -> None:
    """Starts now, or for a model that is not on a GPU yet, with its first call there."""
    if os.environ.get("FERROGEMM_COMPILE_AHEAD") == "0" or not torch.backends.cuda.is_built():
        return
    layers = [module for module in model.modules() if _is_frozen(module)]
    if any(map(_is_on_gpu, layers)):
        # The wait reports it, and so does the call that it concerns.
        with contextlib.suppress(Exception):
            _rehearse(model)
    elif layers and _before_call not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_before_call)


def _before_call(model: Module, _: object) -> None:
    """Pickles of a model that has not been on a GPU hold this name."""
    if _is_compiling():
        return
    layer = next(filter(_is_frozen, model.modules()), None)
    if layer is not None and _is_on_gpu(layer) and not torch.cuda.is_current_stream_capturing():
        hooks = model._forward_pre_hooks
        # Several threads may make the first call.
        for key, hook in list(hooks.items()):
            if hook is _before_call:
                hooks.pop(key, None)
        compile_ahead(model)


def _is_frozen(module: Module) -> bool:
    # A rehearsal's results are uninitialized memory, which a subclass might keep.
    if not is_ours(type(module)):
        return False
    if isinstance(module, (EagerLayer, FrozenExperts)):
        return True
    return isinstance(module, Linear) and not module.weight.requires_grad


def _is_on_gpu(layer: Module) -> bool:
    # The replicas of `DataParallel` have no parameters.
    return any(tensor.is_cuda for tensor in own_tensors(layer)[:1])


def _rehearse(model: Module) -> None:
    with torch.no_grad():
        Backlog.rehearse(lambda: _call_layers(model))


def _call_layers(model: Module) -> None:
    # Not every layer knows the type of its input. The embedding's tells, unlike its own scales'.
    layers = EagerLayer, FrozenExperts, Linear
    plain = (own_tensors(module) for module in model.modules() if not isinstance(module, layers))
    floats = (t.dtype for tensors in plain for t in tensors if t.dtype in FLOAT_TYPES)
    usual = next(floats, torch.bfloat16)
    for parent in model.modules():
        for layer in [*parent.children(), *([model] if parent is model else [])]:
            if _is_frozen(layer) and _is_on_gpu(layer):
                for inputs in _inputs(layer, parent, getattr(layer, "_dtype", usual)):
                    # The class's own method, since hooks should see only real calls.
                    type(layer).forward(layer, *inputs)
            elif isinstance(layer, Fused) and any(map(_is_on_gpu, layer.modules())):
                layer._rehearse(usual)


def _inputs(layer: Any, parent: Module, dtype: torch.dtype) -> Iterator[tuple[Tensor, ...]]:
    """Those of one token, in each form that the model may give them."""
    zeros = functools.partial(torch.zeros, dtype=dtype, device=own_tensors(layer)[0].device)
    if not isinstance(layer, FrozenExperts):
        groups = [layer.n_groups] if hasattr(layer, "n_groups") else []
        yield (zeros(1, *groups, layer.in_features),)
    elif is_llama4(layer._original):
        yield (zeros(layer.stacks.experts, layer.stacks.hidden),)
    elif top_k := _top_k(layer, parent):
        for weights in zeros(1, top_k), zeros(1, top_k, dtype=torch.float32):
            yield zeros(1, layer.stacks.hidden), zeros(1, top_k, dtype=torch.int64), weights


def _top_k(experts: Module, block: Module) -> int | None:
    """Only the router knows it for sure."""
    owners = *block.children(), block, getattr(experts, "config", None)
    values = (getattr(owner, name, None) for name in _TOP_K for owner in owners)
    return next((value for value in values if isinstance(value, int)), None)
