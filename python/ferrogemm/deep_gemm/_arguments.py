"""Reading the arguments that never reach a native call as they are."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .._errors import ArgumentTypeError, InvalidArgumentError


def pair(name: str, argument: object) -> Sequence[Any]:
    if not isinstance(argument, (tuple, list)) or len(argument) != 2:
        found = type(argument).__name__
        raise ArgumentTypeError(f"{name}: expected a pair (values, scales), got {found}")
    return argument


def is_count(argument: object) -> bool:
    """NumPy's integers count too."""
    return isinstance(argument, Integral) and not isinstance(argument, bool)


def check_count(name: str, count: int, least: int, most: int) -> None:
    if not (is_count(count) or isinstance(count, torch.SymInt)) or not least <= count <= most:
        raise InvalidArgumentError(f"{name}: expected an int from {least} to {most}, got {count!r}")


def check_indices(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.int32, torch.int64):
        found = getattr(tensor, "dtype", type(tensor).__name__)
        raise ArgumentTypeError(f"{name}: expected an int32 or int64 tensor, got {found}")
