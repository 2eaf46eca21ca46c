"""A model's RMSNorm modules as one native call each, where a trial shows that to be the same."""

from __future__ import annotations

import copy
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .. import _native
from . import fused
from .fused import LEADING_AXES, Fused, options_of, snapshot
from .precision import FLOAT_TYPES


class Formula(NamedTuple):
    """What a module's own `forward` was seen to compute. The native call reads it in this order."""

    eps_name: str
    offset: float
    width: int
    # Whether the result's axes lie in the input's order, rather than row-major.
    keeps_layout: bool
    # The types of input and weight for which it holds, with a result of the input's type.
    types: frozenset[tuple[torch.dtype, torch.dtype]]


class FusedNorm(Fused):
    _formula: Formula

    def _call_natively(self, args: tuple[Any, ...], forward: Any) -> Tensor | None:
        return _native.call_norm(self, args, forward, fused.ALLOWS_CPU)

    def _reads_anew(self, name: str) -> bool:
        return name in ("weight", self._formula.eps_name)

    def _rehearse(self, usual: torch.dtype) -> None:
        weight: Any = self.weight
        # Some models keep their hidden states in FP32.
        for dtype in {usual, weight.dtype, torch.float32} if "_formula" in vars(self) else ():
            row = torch.zeros(1, self._formula.width, dtype=dtype, device=weight.device)
            self._call_natively((row,), None)


def is_candidate(module: Any) -> bool:
    """It holds one vector."""
    tables = module._parameters, module._buffers, module._modules
    held = [value for table in tables for value in table.values() if value is not None]
    weight = module._parameters.get("weight")
    is_vector = type(weight) is torch.nn.Parameter and weight.ndim == 1 and len(weight) > 1
    return len(held) == 1 and is_vector


def formula_of(module: Module) -> Formula | None:
    names = [name for name, it in options_of(module).items() if "eps" in name and type(it) is float]
    trials = (_Trial(module, name, offset) for name in names for offset in (0.0, 1.0))
    return next(filter(None, (trial.formula() for trial in trials)), None)


class _Trial:
    """Runs a copy of a module on the CPU, with weights and inputs that would show another rule."""

    def __init__(self, module: Any, eps_name: str, offset: float) -> None:
        self.module, self.eps_name, self.offset = module, eps_name, offset
        self.eps, self.width = getattr(module, eps_name), len(module.weight)
        self.generator = torch.Generator().manual_seed(0)

    def formula(self) -> Formula | None:
        # FP32 shows the rule. The rest show the result's type, and any overflow on the way.
        exact = torch.float32
        inputs = (self.rows(axes) for axes in LEADING_AXES)
        if not (
            all(self.result(x, exact, self.eps) is not None for x in inputs)
            and self.result(self.rows((6,)), exact, 0.25, training=True) is not None
            and self.result(self.wild_rows(), exact, self.eps) is not None
        ):
            return None
        turned = self.rows((2, 3, 2)).transpose(1, 2)
        result = self.result(turned, exact, self.eps)
        if result is None or not (result.is_contiguous() or result.stride() == turned.stride()):
            return None
        types = frozenset(
            (dtype, weight_type)
            for dtype, weight_type in itertools.product(FLOAT_TYPES, repeat=2)
            if self.result(self.rows((2, 3)).to(dtype), weight_type, self.eps) is not None
        )
        return Formula(self.eps_name, self.offset, self.width, not result.is_contiguous(), types)

    def numbers(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32)

    def rows(self, axes: tuple[int, ...]) -> Tensor:
        """Off centre, with an outlier, and from far below epsilon to near the top of FP16."""
        rows = self.numbers(*axes, self.width).view(-1, self.width) + 0.5
        rows[:, 0] = 30
        sizes = torch.logspace(-5, 3.3, len(rows), dtype=torch.float32)
        return (rows * sizes[:, None]).view(*axes, self.width)

    def wild_rows(self) -> Tensor:
        """Some norms clamp or replace such values first."""
        rows = self.numbers(3, self.width)
        rows[:, 0] = torch.tensor([1e9, torch.inf, torch.nan])
        return rows

    def result(
        self, x: Tensor, weight_type: torch.dtype, eps: float, training: bool = False
    ) -> Tensor | None:
        """The module's, if it is the formula's and the call changed nothing."""
        weight = (3 * self.numbers(self.width)).to(weight_type)
        exact = x.double() * (x.double().square().mean(-1, keepdim=True) + eps).rsqrt()
        exact *= self.offset + weight.double()
        twin, given = copy.copy(self.module), x.clone()
        parameters = {**twin._parameters, "weight": torch.nn.Parameter(weight)}
        vars(twin).update({self.eps_name: eps}, _parameters=parameters, training=training)
        before = snapshot(twin)
        try:
            result = type(twin).forward(twin, given)
        except Exception:
            return None
        limits = torch.finfo(x.dtype)
        is_same = (
            type(result) is Tensor
            and (result.dtype, result.shape) == (x.dtype, x.shape)
            # Up to three roundings, among subnormal numbers too.
            and torch.allclose(
                result.double(), exact, 1.5 * limits.eps + 2e-6, 16 * limits.eps * limits.tiny, True
            )
            and torch.allclose(given, x, 0, 0, equal_nan=True)
            and before == snapshot(twin)
        )
        return result if is_same else None
