"""`ferrogemm.load_checkpoint`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Union

import torch
from torch import Tensor

from .. import _native
from .._errors import ArgumentTypeError, UnsupportedError
from .._ops.quantize import Quantized

Weight = Union[Tensor, Quantized]


def load_checkpoint(path: str | os.PathLike[str], device: Any = "cpu") -> Mapping[str, Weight]:
    """Opens a model's folder, or one safetensors file, as a mapping from names to tensors.

    An FP8 weight in any dialect comes with its scales, as a `Quantized` pair that `linear` and
    `gemm` take. Every file's layout is checked at once, and a tensor is read when it is looked up.
    """
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise ArgumentTypeError(f"path: expected a path, got {type(path).__name__}")
    return Checkpoint([os.fsdecode(path)], torch.device(device))


class Entry(NamedTuple):
    dtype: str
    shape: list[int]
    # For an FP8 weight: the name that its scales have in the file, and their shape once read.
    scales: tuple[str, list[int]] | None


class Checkpoint(Mapping[str, Weight]):
    def __init__(self, paths: Sequence[str], device: torch.device) -> None:
        self._files, self._device = _native.Checkpoint(paths), device
        self.entries = {row[0]: Entry(*row[1:]) for row in self._files.entries()}

    def __getitem__(self, name: str) -> Weight:
        entry = self.entries[name]
        values = self._tensor(self._files.read(name), entry.dtype, entry.shape)
        return values if entry.scales is None else Quantized(values, self.scales(name))

    def scales(self, name: str) -> Tensor:
        stored = self.entries[name].scales
        assert stored is not None
        return self._tensor(self._files.read_scales(name), "float32", stored[1])

    def _tensor(self, data: bytearray, type_name: str, shape: list[int]) -> Tensor:
        dtype = getattr(torch, type_name, None)
        if dtype is None:
            raise UnsupportedError(f"this release of torch has no {type_name}")
        flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
        return flat.view(shape).to(self._device)

    def __deepcopy__(self, memo: object) -> Checkpoint:
        """It never changes, so copies of whatever holds it can share it."""
        return self

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        count = sum(entry.scales is not None for entry in self.entries.values())
        return f"<checkpoint of {len(self)} tensors, {count} in FP8>"
