"""The calls that engines' layers make. No kernel of theirs compiles after the first of each kind.

An engine runs every layer while it starts. That call compiles the kernels for every number of
tokens, on all cores, and waits for them.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._native import Backlog, Settings
from .weights import Weight

SETTINGS = {mode: Settings(batch_invariant=mode) for mode in (False, True)}

_prepared: set[Hashable] = set()


def linear(x: Tensor, weight: Weight, bias: Tensor | None, batch_invariant: bool) -> Tensor:
    """Traces to one node, which a compiler's pass can extend by its neighbours."""
    rows = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
    y: Tensor = SUBLAYER(rows, None, None, 0.0, *weight, bias, [], "", batch_invariant)[0]
    return y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[1])


def rehearse_linear(weight: Weight, x: Tensor, bias: Tensor | None, batch_invariant: bool) -> None:
    """Raises what a call with the one token `x` would, and starts compiling in the background."""
    arguments = x, None, None, 0.0, weight.operand, bias, None, SETTINGS[batch_invariant]
    _rehearse(lambda: _native.sublayer(*arguments))


def experts(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Weight, down: Weight, **options: Any
) -> Tensor:
    """`moe`, with its options."""

    def call(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return _native.moe(x, ids, weights, gate_up.operand, down.operand, **options)

    # A compiler could not trace the wait, so there the rehearsal at start-up must do.
    if torch.compiler.is_compiling():
        return call(x, ids, weights)
    chosen = (value.dtype if isinstance(value, Tensor) else value for value in options.values())
    kind = x.dtype, ids.dtype, ids.shape[1], weights.dtype, _kind(gate_up), _kind(down), *chosen
    if kind not in _prepared and len(x):
        _prepare(kind, lambda: call(x[:1], ids[:1], weights[:1]))
    return call(x, ids, weights)


def rehearse_experts(x: Tensor, top_k: int, gate_up: Weight, down: Weight, **options: Any) -> None:
    """As `rehearse_linear`, with the types of routing that `route` gives."""
    ids = x.new_zeros(1, top_k, dtype=torch.int32)
    weights = x.new_zeros(1, top_k, dtype=torch.float32)
    _rehearse(lambda: _native.moe(x, ids, weights, gate_up.operand, down.operand, **options))


def _sublayer(
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor | None,
    eps: float,
    weight: list[Tensor],
    format: str,
    bias: Tensor | None,
    down: list[Tensor],
    down_format: str,
    batch_invariant: bool,
) -> list[Tensor]:
    first, second = Weight(weight, format), Weight(down, down_format) if down else None
    rest = first.operand, bias, second and second.operand, SETTINGS[batch_invariant]
    types = (part is not None and part.dtype for part in (x, residual, norm_weight, bias))
    kind = *types, _kind(first), second and _kind(second), batch_invariant
    if kind not in _prepared and len(x):
        added = None if residual is None else residual[:1]
        _prepare(kind, lambda: _native.sublayer(x[:1], added, norm_weight, eps, *rest))
    results = _native.sublayer(x, residual, norm_weight, eps, *rest)
    return [results] if residual is None else list(results)


def _sublayer_results(
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor | None,
    eps: float,
    weight: list[Tensor],
    format: str,
    bias: Tensor | None,
    down: list[Tensor],
    *_: object,
) -> list[Tensor]:
    y = x.new_empty(x.shape[0], (down or weight)[0].shape[0])
    return [y] if residual is None else [y, x.new_empty(x.shape)]


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> list[Tensor]:
    return list(_native.rms_norm(x, weight.detach(), eps, residual=residual))


def _rope(
    query: Tensor,
    key: Tensor,
    table: Tensor,
    positions: Tensor,
    query_weight: Tensor | None,
    key_weight: Tensor | None,
    eps: float,
    interleaved: bool,
) -> list[Tensor]:
    norms: dict[str, Any] = {}
    if query_weight is not None and key_weight is not None:
        norms = {
            "query_weight": query_weight.detach(),
            "key_weight": key_weight.detach(),
            "eps": eps,
        }
    return list(_native.rope(query, key, table, positions, interleaved=interleaved, **norms))


def _kind(weight: Weight) -> Hashable:
    values = weight.tensors[0]
    return weight.format, values.shape, values.dtype, values.device


def _rehearse(call_for_one_token: Callable[[], object]) -> None:
    is_lazy = os.environ.get("FERROGEMM_COMPILE_AHEAD") == "0"
    Backlog.rehearse(call_for_one_token, 1 if is_lazy else None)


def _prepare(kind: Hashable, call_for_one_token: Callable[[], object]) -> None:
    _rehearse(call_for_one_token)
    Backlog.wait()
    _prepared.add(kind)


# `torch.library.custom_op` would add tens of microseconds to each call.
_LIBRARY = torch.library.Library("ferrogemm", "FRAGMENT")


def _operator(run: Callable[..., Any], results: Callable[..., Any]) -> Any:
    name = run.__name__.lstrip("_")
    _LIBRARY.define(name + torch.library.infer_schema(run, mutates_args=()))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ferrogemm::{name}", results, lib=_LIBRARY)
    return getattr(torch.ops.ferrogemm, name).default


SUBLAYER = _operator(_sublayer, _sublayer_results)
ADD_RMS_NORM = _operator(_add_rms_norm, lambda x, *_: [x.new_empty(x.shape) for _ in range(2)])
ROPE = _operator(_rope, lambda query, key, *_: [x.new_empty(x.shape) for x in (query, key)])
