"""Quantized weights as a checkpoint stores them."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import ArgumentTypeError, UnsupportedError
from .._native import Format, stored_layout

_LARGEST_CODE = 15


def stored_form(
    weights: Mapping[str, Sequence[Any]], kept: Sequence[str]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors to store for these [N, K] weights and stacks, and their `quantization_config`.

    `kept` lists the modules that stay unquantized. Tensors are views where they can be. Nothing
    is rounded but NVFP4's tensor scale, which is stored as its reciprocal.
    """
    described = [(name, *_describe(name, weight)) for name, weight in weights.items()]
    layouts, config = stored_layout(described, list(kept))
    tensors = {}
    for (name, _, shape), (repeats, slots) in zip(described, layouts):
        for part, stored_name, type_name, stored_shape in slots:
            if not hasattr(torch, type_name):
                raise UnsupportedError(f"{name!r}: this release of torch has no {type_name}")
            dtype, weight = getattr(torch, type_name), weights[name]
            if part == "values":
                tensor = weight[0]
            elif part == "scales":
                tensor = _scales(weight[1], dtype, repeats, stored_shape[-1])
            elif part == "zero_points":
                tensor = _zero_points(name, _repeated(weight[2], repeats, stored_shape[-1]))
            elif part == "global_scale":
                is_given = len(weight) > 2 and isinstance(weight[2], Tensor)
                tensor = (
                    _reciprocal(name, weight[2]) if is_given else weight[0].new_ones(1, dtype=dtype)
                )
            else:
                tensor = torch.tensor(shape, device=weight[0].device)
            tensors[stored_name] = _retyped(tensor, dtype).view(stored_shape)
    return tensors, json.loads(config)


def _describe(name: str, weight: Sequence[Any]) -> tuple[Format, list[int]]:
    """The format, and the shape in numbers."""
    format = Format.of(tuple(map(_stand_in, weight))) if isinstance(weight, tuple) else None
    if format is None:
        raise ArgumentTypeError(f"{name!r}: expected a quantized weight")
    if weight[1].dtype == torch.int32 or weight[1].ndim != weight[0].ndim:
        raise UnsupportedError(f"{name!r}: no checkpoint layout holds packed or shared scales")
    *outer, cols = weight[0].shape
    return format, [*outer, cols * format._packing[1]]


def _stand_in(part: object) -> Any:
    """A small host tensor of the same type and shape, since no format is read from `meta`."""
    if not isinstance(part, Tensor):
        return part
    memory = torch.empty(sum(part.shape) + 1, dtype=part.dtype, device="cpu")
    return memory.as_strided(part.shape, [1] * part.ndim)


def _scales(scales: Tensor, dtype: torch.dtype, repeats: int, count: int) -> Tensor:
    if dtype == torch.float32 and scales.element_size() == 1:
        return (scales.view(torch.uint8).float() - 127).exp2()
    return _repeated(scales, repeats, count)


def _repeated(entries: Tensor, repeats: int, count: int) -> Tensor:
    return entries if repeats == 1 else entries.repeat_interleave(repeats, -1)[..., :count]


def _reciprocal(name: str, tensor_scale: Tensor) -> Tensor:
    divisor = tensor_scale.reciprocal()
    if not divisor.is_meta and not divisor.isfinite().all():
        raise UnsupportedError(f"{name!r}: no checkpoint layout holds its tensor scale")
    return divisor


def _zero_points(name: str, codes: Tensor) -> Tensor:
    if not codes.is_meta and codes.max() > _LARGEST_CODE:
        raise UnsupportedError(f"{name!r}: no checkpoint layout holds zero points above 15")
    columns = torch.nn.functional.pad(codes.T, (0, -len(codes) % 8))
    pairs = columns[:, 0::2] | columns[:, 1::2] << 4
    return _retyped(pairs, torch.int32).view(len(pairs), -1).T


def _retyped(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bytes, flat."""
    flat = tensor.detach().contiguous().view(-1)
    is_misaligned = flat.storage_offset() * flat.element_size() % dtype.itemsize
    return (flat.clone() if is_misaligned else flat).view(dtype)
