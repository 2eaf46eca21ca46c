"""Arguments of any nesting, as the flat lists that a custom operator takes.

The template is a Python literal. Sequences are tuples in it, and a list such as `["ints", 2]`
stands for something that is not constant or has no literal.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import ArgumentTypeError, InvalidArgumentError
from .._native import Format, Settings
from .._ops.quantize import TransposedPairs, TransposedQuantized, TransposedTensorScaled

_SETTINGS = tuple(Settings().__getnewargs_ex__()[1])
_TEMPLATES = 4096


class Packed:
    """The flat lists. torch.compile traces this class."""

    def __init__(self, outputs: Sequence[Any], refuses_gradients: bool) -> None:
        pairs = [out if isinstance(out, (tuple, list)) else [out] for out in outputs]
        self.outputs = [tensor for pair in pairs for tensor in pair if isinstance(tensor, Tensor)]
        self.refuses_gradients = refuses_gradients
        self.inputs: list[Tensor] = []
        self.ints: list[int] = []
        self.floats: list[float] = []

    def add(self, value: Any) -> str:
        """Takes a value in, and returns its template."""
        if isinstance(value, Tensor):
            if self.refuses_gradients and value.requires_grad:
                raise InvalidArgumentError("expected tensors that need no gradient; detach them")
            # An output may be an input too, as `c` often is.
            for index, output in enumerate(self.outputs):
                if output is value:
                    return f"['outputs',{index}]"
            return _appended("inputs", self.inputs, _plain(value))
        if isinstance(value, (tuple, list)):
            items = "(" + "".join([self.add(item) + "," for item in value]) + ")"
            return f"['transposed',{items}]" if isinstance(value, TransposedPairs) else items
        if value is None or isinstance(value, (bool, str)):
            return f"{value!r}"
        if isinstance(value, int):
            return _appended("ints", self.ints, value)
        if isinstance(value, float):
            return _appended("floats", self.floats, value)
        if isinstance(value, torch.dtype):
            return f"['dtype','{value}']"
        if isinstance(value, Format):
            return f"['format','{value._name}']"
        if isinstance(value, Settings):
            return f"['settings',{self.add([getattr(value, field) for field in _SETTINGS])}]"
        raise ArgumentTypeError("expected only tensors and plain Python values in torch.compile")

    def written(self) -> list[Tensor]:
        return [_plain(output) for output in self.outputs]


def _plain(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def _appended(kind: str, items: list[Any], item: Any) -> str:
    items.append(item)
    return f"['{kind}',{len(items) - 1}]"


_parse = functools.lru_cache(_TEMPLATES)(ast.literal_eval)


def unpack(
    template: str,
    inputs: Sequence[Tensor],
    ints: Sequence[int],
    floats: Sequence[float],
    outputs: Sequence[Tensor] = (),
    *,
    with_settings: bool = True,
) -> Any:
    """The inverse of `Packed.add`. Settings cannot hold symbols, so they can be left out."""
    lists = {"inputs": inputs, "ints": ints, "floats": floats, "outputs": outputs}

    def build(node: Any) -> Any:
        if type(node) is tuple:
            return tuple(map(build, node))
        if type(node) is not list:
            return node
        kind, detail = node
        if kind == "dtype":
            return getattr(torch, detail.removeprefix("torch."))
        if kind == "format":
            return Format(detail)
        if kind == "transposed":
            marked = TransposedQuantized if len(detail) == 2 else TransposedTensorScaled
            return marked(*build(detail))
        if kind == "settings":
            return Settings(**dict(zip(_SETTINGS, build(detail)))) if with_settings else None
        return lists[kind][detail]

    return build(_parse(template))
