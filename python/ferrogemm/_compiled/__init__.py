"""torch.compile: while it traces, a stand-in takes the place of each native function.

A stand-in splits its arguments into tensors, numbers and a text that says how to put them back,
and hands those to one of two custom operators. Eager calls never come here.
"""

from __future__ import annotations

import functools
import inspect
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor

from .. import _native
from .._errors import InvalidArgumentError
from .._rules import Rule
from .arguments import Packed, unpack
from .operations import OPERATIONS

_INPUTS = "str name, str template, Tensor[] inputs, SymInt[] ints, float[] floats"
_LIBRARY = torch.library.Library("ferrogemm", "FRAGMENT")


def _call(name: str, *packed: Any) -> Any:
    args, keywords, values = unpack(*packed)
    return getattr(_native, name)(*args, **dict(zip(keywords, values)))


def _produce(name: str, *packed: Any) -> list[Tensor]:
    result = _call(name, *packed)
    return list(result) if isinstance(result, tuple) else [result]


def _write(name: str, *packed: Any) -> None:
    _call(name, *packed)


@functools.cache
def _parameters(name: str) -> tuple[str, ...]:
    return tuple(inspect.signature(getattr(_native, name)).parameters)


def _describe(name: str, template: str, inputs: Sequence[Tensor], *numbers: Any) -> list[Tensor]:
    args, keywords, values = unpack(template, inputs, *numbers, with_settings=False)
    named = defaultdict(lambda: None, [*zip(_parameters(name), args), *zip(keywords, values)])
    results = OPERATIONS[name].results
    assert results is not None
    try:
        return results(named)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        advice = "the same call outside torch.compile says which"
        raise InvalidArgumentError(f"{name}: an argument is malformed; {advice}") from error


def _stand_in(name: str, rule: Rule) -> Callable[..., Any]:
    parameters, written = _parameters(name), rule.writes
    returns_out, refuses_gradients = rule.results is not None, rule.refuses_gradients

    def call(*args: Any, **kwargs: Any) -> Any:
        named = {**dict(zip(parameters, args)), **kwargs}
        outputs = [named[key] for key in written if named.get(key) is not None]
        if outputs and rule.results is not None and named.get(written[0]) is None:
            # An operator that writes its arguments returns nothing, so the results become one.
            made = rule.results(defaultdict(lambda: None, named))
            outputs = [made[0] if len(made) == 1 else tuple(made), *outputs]
            kwargs = {**kwargs, written[0]: outputs[0]}
        packed = Packed(outputs, refuses_gradients and torch.is_grad_enabled())
        template = packed.add((args, tuple(kwargs.keys()), tuple(kwargs.values())))
        inputs = name, template, packed.inputs, packed.ints, packed.floats
        if outputs or not returns_out:
            torch.ops.ferrogemm.write(*inputs, packed.written())
            return outputs[0] if returns_out else None
        results = torch.ops.ferrogemm.produce(*inputs)
        return results[0] if len(results) == 1 else tuple(results)

    return call


def register() -> None:
    """Does nothing before torch 2.5, which cannot be given stand-ins."""
    if not hasattr(torch.compiler, "substitute_in_graph"):
        return
    for name, schema, body, fake in (
        ("produce", f"({_INPUTS}) -> Tensor[]", _produce, _describe),
        ("write", f"({_INPUTS}, Tensor(a!)[] outputs) -> ()", _write, lambda *_: None),
    ):
        _LIBRARY.define(name + schema)
        _LIBRARY.impl(name, body, "CompositeExplicitAutograd")
        torch.library.register_fake(f"ferrogemm::{name}", fake, lib=_LIBRARY)
    for name, rule in OPERATIONS.items():
        substitute = torch.compiler.substitute_in_graph
        substitute(getattr(_native, name), skip_signature_check=True)(_stand_in(name, rule))
