"""Finds the layers whose weights a model's own code reads, past the layer."""

from __future__ import annotations

import dis
import functools
import inspect
from typing import Any

from torch.nn import Module


def layers_read_directly(model: Module) -> set[Module]:
    """Such code would take FP8 values for the weight itself, or cast to their type."""
    kinds: set[Any] = {type(module) for module in model.modules()}
    names = {name for kind in kinds for name in _owners_of_read_weights(kind)}
    return {module for path, module in model.named_modules() if path.rpartition(".")[2] in names}


@functools.cache
def _owners_of_read_weights(kind: type) -> frozenset[str]:
    """Each NAME of a `.NAME.weight` in the class's methods, except those that initialize."""
    names = set()
    for base in kind.__mro__:
        for title, method in vars(base).items():
            if inspect.isfunction(method) and "init" not in title:
                steps = list(dis.get_instructions(inspect.unwrap(method)))
                for first, second in zip(steps, steps[1:]):
                    if first.opname == second.opname == "LOAD_ATTR" and second.argval == "weight":
                        names.add(first.argval)
    return frozenset(names)
