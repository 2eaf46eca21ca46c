"""A model's gated MLPs as one native call each, where a trial shows that to be the same."""

from __future__ import annotations

import copy
import itertools
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .. import _native
from . import fused
from .eager import EagerLayer
from .fused import LEADING_AXES, Fused, identity, options_of, runs_its_class, snapshot
from .gating import gated, limits_of, moe_options
from .modules import own_tensors
from .precision import FLOAT_TYPES

_LAYER_FORWARD = EagerLayer.forward


class Helper(NamedTuple):
    """A child without weights, such as the activation, as the trial saw it."""

    name: str
    kind: Any
    forward: Any
    attributes: int
    options: dict[str, Any]

    def __reduce__(self) -> Any:
        return _helper, tuple(self._replace(forward=identity(self.forward)))


def _helper(name: str, kind: Any, tried: object, *rest: Any) -> Helper:
    """Pickles hold this name."""
    return Helper(name, kind, kind.forward if identity(kind.forward) == tried else None, *rest)


class Formula(NamedTuple):
    """`down(activation(gate(x), up(x)))`. The native call reads it in this order."""

    # Of the gate, up and down projections. A joined one is named twice, and starts with gates.
    names: tuple[str, str, str]
    helpers: tuple[Helper, ...]
    width: int
    activation: str
    clamp: float | None
    # Those of the input for which it holds.
    types: frozenset[torch.dtype]


class FusedMlp(Fused):
    _formula: Formula

    def _adopt(self, formula: Formula) -> None:
        helpers = tuple(
            Helper(name, type(child), type(child).forward, len(vars(child)), options_of(child))
            for name, child in self.named_children()
            if name not in formula.names
        )
        super()._adopt(formula._replace(helpers=helpers))

    def _call_natively(self, args: tuple[Any, ...], forward: Any) -> Tensor | None:
        return _native.call_mlp(self, args, forward, _LAYER_FORWARD, fused.ALLOWS_CPU)

    def _reads_anew(self, name: str) -> bool:
        return name in self._modules

    def _rehearse(self, usual: torch.dtype) -> None:
        gate: Any = "_formula" in vars(self) and self._modules.get(self._formula.names[0])
        if isinstance(gate, EagerLayer):
            dtype, device = getattr(gate, "_dtype", usual), own_tensors(gate)[0].device
            row = torch.zeros(1, _sizes(gate)[1], dtype=dtype, device=device)
            self._call_natively((row,), None)


def is_candidate(module: Module) -> bool:
    """It holds two or three frozen layers, and nothing else with a tensor or children."""
    others = [child for child in module._modules.values() if not isinstance(child, EagerLayer)]
    return (
        len(module._modules) - len(others) in (2, 3)
        and not (module._parameters or module._buffers)
        and all(
            child is not None
            and not (child._parameters or child._buffers or child._modules)
            and runs_its_class(child)
            for child in others
        )
    )


