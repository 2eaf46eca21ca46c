"""Fuses those of a model's norms and gated MLPs that pass their trial."""

from __future__ import annotations

import functools
from typing import Any

from torch.nn import Module

from . import mlps, norms
from .eager import EagerLayer
from .experts import FrozenExperts
from .fused import fuse, on_trial, options_of, runs_its_class, unfuse

_PLAIN = bool, int, float, str, tuple, functools.partial
_KINDS = (
    (norms.FusedNorm, norms.is_candidate, norms.formula_of),
    (mlps.FusedMlp, mlps.is_candidate, mlps.formula_of),
)


def fuse_modules(model: Module, is_wanted: bool) -> None:
    """Only among quantized layers, since a model without any is saved and loaded as a plain one."""
    known: dict[object, object] = {}
    is_quantized = any(map(_is_quantized, model.modules()))
    for module in model.modules():
        if not is_wanted:
            unfuse(module)
        for kind, is_candidate, formula_of in _KINDS if is_wanted and is_quantized else ():
            if is_candidate(module) and runs_its_class(module):
                key = _fingerprint(module)
                if key not in known:
                    with on_trial():
                        known[key] = formula_of(module)
                if known[key]:
                    fuse(module, kind, known[key])


def _is_quantized(module: Module) -> bool:
    if isinstance(module, FrozenExperts):
        return module.precision(module.stacks.up) != "bf16"
    return isinstance(module, EagerLayer)


def _fingerprint(module: Any) -> object:
    """Candidates with the same one need one trial."""
    if isinstance(module, EagerLayer):
        return type(module), module.in_features, module.out_features
    if module is None:
        return None
    options = [
        (name, repr(value) if isinstance(value, _PLAIN) else id(value))
        for name, value in options_of(module).items()
    ]
    shapes = [parameter.shape for parameter in module.parameters(recurse=False)]
    children = [(name, _fingerprint(child)) for name, child in module._modules.items()]
    return type(module), *options, *shapes, *children
