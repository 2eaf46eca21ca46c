"""Frozen layers in eager mode, where the host's time for each call sets a model's pace."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .. import _native

# Before torch 2.3, nothing of ours is compiled.
_is_compiling = getattr(torch.compiler, "is_dynamo_compiling", lambda: False)

# `Module.__call__`, unless something has replaced it, as torch.fx does while it traces.
_USUAL_CALL = getattr(Module, "_wrapped_call_impl", None)

# Children of one module with these names read one input, with nothing written in between.
_FAMILIES = (
    ("q_proj", "k_proj", "v_proj", "qkv_proj", "q_a_proj", "kv_a_proj_with_mqa"),
    ("query", "key", "value"),
    ("to_q", "to_k", "to_v"),
    ("wq", "wk", "wv", "wq_a", "wkv_a"),
    ("q", "k", "v"),
    ("in_proj_qkv", "in_proj_qkvz", "in_proj_z", "in_proj_a", "in_proj_b", "in_proj_ba"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
)


def may_skip_torch(kwargs: Mapping[str, Any]) -> bool:
    """Whether a native call may stand in for `Module.__call__`, once it has found no hooks."""
    return not (kwargs or _is_compiling()) and Module.__call__ is _USUAL_CALL


def is_ours(kind: type) -> bool:
    """Anyone else's subclass may change what a layer reads, or how it is called."""
    return kind.__module__.startswith("ferrogemm.")


class EagerLayer(Module):
    """A layer whose usual call is one native call. That returns None for any other.

    It reads the instance's `bias`, the buffers or parameters that its `_names` lists, and any
    `_format` and `_siblings`. These are plain data, so copies and pickles need no care.
    """

    _is_ours = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._is_ours = is_ours(cls)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # torch's own would take a fifth of the call to find that there are no hooks.
        if may_skip_torch(kwargs) and self._is_ours:
            output = _native.call_layer(self, args, _FORWARD)
            if output is not None:
                return output
        return super().__call__(*args, **kwargs)

    def forward(self, input: Tensor) -> Tensor:
        output = None if _is_compiling() or not self._is_ours else _native.run_layer(self, input)
        return self._general_forward(input) if output is None else output

    def _general_forward(self, input: Tensor) -> Tensor:
        """With gradients, autocast, tracing and any layout, and with the errors."""
        raise NotImplementedError


_FORWARD = EagerLayer.forward


def share_inputs(model: Module) -> None:
    """Marks the layers that may take a sibling's quantized input. Their products stay the same."""
    for parent in model.modules():
        layers = {name: it for name, it in parent.named_children() if isinstance(it, EagerLayer)}
        for family in _FAMILIES if len(layers) > 1 else ():
            names = tuple(name for name in family if name in layers)
            for name in names if len(names) > 1 else ():
                vars(layers[name])["_siblings"] = names
