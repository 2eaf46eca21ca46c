"""`ferrogemm.load_checkpoint`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Union

import torch
from torch import Tensor

from .. import _native
from .._errors import ArgumentTypeError, UnsupportedError
from .._ops.quantize import Quantized, QuantizedInt4, TensorScaled
from .._rules import torch_type

Weight = Union[Tensor, Quantized, TensorScaled, QuantizedInt4]


def load_checkpoint(path: str | os.PathLike[str], device: Any = "cpu") -> Mapping[str, Weight]:
    """Opens a model's folder, or one safetensors file, as a mapping from names to tensors.

    A quantized weight in any layout comes under one name with its scales, as `quantize` would give
    it. Every file's layout is checked at once, and a tensor is read when it is looked up.
    """
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise ArgumentTypeError(f"path: expected a path, got {type(path).__name__}")
    return Checkpoint([os.fsdecode(path)], torch.device(device))


class Entry(NamedTuple):
    dtype: str  # Of the values as they are given out.
    shape: list[int]  # Of the numbers that they stand for.
    format: _native.Format | None
    stored_names: list[str]  # The values come first.
    path: str

    def parts(self) -> list[tuple[torch.dtype, list[int]]]:
        """The type and shape of the values, any scales, and any tensor scale or zero points."""
        dtype = getattr(torch, self.dtype, None)
        if dtype is None:
            raise UnsupportedError(f"this release of torch has no {self.dtype}")
        if self.format is None:
            return [(dtype, self.shape)]
        batch, matrix = self.shape[:-2], self.shape[-2:]
        values, scales = (
            batch + [-(-size // (side or size)) for size, side in zip(matrix, sides)]
            for sides in (self.format._packing, self.format.block)
        )
        parts = [(dtype, values), (torch_type(self.format._new_types[1]), scales)]
        if self.format._takes_tensor_scale:
            parts.append((torch.float32, batch))
        if self.format.has_zero_points:
            parts.append((torch.uint8, scales))
        return parts

    def assemble(self, tensors: list[Tensor]) -> Weight:
        if self.format is None:
            return tensors[0]
        values, scales, *rest = tensors
        if self.format.element == "i4x2":
            return QuantizedInt4(values, scales, rest[0] if rest else None, self.format)
        return TensorScaled(values, scales, rest[0]) if rest else Quantized(values, scales)


class Checkpoint(Mapping[str, Weight]):
    def __init__(self, paths: Sequence[str], device: torch.device) -> None:
        self._files, self._device = _native.Checkpoint(paths), device
        self.entries = {row[0]: Entry(*row[1:]) for row in self._files.entries()}

    def __getitem__(self, name: str) -> Weight:
        entry = self.entries[name]
        buffers = [self._files.read(name)]
        if entry.format is not None:
            buffers += self._files.read_scaling(name)
        parts = zip(buffers, entry.parts())
        return entry.assemble([self._tensor(data, *part) for data, part in parts])

    def outline(self, name: str) -> Weight:
        """What a lookup gives, but on `meta`, so that nothing is read."""
        entry = self.entries[name]
        return entry.assemble(
            [torch.empty(shape, dtype=dtype, device="meta") for dtype, shape in entry.parts()]
        )

    def _tensor(self, data: bytearray, dtype: torch.dtype, shape: list[int]) -> Tensor:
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
        count = sum(entry.format is not None for entry in self.entries.values())
        return f"<checkpoint of {len(self)} tensors, {count} quantized>"
