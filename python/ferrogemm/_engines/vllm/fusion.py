"""A pass for vLLM's compiler that joins our layers and RoPE with the norms and SwiGLUs beside them.

It follows the graph's edges, so it assumes nothing about a model's structure.
"""

from __future__ import annotations

import inspect
import operator
import sys
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.nn import Module
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.config import CompilationMode, VllmConfig
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.linear import LinearBase
from vllm.platforms import current_platform

from ..calls import ADD_RMS_NORM, ROPE, SUBLAYER
from .linear import LinearMethod


def check_interface() -> None:
    rest = ["weight", "epsilon", "variance_size"]
    norms = {torch.ops.vllm_ir.rms_norm.default: ["x"], _add_norm(): ["x", "x_residual"]}
    for norm, inputs in norms.items():
        if [argument.name for argument in norm._schema.arguments] != inputs + rest:
            raise TypeError(f"its norm is {norm._schema}")


def add_pass(config: VllmConfig) -> None:
    """Before the model is made, which copies these options."""
    options = config.compilation_config.inductor_compile_config
    earlier = options.get(current_platform.pass_key)
    is_compiled = config.compilation_config.mode == CompilationMode.VLLM_COMPILE
    if is_compiled and not isinstance(earlier, SublayerFusion):
        options[current_platform.pass_key] = SublayerFusion(earlier)


def expose_activations(model: Module) -> None:
    """Makes each SwiGLU between our layers one node of the graph, in place of its arithmetic."""
    for block in model.modules():
        layers = [child for child in block.children() if isinstance(child, LinearBase)]
        are_ours = [isinstance(layer.quant_method, LinearMethod) for layer in layers]
        if are_ours == [True, True] and all(layer.bias is None for layer in layers):
            child: Any
            for child in block.children():
                if type(child) is SiluAndMul:
                    child.forward = child.forward_cuda


class SublayerFusion(InductorPass):
    def __init__(self, earlier: InductorPass | None) -> None:
        self.earlier = earlier

    def uuid(self) -> Any:
        source = inspect.getsource(sys.modules[__name__])
        return self.hash_source(source, self.earlier.uuid() if self.earlier else "")

    def __call__(self, graph: Graph) -> None:
        if self.earlier:
            self.earlier(graph)
        for step in _join_mlp, _join_norm:
            for node in graph.find_nodes(op="call_function", target=SUBLAYER):
                step(node)
        for node in graph.find_nodes(op="call_function", target=_add_norm()):
            _follow_with_our_norm(node)
        for node in graph.find_nodes(op="call_function", target=ROPE):
            _join_head_norms(node)


def _join_mlp(down: Node) -> None:
    """linear(silu_and_mul(linear(x)))"""
    activation = _sole_source(down, _argument(down, "x"), 1)
    if (
        activation is None
        or activation.target is not torch.ops.higher_order.auto_functionalized
        or activation.args[0] is not torch.ops._C.silu_and_mul.default
    ):
        return
    gate_up = _sole_source(activation, activation.kwargs["input"], 0)
    if gate_up is None or gate_up.target is not SUBLAYER:
        return
    has_extras = (_argument(node, name) for node in (gate_up, down) for name in ("bias", "down"))
    if any(has_extras) or _result(down).shape[1] != _argument(gate_up, "x").meta["val"].shape[1]:
        return
    between = _argument(down, "x"), activation, activation.kwargs["input"], gate_up
    first = {name: _argument(gate_up, name) for name in ("x", "weight", "format")}
    _update(down, down=_argument(down, "weight"), down_format=_argument(down, "format"), **first)
    _erase(*between)


