"""Makes the RoPE of a compiled model one node of ours, which `fusion` joins with the QK-norm."""

from __future__ import annotations

import inspect
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from ..calls import ROPE
from .linear import LinearMethod

_PARAMETERS = ["self", "positions", "query", "key"]
_LARGEST_HEAD = 1024


def expose_ropes(model: Module) -> None:
    """Only behind layers of ours, where it starts early."""
    for block in model.modules():
        layers = [child for child in block.children() if isinstance(child, LinearBase)]
        if [isinstance(layer.quant_method, LinearMethod) for layer in layers] == [True, True]:
            child: Any
            for child in filter(_is_plain_rope, block.children()):
                child.forward = MethodType(_forward, child)


def _is_plain_rope(module: Any) -> bool:
    """Only its table may differ from the base class's, and nobody asked for vLLM's kernel."""
    kind = type(module)
    return (
        isinstance(module, RotaryEmbedding)
        and kind.forward is CustomOp.forward
        and kind.forward_native is RotaryEmbedding.forward_native
        and kind.forward_static is RotaryEmbedding.forward_static
        and list(inspect.signature(kind.forward_native).parameters) == _PARAMETERS
        and module.head_size <= _LARGEST_HEAD
        and not module.enabled()
    )


def _forward(rope: Any, positions: Tensor, query: Tensor, key: Tensor | None = None) -> Any:
    table = rope.cos_sin_cache
    if (
        key is None
        or not torch.compiler.is_compiling()
        or (positions.ndim, query.ndim, key.ndim) != (1, 2, 2)
        or (key.dtype, table.device) != (query.dtype, query.device)
    ):
        return CustomOp.forward(rope, positions, query, key)
    heads = [part.unflatten(1, (-1, rope.head_size)) for part in (query, key)]
    query, key = ROPE(*heads, table, positions, None, None, 0.0, not rope.is_neox_style)
    return query.flatten(1), key.flatten(1)
