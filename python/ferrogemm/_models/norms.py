"""A model's RMSNorm modules as one native call each, where a trial shows that to be the same."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import itertools
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .. import _native
from .eager import EagerLayer, _is_compiling, may_skip_torch
from .experts import FrozenExperts
from .precision import FLOAT_TYPES

# Only tests allow it. On the CPU, torch's few calls are no burden.
_ALLOWS_CPU = False
_BOOKKEEPING = {*vars(Module()), "forward", "_old_forward", "_hf_hook", "_is_hf_initialized"}
_LEADING_AXES = (), (6,), (2, 3), (1, 2, 3), (2, 1, 3, 2)


class Formula(NamedTuple):
    """What a module's own `forward` was seen to compute. The native call reads it in this order."""

    eps_name: str
    offset: float
    width: int
    # Whether the result's axes lie in the input's order, rather than row-major.
    keeps_layout: bool
    # The types of input and weight for which it holds, with a result of the input's type.
    types: frozenset[tuple[torch.dtype, torch.dtype]]


class FusedNorm(Module):
    """Comes before a norm's own class, in a subclass of the same name."""

    _unfused: Any
    _tried_forward: Any
    _formula: Formula

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if may_skip_torch(kwargs) and self._unfused.forward is self._tried_forward:
            output = _native.call_norm(self, args, _FORWARD, _ALLOWS_CPU)
            if output is not None:
                return output
        return super().__call__(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # A hook or a wrapper may hold this method from before the fusing ended.
        if not isinstance(self, FusedNorm):
            return type(self).forward(self, *args, **kwargs)
        if not (kwargs or _is_compiling()) and self._unfused.forward is self._tried_forward:
            output = _native.call_norm(self, args, None, _ALLOWS_CPU)
            if output is not None:
                return output
        return super().forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        """The trial says nothing of other options than those that it saw."""
        formula = vars(self).get("_formula")
        is_known = formula is None or name in _BOOKKEEPING or name in ("weight", formula.eps_name)
        is_changed = not is_known and vars(self).get(name, self) is not value
        super().__setattr__(name, value)
        if is_changed:
            _unfuse(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """pickle would find the unfused class under this one's name."""
        tried = _identity(self._tried_forward)
        return _blank, (self._unfused, tried), super().__reduce_ex__(protocol)[2]


_FORWARD = FusedNorm.forward


def fuse_norms(model: Module, is_wanted: bool = True) -> None:
    """Only among quantized layers, since a model without any is saved and loaded as a plain one."""
    known: dict[object, Formula | None] = {}
    is_quantized = any(map(_is_quantized, model.modules()))
    for module in model.modules():
        if not is_wanted:
            _unfuse(module)
        elif is_quantized and _is_candidate(module):
            options = [(name, _fingerprint(value)) for name, value in _options(module).items()]
            key = type(module), module.weight.shape, *options
            if key not in known:
                known[key] = _formula_of(module)
            if formula := known[key]:
                vars(module)["_formula"] = formula
                unfused: Any = type(module)
                _change_class(module, _fused_class(unfused, unfused.forward))


def rehearse_norm(norm: Any, usual: torch.dtype) -> None:
    """Its native calls alone. Some models keep their hidden states in FP32."""
    for dtype in {usual, norm.weight.dtype, torch.float32} if "_formula" in vars(norm) else ():
        row = torch.zeros(1, norm._formula.width, dtype=dtype, device=norm.weight.device)
        _native.call_norm(norm, (row,), None, _ALLOWS_CPU)


def _is_quantized(module: Module) -> bool:
    if isinstance(module, FrozenExperts):
        return module.precision(module.stacks.up) != "bf16"
    return isinstance(module, EagerLayer)


def _is_candidate(module: Any) -> bool:
    """It holds one vector, and calling it runs the `forward` of its class."""
    held = [
        (name, value)
        for table in (module._parameters, module._buffers, module._modules)
        for name, value in table.items()
        if value is not None
    ]
    weight, kind = module._parameters.get("weight"), type(module)
    forward = vars(module).get("_old_forward", module.forward)
    return (
        len(held) == 1
        and type(weight) is torch.nn.Parameter
        and weight.ndim == 1
        and len(weight) > 1
        and kind.__call__ is Module.__call__
        and inspect.isfunction(kind.forward)
        and getattr(forward, "__func__", None) is kind.forward
    )


def _options(module: Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


def _fingerprint(value: object) -> object:
    is_plain = isinstance(value, (bool, int, float, str, tuple))
    return repr(value) if is_plain else id(value)


def _formula_of(module: Module) -> Formula | None:
    names = [name for name, it in _options(module).items() if "eps" in name and type(it) is float]
    with contextlib.ExitStack() as stack:
        for context in (
            torch.no_grad(),
            torch.device("cpu"),
            torch.autocast("cpu", enabled=False),
            torch.random.fork_rng(devices=[]),
            warnings.catch_warnings(),
        ):
            stack.enter_context(context)
        warnings.simplefilter("ignore")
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
        inputs = (self.rows(axes) for axes in _LEADING_AXES)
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
        before = {name: id(value) for name, value in vars(twin).items()}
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
            and before == {name: id(value) for name, value in vars(twin).items()}
        )
        return result if is_same else None


@functools.cache
def _fused_class(unfused: type, forward: Any) -> Any:
    names = {name: getattr(unfused, name) for name in ("__module__", "__qualname__", "__doc__")}
    members = {"_unfused": unfused, "_tried_forward": staticmethod(forward)}
    return type(unfused.__name__, (FusedNorm, unfused), names | members)


def _identity(forward: Any) -> tuple[str, bytes]:
    return forward.__qualname__, forward.__code__.co_code


def _blank(unfused: Any, tried: tuple[str, bytes]) -> Any:
    """Pickles hold this name, and `Formula`'s. The formula holds only for the tried `forward`."""
    is_tried = inspect.isfunction(unfused.forward) and _identity(unfused.forward) == tried
    return object.__new__(_fused_class(unfused, unfused.forward) if is_tried else unfused)


def _unfuse(module: Module) -> None:
    """A further subclass, as of a parametrization, stays and only loses its formula."""
    if isinstance(module, FusedNorm):
        vars(module).pop("_formula", None)
        if "_unfused" in vars(type(module)):
            _change_class(module, module._unfused)


def _change_class(module: Module, kind: Any) -> None:
    old = type(module).forward
    object.__setattr__(module, "__class__", kind)
    # accelerate keeps the method that it wraps, and leaves it behind when its hook is removed.
    for name in ("forward", "_old_forward"):
        if getattr(vars(module).get(name), "__func__", None) is old:
            vars(module)[name] = kind.forward.__get__(module)