def formula_of(module: Module) -> Formula | None:
    """The layers' names do not count. Each order that their sizes allow is tried."""
    sizes = {name: _sizes(it) for name, it in module._modules.items() if isinstance(it, EagerLayer)}
    for *firsts, down in itertools.permutations(sizes):
        width, hidden = sizes[down][1], sizes[firsts[0]][1]
        if width and all(sizes[name] == (2 * width // len(firsts), hidden) for name in firsts):
            try:
                return _Trial(module, (firsts[0], firsts[-1], down)).formula()
            except Exception:
                continue
    return None


def _sizes(layer: Any) -> tuple[int, int]:
    return layer.out_features, layer.in_features


class _MismatchError(Exception):
    """The module computes something else."""


class _Trial:
    """Runs a copy of a module on the CPU, whose projections note inputs and make up results."""

    def __init__(self, module: Any, names: tuple[str, str, str]) -> None:
        self.module, self.names = module, names
        self.hidden = module._modules[names[0]].in_features
        self.features, self.width = _sizes(module._modules[names[2]])
        self.generator = torch.Generator().manual_seed(0)

    def formula(self) -> Formula:
        options = moe_options(self.activated, 2 * self.width, True, limits_of(self.module))
        if options is None or options["interleaved"]:
            raise _MismatchError
        rule = options["activation"], options["clamp"]
        cases = [*((axes, False) for axes in LEADING_AXES), ((6,), True)]
        if not all(self.follows(rule, axes, torch.float32, training) for axes, training in cases):
            raise _MismatchError
        types = frozenset(dtype for dtype in FLOAT_TYPES if self.follows(rule, (2, 3), dtype))
        return Formula(self.names, (), self.width, *rule, types)

    def numbers(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """With values at the end that some modules clamp or replace."""
        numbers = 3 * torch.randn(shape, generator=self.generator, dtype=torch.float32)
        wild = torch.tensor([1e9, torch.inf, torch.nan])[: max(shape[-1] // 2, 1)]
        numbers[..., -len(wild) :] = wild
        return numbers.to(dtype)

    def follows(
        self, rule: Any, axes: tuple[int, ...], dtype: torch.dtype, training: bool = False
    ) -> bool:
        gate, up = (self.numbers(dtype, *axes, self.width) for _ in range(2))
        # Large ups would magnify any error in the tail of a curve.
        gate = gate.where(up.abs() < 100, 2)
        try:
            found = self.activated(torch.cat([gate, up], -1), training)
        except Exception:
            return False
        exact = gated(gate.float(), up.float(), *rule).to(dtype)
        # FP32 shows the rule. The rest show the result's type, and any guard against overflow.
        error = max(8 * torch.finfo(dtype).eps, 1e-4)
        return found.shape == exact.shape and torch.allclose(found, exact, error, 20 * error, True)

    def activated(self, rows: Tensor, training: bool = False) -> Tensor:
        """The down projection's input, where the first projections give these gates and ups.

        It raises unless they got the module's input, and the last one's result is the module's.
        """
        (gate, up, down), axes = self.names, rows.shape[:-1]
        x, y = (self.numbers(rows.dtype, *axes, size) for size in (self.hidden, self.features))
        results = {gate: rows} if gate == up else dict(zip((gate, up), rows.chunk(2, -1)))
        results[down] = y
        inputs: dict[str, list[Tensor]] = {name: [] for name in results}

        def projection(name: str) -> Callable[[Tensor], Tensor]:
            def call(input: Tensor) -> Tensor:
                inputs[name].append(input.clone())
                return results[name].clone()

            return call

        twins = {
            name: _stand_in(child, training, projection(name) if name in results else None)
            for name, child in self.module._modules.items()
        }
        twin, given = copy.copy(self.module), x.clone()
        vars(twin).update(_modules=dict(twins), training=training)
        before = [snapshot(each) for each in (twin, *twins.values())]
        result = type(twin).forward(twin, given)
        (hidden,) = inputs.pop(down)
        if not (
            all(len(seen) == 1 and _is_same(seen[0], x) for seen in inputs.values())
            and _is_same(given, x)
            and _is_same(result, y)
            and hidden.dtype == x.dtype
            and before == [snapshot(each) for each in (twin, *twins.values())]
        ):
            raise _MismatchError
        return hidden


def _stand_in(module: Module, training: bool, forward: Any) -> Any:
    """A copy whose calls run no hook, and its class's `forward` unless there is another."""
    twin = copy.copy(module)
    forward = forward or type(twin).forward.__get__(twin)
    vars(twin).update(forward=forward, _call_impl=forward, training=training)
    return twin


def _is_same(found: Any, expected: Tensor) -> bool:
    return (
        type(found) is Tensor
        and (found.dtype, found.shape, found.stride())
        == (expected.dtype, expected.shape, expected.stride())
        and torch.allclose(found, expected, 0, 0, equal_nan=True)
    )
