"""Checks on what `load_state_dict` gives a frozen layer, where torch would cast it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._rules import torch_type

# A checkpoint's names for the values and the scales.
_STORED_VALUES, _STORED_SCALES = ("weight", "weight_packed"), ("weight_scale_inv", "weight_scale")


def newer_version(metadata: Mapping[str, Any], known: int, prefix: str) -> str | None:
    is_newer = metadata.get("version", 1) > known
    return f"{prefix}: written by a newer release of ferrogemm" if is_newer else None


def mismatch(state: Mapping[str, Any], own: Mapping[str, Tensor], what: str) -> str | None:
    for key, held in own.items():
        given = state.get(key, held)
        if (given.dtype, given.shape) != (held.dtype, held.shape):
            wanted, found = (f"{part.dtype} {list(part.shape)}" for part in (held, given))
            return f"{key}: expected {wanted} for {what}, got {found}"
    return None


def take_stored_parts(
    state: dict[str, Any], prefix: str, own: tuple[Tensor, ...], is_transposed: bool
) -> list[Tensor]:
    """A linear layer's values, scales and any tensor scale, if they have a checkpoint's names."""
    keys = [
        next((prefix + name for name in names if prefix + name in state), "")
        for names in (_STORED_VALUES, _STORED_SCALES)
    ]
    if not all(keys):
        return []
    values, scales = (state.pop(key).T if is_transposed else state.pop(key) for key in keys)
    if scales.dtype == torch.uint8 and own[1].dtype == torch_type("float8_e8m0fnu"):
        scales = scales.view(own[1].dtype)
    divisor = state.pop(prefix + "weight_global_scale", None)
    return [values, scales, *([] if divisor is None else [divisor.reciprocal().squeeze()])]
