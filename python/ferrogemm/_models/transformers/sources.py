"""Puts one tensor of a model together from the stored ones."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from ..checkpoint import Checkpoint
from ..weights import Weight, are_alike, joined, numbers_of, stacked, transposed


class Source(NamedTuple):
    # For each piece of the rows: a stored name, or one for each expert.
    pieces: list[str | list[str]]
    interleaves: bool = False
    # Whether the last two axes change places in the end.
    turns: bool = False

    def names(self) -> Iterator[str]:
        for piece in self.pieces:
            yield from [piece] if isinstance(piece, str) else piece

    def is_uniform(self, checkpoint: Checkpoint) -> bool:
        """Whether all is quantized, and in one way."""
        outlines = [checkpoint.outline(name) for name in self.names()]
        return not isinstance(outlines[0], Tensor) and are_alike(outlines)

    def assembled(self, fetch: Callable[[str], Weight]) -> Weight:
        pieces = [
            fetch(piece) if isinstance(piece, str) else stacked([fetch(name) for name in piece])
            for piece in self.pieces
        ]
        weight = joined(pieces, self.interleaves)
        return transposed(weight) if self.turns else weight


class Dequantized:
    """Stands in for one of safetensors' slices, so that a tensor is converted only in its turn."""

    def __init__(
        self, checkpoint: Checkpoint, source: Source, shape: list[int], dtype: torch.dtype
    ) -> None:
        self.checkpoint, self.source, self.shape, self.dtype = checkpoint, source, shape, dtype

    def get_dtype(self) -> str:
        return {torch.bfloat16: "BF16", torch.float16: "F16"}.get(self.dtype, "F32")

    def get_shape(self) -> list[int]:
        return self.shape

    def __getitem__(self, index: Any) -> Tensor:
        def fetch(name: str) -> Tensor:
            numbers = numbers_of(self.checkpoint[name], self.dtype)
            # A bias joins as a matrix of one column.
            return numbers[:, None] if numbers.ndim == 1 else numbers

        return self.source.assembled(fetch).reshape(self.shape)[index]  # type: ignore[no-any-return]