def _join_norm(sublayer: Node) -> None:
    x = _argument(sublayer, "x")
    if x.target is torch.ops.vllm_ir.rms_norm.default:
        if len(x.users) == 1 and _is_plain_norm(x):
            _update(sublayer, x=x.args[0], norm_weight=x.args[1], eps=x.args[2])
            _erase(x)
        return
    norm = _sole_source(sublayer, x, 0)
    if norm is None or norm.target is not _add_norm() or not _is_plain_norm(norm):
        return
    sums = [item for item in norm.users if item is not x]
    if any(user <= sublayer for item in sums for user in item.users):
        return
    _update(sublayer, **dict(zip(("x", "residual", "norm_weight", "eps"), norm.args)))
    sublayer.meta["val"] = [_result(sublayer), norm.meta["val"][1]]
    for item in sums:
        item.update_arg(0, sublayer)
        sublayer.append(item)
    _erase(x, norm)


def _join_head_norms(rope: Node) -> None:
    paths = [_through_views(_argument(rope, name)) for name in ("query", "key")]
    for path in paths:
        heads, norm = path[0], path[-1]
        if (
            norm.target is not torch.ops.vllm_ir.rms_norm.default
            or any(len(node.users) != 1 for node in path)
            or not _is_plain_norm(norm)
            or norm.meta["val"].shape[1:] != heads.meta["val"].shape[1:]
        ):
            return
    (query, query_weight, eps), (key, key_weight, key_eps) = (path[-1].args[:3] for path in paths)
    if eps == key_eps:
        _update(
            rope, query=query, key=key, query_weight=query_weight, key_weight=key_weight, eps=eps
        )
        _erase(*paths[0], *paths[1])


def _through_views(node: Any) -> list[Any]:
    is_view = node.target in (torch.ops.aten.view.default, torch.ops.aten.reshape.default)
    return [node, *(_through_views(node.args[0]) if is_view else [])]


def _follow_with_our_norm(norm: Node) -> None:
    """Behind a kernel of ours it starts early, and lets the next one do so."""
    x: Any = norm.args[0]
    if x.target is operator.getitem and x.args[0].target is SUBLAYER and _is_plain_norm(norm):
        norm.target, norm.args, norm.kwargs = ADD_RMS_NORM, norm.args[:4], {}


def _add_norm() -> Any:
    return torch.ops.vllm_ir.fused_add_rms_norm.default


def _is_plain_norm(norm: Node) -> bool:
    """Whether it has a weight, covers whole rows, and adds like to like."""
    *tensors, weight, _, variance_size = (
        _argument(norm, argument.name)
        for argument in norm.target._schema.arguments  # type: ignore[union-attr]
    )
    if weight is None or variance_size is not None or norm.kwargs.keys() - {"variance_size"}:
        return False
    x, *others = (node.meta["val"] for node in tensors)
    results = norm.meta["val"] if others else [norm.meta["val"]]
    return (
        weight.meta["val"].shape == x.shape[-1:]
        and all(other.dtype == x.dtype and other.shape == x.shape for other in others)
        and all(result.is_contiguous() for result in results)
    )


def _sole_source(user: Node, item: Any, index: int) -> Node | None:
    """The node whose result `index` is `item`, if only `user` reads that."""
    if item.target is not operator.getitem or item.args[1] != index or [*item.users] != [user]:
        return None
    source: Node = item.args[0]
    has_twin = any(other is not item and other.args[1:] == (index,) for other in source.users)
    return None if has_twin else source


def _result(sublayer: Node) -> Any:
    return sublayer.meta["val"][0]


def _place(node: Any, name: str) -> int:
    return [argument.name for argument in node.target._schema.arguments].index(name)


def _argument(node: Node, name: str) -> Any:
    place = _place(node, name)
    return node.args[place] if place < len(node.args) else node.kwargs.get(name)


def _update(node: Node, **arguments: Any) -> None:
    for name, value in arguments.items():
        node.update_arg(_place(node, name), value)
    # Inductor would give the new arguments the strides of the old ones.
    node.meta.pop("eager_input_vals", None)


def _erase(*nodes: Any) -> None:
    for node in nodes:
        node.graph.erase_node(node)
