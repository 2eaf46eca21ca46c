"""What fused norms and MLPs share: a subclass that tries one native call first, and its trial."""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .eager import _is_compiling, may_skip_torch

# Only tests allow it. On the CPU, torch's few calls are no burden.
ALLOWS_CPU = False
LEADING_AXES = (), (6,), (2, 3), (1, 2, 3), (2, 1, 3, 2)
_BOOKKEEPING = {*vars(Module()), "forward", "_old_forward", "_hf_hook", "_is_hf_initialized"}


class Fused(Module):
    """Comes before a module's own class, in a subclass of the same name."""

    _unfused: Any
    _fused_as: type[Fused]
    _tried_forward: Any
    # What the module's own `forward` was seen to compute.
    _formula: Any

    def _adopt(self, formula: Any) -> None:
        """The trial may have been that of another module with the same options."""
        vars(self)["_formula"] = formula

    def _call_natively(self, args: tuple[Any, ...], forward: Any) -> Tensor | None:
        """With a `forward` it stands in for `__call__`. None leaves the call to the module."""
        raise NotImplementedError

    def _reads_anew(self, name: str) -> bool:
        """Whether each native call looks at this attribute."""
        raise NotImplementedError

    def _rehearse(self, usual: torch.dtype) -> None:
        """Its native calls alone, in a model of this type."""
        raise NotImplementedError

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if may_skip_torch(kwargs) and self._unfused.forward is self._tried_forward:
            output = self._call_natively(args, _FORWARD)
            if output is not None:
                return output
        return super().__call__(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # A hook or a wrapper may hold this method from before the fusing ended.
        if not isinstance(self, Fused):
            return type(self).forward(self, *args, **kwargs)
        # Whatever replaces torch's call must see those of any children.
        may_fuse = may_skip_torch(kwargs) if self._modules else not (kwargs or _is_compiling())
        if may_fuse and self._unfused.forward is self._tried_forward:
            output = self._call_natively(args, None)
            if output is not None:
                return output
        return super().forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        """The trial says nothing of other options than those that it saw."""
        is_known = "_formula" not in vars(self) or name in _BOOKKEEPING or self._reads_anew(name)
        is_changed = not is_known and vars(self).get(name, self) is not value
        super().__setattr__(name, value)
        if is_changed:
            unfuse(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """pickle would find the unfused class under this one's name."""
        arguments = self._fused_as, self._unfused, identity(self._tried_forward)
        return blank, arguments, super().__reduce_ex__(protocol)[2]


_FORWARD = Fused.forward


def fuse(module: Any, fused_as: Any, formula: object) -> None:
    unfused: Any = type(module)
    _change_class(module, _fused_class(fused_as, unfused, unfused.forward))
    module._adopt(formula)


def unfuse(module: Module) -> None:
    """A further subclass, as of a parametrization, stays and only loses its formula."""
    if isinstance(module, Fused):
        vars(module).pop("_formula", None)
        if "_unfused" in vars(type(module)):
            _change_class(module, module._unfused)


def runs_its_class(module: Any) -> bool:
    """Whether calling it runs the `forward` of its class."""
    kind, forward = type(module), vars(module).get("_old_forward", module.forward)
    return (
        kind.__call__ is Module.__call__
        and inspect.isfunction(kind.forward)
        and getattr(forward, "__func__", None) is kind.forward
    )


def options_of(module: Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


def snapshot(module: Module) -> dict[str, object]:
    """It differs after a call that sets an attribute, or adds to one."""
    return {
        name: (id(value), isinstance(value, (list, dict, set)) and len(value))
        for name, value in vars(module).items()
    }


@contextlib.contextmanager
def on_trial() -> Iterator[None]:
    """Neither follows nor changes the caller's modes."""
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
        yield


def identity(forward: Any) -> tuple[str, bytes] | None:
    """What a pickle keeps of a tried `forward`."""
    return (forward.__qualname__, forward.__code__.co_code) if inspect.isfunction(forward) else None


def blank(fused_as: Any, unfused: Any, tried: object) -> Any:
    """Pickles hold this name, and those of formulas. Those hold only for the tried `forward`."""
    is_tried = identity(unfused.forward) == tried
    return object.__new__(_fused_class(fused_as, unfused, unfused.forward) if is_tried else unfused)


@functools.cache
def _fused_class(fused_as: type, unfused: type, forward: Any) -> Any:
    names = {name: getattr(unfused, name) for name in ("__module__", "__qualname__", "__doc__")}
    members = {"_unfused": unfused, "_fused_as": fused_as, "_tried_forward": staticmethod(forward)}
    return type(unfused.__name__, (fused_as, unfused), names | members)


def _change_class(module: Module, kind: Any) -> None:
    old = type(module).forward
    object.__setattr__(module, "__class__", kind)
    # accelerate keeps the method that it wraps, and leaves it behind when its hook is removed.
    for name in ("forward", "_old_forward"):
        if getattr(vars(module).get(name), "__func__", None) is old:
            vars(module)[name] = kind.forward.__get__(module)
