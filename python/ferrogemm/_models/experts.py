"""A layer's experts over quantized stacks, in place of a transformers module."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping
from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from .. import _native
from .._errors import ArgumentTypeError, InvalidArgumentError, UnsupportedError
from .._ops.quantize import quantize
from .gating import limits_of, moe_options
from .linear import linear, without_derivative
from .precision import BLOCK, FLOAT_TYPES, FP4_TYPES, Precision, frozen_weight, precision_of
from .repack import repack
from .stacks import DOWN, Stacks, is_llama4
from .state import mismatch, newer_version
from .weights import (
    Weight,
    from_parts,
    has_square_blocks,
    has_two_tensor_scales,
    joined,
    keeping_bits,
    matrix_of,
    numbers_of,
    parts_of,
    split,
    stacked,
    stated_format,
)

# transformers' FP8 modules have the first two names.
_SUFFIXES = {
    "values": "",
    "scales": "_scale_inv",
    "tensor_scale": "_tensor_scale",
    "zero_points": "_zero_points",
}
_MOST_FUSED_SLOTS, _MOST_FUSED_EXPERTS = 32, 4096


def frozen_stack(
    master: Tensor, name: str, stacks: Stacks, freeze: Callable[[Tensor], Weight]
) -> Weight:
    """From the model's own form, an expert at a time so that copies stay small."""
    master = master.detach().mT if stacks.is_transposed else master.detach()
    # Files keep gates and ups apart, so no block may span both.
    is_ragged = not stacks.is_interleaved and stacks.intermediate % BLOCK != 0
    count = stacks.pieces(name) if is_ragged and has_square_blocks(freeze(master[0])) else 1
    return joined([stacked([freeze(each) for each in piece]) for piece in master.chunk(count, 1)])


