"""The kinds of module that ours can stand in for, and their weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..nn import FrozenLinear
from .stacks import stacks_of


def is_conv1d(module: Module) -> bool:
    """GPT-2's linear layer, which is known by name so that transformers need not be imported."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def is_linear(module: Module) -> bool:
    return isinstance(module, torch.nn.Linear) or is_conv1d(module)


def is_layer(module: Module) -> bool:
    return is_linear(module) or stacks_of(module) is not None


def own_tensors(module: Module) -> list[Tensor]:
    parts = module._tensors() if isinstance(module, FrozenLinear) else ()
    return [*parts, *module.parameters(recurse=False)]


def identity(tensor: Tensor) -> object:
    """Two parameters may be tied through their memory alone."""
    has_memory = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    address = tensor.data_ptr() if has_memory else 0
    return (tensor.device, address) if address else id(tensor)


def masters_of(module: Any) -> list[Tensor]:
    stacks = stacks_of(module)
    return [getattr(module, name) for name in (stacks.names if stacks else ["weight"])]


def depths_of(module: Module) -> list[int]:
    """The K of each of its products."""
    stacks = stacks_of(module)
    return [stacks.hidden, stacks.intermediate] if stacks else [master_matrix(module).shape[1]]


def master_matrix(module: Any) -> Tensor:
    """The weight as [N, K]."""
    weight: Tensor = module.weight.detach()
    return weight.T if is_transposed(module) else weight


def is_transposed(module: Module) -> bool:
    return is_conv1d(module) or getattr(module, "_is_transposed", False)
