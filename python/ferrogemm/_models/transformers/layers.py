"""The forward passes of transformers' FP8 modules."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch import Tensor
from transformers.integrations import finegrained_fp8
from transformers.integrations.finegrained_fp8 import (
    ALL_FP8_EXPERTS_FUNCTIONS,
    FP8Experts,
    FP8GroupedLinear,
    FP8Linear,
)
from transformers.pytorch_utils import Conv1D

from ... import _native
from ..._errors import UnsupportedError
from ..._ops.quantize import quantize
from ..linear import inference_only, linear
from ..precision import BLOCK, is_block_fp8

_EXPERT_IMPLEMENTATIONS = ("eager", "batched_mm", "grouped_mm", "deepgemm")
_SILU = ("SiLU", "SiLUActivation")
_MOST_FUSED_SLOTS = 32
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def install() -> None:
    finegrained_fp8.fp8_linear = _fp8_linear
    FP8GroupedLinear.forward = _grouped_linear
    for name in _EXPERT_IMPLEMENTATIONS:
        ALL_FP8_EXPERTS_FUNCTIONS.register(name, _experts)
    for kind in FP8_MODULES:
        kind._apply = _apply


def _apply(self: Any, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
    """A cast would leave FP8 values as the weight itself, so they and their scales only move."""
    parts = [
        tensor
        for name, tensor in self.named_parameters(recurse=False)
        if tensor.element_size() == 1 or name.endswith("_scale_inv")
    ]

    def keeping_bits(tensor: Tensor) -> Tensor:
        if not any(tensor is part for part in parts):
            return fn(tensor)
        moved = fn(tensor.view(_INTEGERS[tensor.element_size()]))
        # `type()` casts integers too.
        return tensor.to(moved.device) if moved.is_floating_point() else moved.view(tensor.dtype)

    return torch.nn.Module._apply(self, keeping_bits, recurse)


def _in_16_bits(x: Tensor) -> Tensor:
    return x if x.element_size() == 2 else x.to(torch.bfloat16)


def _operand(values: Tensor, scales: Tensor) -> Any:
    """A weight as our calls take it. An FP8 module may have been given an unquantized one."""
    if values.requires_grad or scales.requires_grad:
        values, scales = values.detach(), scales.detach()
    if values.element_size() > 1:
        return _in_16_bits(values)
    if values.dtype == torch.int8:
        return values.view(torch.uint8), scales
    return values, scales if scales.dtype == torch.float32 else scales.float()


def _fp8_linear(
    input: Tensor,
    weight: Tensor,
    weight_scale_inv: Tensor,
    block_size: object = None,
    bias: Tensor | None = None,
    **_: object,
) -> Tensor:
    if input.dtype == torch.float8_e4m3fn:
        advice = "Leave the layer out with modules_to_not_convert, or with quantize's --skip"
        raise UnsupportedError(f"The model cast a layer's input to its FP8 weight's type. {advice}")
    return linear(input, _operand(weight, weight_scale_inv), bias)


class FP8Conv1D(Conv1D):
    """GPT-2's linear layer, for which transformers has no FP8 form. Its weight is [K, N]."""

    def __init__(self, nf: int, nx: int) -> None:
        super().__init__(nf, nx)
        values = torch.empty(nx, nf, dtype=torch.float8_e4m3fn)
        scales = torch.empty(-(-nx // BLOCK), -(-nf // BLOCK), dtype=torch.float32)
        self.weight, self.weight_scale_inv = map(torch.nn.Parameter, (values, scales))

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, _operand(self.weight.T, self.weight_scale_inv.T), self.bias)


FP8_MODULES: tuple[Any, ...] = (FP8Linear, FP8Experts, FP8Conv1D)


def _activations(x: Tensor, weight: Any) -> Any:
    if isinstance(weight, Tensor) or weight[0].dtype == torch.uint8:
        return _in_16_bits(x)
    return quantize(x)


def _swapped(weight: Any) -> Any:
    return weight.mT if isinstance(weight, Tensor) else (weight[0].mT, weight[1].mT)


def _grouped_linear(self: Any, x: Tensor) -> Tensor:
    """Each of the groups along the last axis but one has its own share of the weight's rows."""
    groups, weight = self.n_groups, _operand(self.weight, self.weight_scale_inv)
    if isinstance(weight, Tensor):
        weight = weight.unflatten(0, (groups, -1))
    else:
        values, scales = weight
        if scales.ndim == 2 and len(scales) != len(values) and len(values) // groups % BLOCK:
            scales = scales.repeat_interleave(BLOCK, 0)[: len(values)]
        scales = scales.unflatten(0, (groups, -1)) if scales.ndim == 2 else scales
        weight = values.unflatten(0, (groups, -1)), scales

    def product(x: Tensor) -> Tensor:
        rows = _activations(x.reshape(-1, *x.shape[-2:]).transpose(0, 1), weight)
        return _native.gemm(rows, _swapped(weight), out_dtype=x.dtype)

    y = inference_only("An FP8 grouped linear layer", product, x).transpose(0, 1)
    y = y.reshape(*x.shape[:-1], y.shape[-1])
    return y + self.bias.view(groups, -1) if self.has_bias else y


def _experts(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    layer = functools.partial(_run_experts, self)
    return inference_only("An FP8 MoE layer", layer, hidden_states, top_k_index, top_k_weights)


def _run_experts(module: Any, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    down = _operand(module.down_proj, module.down_proj_scale_inv)
    if module.has_gate:
        up = _operand(module.gate_up_proj, module.gate_up_proj_scale_inv)
    else:
        up = _operand(module.up_proj, module.up_proj_scale_inv)
    is_swiglu = (
        module.has_gate and module.swiglu_alpha is None and type(module.act_fn).__name__ in _SILU
    )
    if (
        is_swiglu
        and _is_block_fp8(up)
        and _is_block_fp8(down)
        and ids.shape[1] <= _MOST_FUSED_SLOTS
    ):
        return _native.moe(tokens, ids, weights, up, down, clamp=module.limit)

    labels, order = ids.flatten().to(torch.int32).sort()

    def project(x: Tensor, weight: Any) -> Tensor:
        rows = _activations(x, weight)
        return _native.grouped_gemm(rows, _swapped(weight), labels=labels, out_dtype=x.dtype)

    activate = module._apply_gate if module.has_gate else module.act_fn
    results = project(activate(project(tokens[order // ids.shape[1]], up)), down)
    slots = torch.empty_like(results).index_copy_(0, order, results).unflatten(0, ids.shape)
    # The rows of other devices' experts were never written.
    is_local = (ids >= 0) & (ids < len(module.down_proj))
    weighted = torch.where(is_local[..., None], slots.float() * weights[..., None], 0.0)
    return weighted.sum(1).to(tokens.dtype)


def _is_block_fp8(weight: Any) -> bool:
    return not isinstance(weight, Tensor) and is_block_fp8(weight)