class FrozenExperts(Module):
    """Takes the original's arguments. Gradients reach the tokens, routing weights and biases."""

    _version = 1
    _original: Any

    def __init__(self, original: Any, stacks: Stacks, weights: Mapping[str, Weight]) -> None:
        """`weights` are [E, N, K], or plain ones in the original's form."""
        super().__init__()
        self.stacks = stacks
        self._held: dict[str, tuple[tuple[str, ...], _native.Format | None]] = {}
        for name in stacks.names:
            self.hold(name, weights[name])
            self.register_parameter(f"{name}_bias", original._parameters.get(f"{name}_bias"))
        # The original keeps its activation and its children, which move with this module.
        shell = copy.copy(original)
        self._modules = shell._modules = dict(original._modules)
        shell._parameters = {}
        # accelerate's wrappers would keep the original's weights alive.
        for name in "forward", "_old_forward", "_hf_hook":
            vars(shell).pop(name, None)
        # Models may ask their experts for sizes.
        vars(self).update(
            {key: value for key, value in vars(shell).items() if not hasattr(self, key)}
        )
        vars(self)["_original"] = shell
        self._options = self._fused_options()
        self.train(original.training)

    def hold(self, name: str, weight: Weight) -> None:
        parts = parts_of(weight)
        self._held[name] = tuple(parts), stated_format(weight)
        for part, tensor in parts.items():
            # accelerate would not offload a buffer, and PEFT would pass it over in silence.
            self._parameters[name + _SUFFIXES[part]] = Parameter(tensor, requires_grad=False)
        self._repack()

    def part_names(self, name: str) -> dict[str, str]:
        return {part: name + _SUFFIXES[part] for part in self._held[name][0]}

    def stack(self, name: str) -> Weight:
        """As [E, N, K]."""
        parts, format = self._held[name]
        weight = from_parts({part: self._tensor(name + _SUFFIXES[part]) for part in parts}, format)
        return weight.mT if len(parts) == 1 and self.stacks.is_transposed else weight

    def _repack(self) -> None:
        """Follows whatever replaces the weights. State dicts alias the results."""
        for name in self._held:
            weight = self.stack(name)
            if isinstance(weight, Tensor) or weight[0].dtype not in FP4_TYPES:
                continue
            # A layer may pass through any device. Only a call has to refuse what cannot run.
            with contextlib.suppress(ArgumentTypeError, InvalidArgumentError, UnsupportedError):
                for key, old, new in zip(self.part_names(name).values(), weight, repack(weight)):
                    if new is not old:
                        is_parameter = key in self._parameters
                        setattr(self, key, Parameter(new, False) if is_parameter else new)

    def _tensor(self, name: str) -> Any:
        """`getattr` takes microseconds to find a parameter."""
        parameters = self._parameters
        return parameters[name] if name in parameters else getattr(self, name)

    def precision(self, name: str) -> Precision:
        weight = self.stack(name)
        return "bf16" if isinstance(weight, Tensor) else precision_of(weight)

    def _tensors(self) -> list[Tensor]:
        names = [key for name in self._held for key in self.part_names(name).values()]
        return [getattr(self, name) for name in names]

    def extra_repr(self) -> str:
        sizes = f"{self.stacks.experts} of {self.stacks.hidden}x{self.stacks.intermediate}"
        return f"{sizes}, precision={self.precision(self.stacks.up)}"

    def _activate(self, rows: Tensor) -> Tensor:
        original = self._original
        if is_llama4(original):
            gate, up = rows.chunk(2, -1)
            return original.act_fn(gate) * up  # type: ignore[no-any-return]
        activate = original._apply_gate if self.stacks.has_gate else original.act_fn
        return activate(rows)  # type: ignore[no-any-return]

    def _fused_options(self) -> dict[str, Any] | None:
        original, stacks = self._original, self.stacks
        has_state = any(child.state_dict() for child in self.children())
        if has_state or self._has_post_norm() or stacks.experts > _MOST_FUSED_EXPERTS:
            return None
        limits = limits_of(original)
        return moe_options(self._activate, stacks.shape(stacks.up)[1], stacks.has_gate, limits)

    def _has_post_norm(self) -> bool:
        return getattr(self._original, "has_post_expert_norm", False)

    def forward(self, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        if "parametrizations" in self._modules:
            advice = "Merge it or attach it before optimizing, or load the model dequantized"
            raise UnsupportedError(f"An adapter cannot change frozen experts. {advice}")
        if routing or named:
            ids, weights = (*routing, *named.values())
            ids, weights = (weights, ids) if ids.is_floating_point() else (ids, weights)
        else:
            ids = torch.arange(self.stacks.experts, device=hidden_states.device)
            ids = ids.repeat_interleave(len(hidden_states) // len(ids))[:, None]
            weights = torch.ones_like(ids, dtype=torch.float32)
        if torch.is_grad_enabled():
            trained = [tensor for tensor in self.parameters() if tensor.requires_grad]
            if trained or hidden_states.requires_grad or weights.requires_grad:
                return _Experts.apply(self, ids, hidden_states, weights, *trained)  # type: ignore[no-untyped-call, no-any-return]
        return self._compute(hidden_states, ids, weights)

    def _compute(self, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        up_name = self.stacks.up
        up, down = self.stack(up_name), self.stack(DOWN)
        if self._options is None or ids.shape[1] > _MOST_FUSED_SLOTS or has_two_tensor_scales(up):
            return self._unfused(tokens, ids, weights, self._grouped_product)
        narrow = tokens.element_size() == 2 and isinstance(up, tuple)
        return _native.moe(
            tokens if narrow or (_takes_fp8(up) and _takes_fp8(down)) else _in_16_bits(tokens, up),
            ids,
            weights,
            up,
            down,
            gate_up_bias=self._tensor(f"{up_name}_bias"),
            down_bias=self._tensor(f"{DOWN}_bias"),
            out_dtype=tokens.dtype,
            **self._options,
        )

    def _unfused(
        self,
        tokens: Tensor,
        ids: Tensor,
        weights: Tensor,
        multiply: Callable[[Tensor, Tensor, Weight], Tensor],
    ) -> Tensor:
        """Two products around the model's own activation."""
        stacks = self.stacks
        # Other devices' slots join the last expert, and are dropped in the sum.
        is_local = (ids >= 0) & (ids < stacks.experts)
        labels, order = torch.where(is_local, ids, stacks.experts - 1).flatten().int().sort()

        def project(rows: Tensor, name: str) -> Tensor:
            weight, bias = self.stack(name), getattr(self, f"{name}_bias")
            count = 2 if has_two_tensor_scales(weight) else 1
            pieces = split(weight, count, stacks.is_interleaved, as_stored=False)
            results = [multiply(rows, labels, piece) for piece in pieces]
            result = torch.stack(results, -1 if stacks.is_interleaved else -2).flatten(-2)
            return result if bias is None else result + bias[labels].to(result.dtype)

        results = project(self._activate(project(tokens[order // ids.shape[1]], stacks.up)), DOWN)
        if self._has_post_norm():
            results = self._original._apply_post_expert_norm(results, labels.long())
        slots = torch.empty_like(results).index_copy(0, order, results).unflatten(0, ids.shape)
        weighted = torch.where(is_local[..., None], slots.float() * weights[..., None], 0.0)
        return weighted.sum(1).to(tokens.dtype)

    @staticmethod
    def _grouped_product(rows: Tensor, labels: Tensor, weight: Weight) -> Tensor:
        right = weight.mT if isinstance(weight, Tensor) else weight.T
        left = quantize(rows) if _takes_fp8(weight) else _in_16_bits(rows, weight)
        return _native.grouped_gemm(left, right, labels=labels, out_dtype=rows.dtype)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._repack()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(keeping_bits(fn, self._tensors()), recurse)  # type: ignore[no-untyped-call]
        self._repack()
        return self

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        """Quantizes plain stacks. Other formats are refused, where torch would cast them."""
        errors = rest[-1]
        if problem := newer_version(metadata, self._version, prefix):
            errors.append(problem)
            return
        for name in self.stacks.names:
            if self.precision(name) == "bf16":
                continue
            keys = {part: prefix + key for part, key in self.part_names(name).items()}
            given = state.get(keys["values"])
            if given is not None and given.dtype in FLOAT_TYPES and given.ndim == 3:
                parts = parts_of(frozen_stack(given, name, self.stacks, self._freezer(name)))
                state.update({keys[part]: parts[part] for part in keys})
            elif given is not None and given.dtype == torch.int8:
                # As transformers holds FP4.
                state[keys["values"]] = given.view(torch.uint8)
            found = [part for part, end in _SUFFIXES.items() if prefix + name + end in state]
            if found and found != list(keys):
                errors.append(f"{prefix}{name}: expected {list(keys)}, got {found}")
                return
            own = dict(zip(keys.values(), parts_of(self.stack(name)).values()))
            if problem := mismatch(state, own, self.precision(name)):
                errors.append(problem)
                return
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        self._repack()

    def _freezer(self, name: str) -> Callable[[Tensor], Weight]:
        format, precision = self._held[name][1], self.precision(name)
        return lambda matrix: (
            quantize(matrix, format) if format else frozen_weight(matrix, precision)
        )


def _takes_fp8(weight: Weight) -> bool:
    return not isinstance(weight, Tensor) and precision_of(weight) in ("fp8", "mxfp8")


def _in_16_bits(rows: Tensor, weight: Weight) -> Tensor:
    if isinstance(weight, Tensor):
        return rows.to(weight.dtype)
    return rows if rows.element_size() == 2 else rows.to(torch.bfloat16)


def _product_by_expert(rows: Tensor, labels: Tensor, weight: Weight) -> Tensor:
    """It has gradients in every format, at the price of reading the group sizes."""
    groups = rows.split(labels.bincount(minlength=1).tolist())
    results = [
        linear(group, numbers_of(matrix_of(weight, expert), torch.bfloat16), precision="bf16")
        for expert, group in enumerate(groups)
        if len(group) or expert == 0
    ]
    return torch.cat(results)


class _Experts(torch.autograd.Function):
    """The backward pass computes the layer again, in BF16."""

    @staticmethod
    def forward(
        ctx: Any, layer: FrozenExperts, ids: Tensor, tokens: Tensor, weights: Tensor, *trained: Any
    ) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(ids, tokens, weights, *trained)
        return layer._compute(tokens, ids, weights)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        ids, tokens, weights, *trained = ctx.saved_tensors

        @torch.enable_grad()
        def gradients(dy: Tensor, *given: Tensor) -> tuple[Tensor | None, ...]:
            inputs = [tensor.detach().requires_grad_() for tensor in given]
            y = ctx.layer._unfused(inputs[0], ids, inputs[1], _product_by_expert)
            return torch.autograd.grad(y, [*inputs, *trained], dy.detach(), allow_unused=True)

        message = "Frozen experts have no second derivatives"
        return None, None, *without_derivative(message, gradients, dy, tokens, weights)
