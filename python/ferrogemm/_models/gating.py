"""Finds the options of `moe` that compute a model's own activation, by trying them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

_GATED: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "swiglu": lambda gate, up: silu(gate) * up,
    "swiglu_oai": lambda gate, up: gate * torch.sigmoid(1.702 * gate) * (up + 1),
    "geglu": lambda gate, up: gelu(gate) * up,
    "geglu_tanh": lambda gate, up: gelu(gate, approximate="tanh") * up,
    "situ": lambda gate, up: 100 * (gate / 4).tanh() * gate.sigmoid() * (up / 25).tanh(),
}


def gated(gate: Tensor, up: Tensor, activation: str, clamp: float | None) -> Tensor:
    if clamp is not None:
        gate, up = gate.clamp(max=clamp), up.clamp(-clamp, clamp)
    return _GATED[activation](gate, up)


def limits_of(module: object) -> list[object]:
    return [value for name, value in vars(module).items() if "limit" in name]


def moe_options(
    activate: Callable[[Tensor], Tensor], width: int, has_gate: bool, limits: Iterable[object]
) -> dict[str, Any] | None:
    """`activate` takes rows of `width` numbers. Any clamp must be among the `limits`."""
    # From where the curves differ to past any clamp, with unlike neighbours.
    sizes = torch.logspace(-2, 4, 8 * width, dtype=torch.float32, device="cpu")
    generator = torch.Generator("cpu").manual_seed(0)
    order = torch.randperm(16 * width, generator=generator, device="cpu")
    sample = torch.cat([sizes, -sizes])[order].view(16, width)
    found = activate(sample.clone())

    def fits(expected: Tensor, slack: Any = 0) -> bool:
        allowed = 1e-4 * expected.abs() + 1e-5 + slack
        return found.shape == expected.shape and bool(((found - expected).abs() <= allowed).all())

    if not has_gate:
        return {"activation": "relu2"} if fits(sample.relu().square()) else None
    clamps = [limit for limit in limits if isinstance(limit, (int, float)) and 0 < limit < math.inf]
    for name, clamp, interleaved in itertools.product(_GATED, [None, *clamps], (False, True)):
        gate, up = (sample[:, ::2], sample[:, 1::2]) if interleaved else sample.chunk(2, -1)
        # Ways to compute a GELU differ in its tail, which an up magnifies.
        if fits(gated(gate, up, name, clamp), 2e-6 * up.abs().clamp(max=clamp or math.inf)):
            return {"activation": name, "clamp": clamp and float(clamp), "interleaved": interleaved}
    return None
