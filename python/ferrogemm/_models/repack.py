"""`ferrogemm.repack`, and the base of experts that keep their weights as it lays them out."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Callable, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from .._errors import ArgumentTypeError, InvalidArgumentError, UnsupportedError
from .._native import Format
from .precision import FP4_TYPES
from .weights import as_bits

Operand = TypeVar("Operand")

# Rows of values arrive by TMA, and those of scales and zero points in words.
_VALUE_ALIGNMENT, _SCALE_ALIGNMENT = 16, 4


def repack(operand: Operand) -> Operand:
    """The same operand, laid out so that no product has to copy any of it. Call it once, at load.

    Four-bit weights, or their `.T`, get rows that run along K and start on aligned addresses, with
    a few bytes between them if need be. Types, shapes and numbers stay the same. Tensors that need
    no change are returned as they are, and so are operands in other formats.
    """
    parts: Any = operand
    if isinstance(parts, (tuple, list)) and any(getattr(it, "is_meta", False) for it in parts):
        return operand
    format = Format.of(parts)
    if format is None or max(format._packing) == 1:
        return operand
    is_transposed = format._packing[0] > 1

    def laid_out(index: int, part: Any) -> Any:
        # A tensor scale has no rows, and scales of four bytes may have any strides.
        if not isinstance(part, Tensor) or part.ndim < 2 or part.element_size() > 2:
            return part
        rows = part.mT if is_transposed else part
        aligned = _with_aligned_rows(rows, _SCALE_ALIGNMENT if index else _VALUE_ALIGNMENT)
        return part if aligned is rows else aligned.mT if is_transposed else aligned

    results = [laid_out(index, part) for index, part in enumerate(parts)]
    return parts._make(results) if hasattr(parts, "_make") else type(parts)(results)  # type: ignore[no-any-return]


def _with_aligned_rows(rows: Tensor, alignment: int) -> Tensor:
    *outer, cols = rows.shape
    per_step = alignment // rows.element_size()
    steps = [stride for size, stride in zip(outer, rows.stride()) if size > 1]
    is_aligned = all(step % per_step == 0 for step in (rows.storage_offset(), *steps))
    if rows.numel() == 0 or (is_aligned and (cols == 1 or rows.stride(-1) == 1)):
        return rows
    bits = as_bits(rows)
    # Tensors made in inference mode could not be loaded into.
    with torch.inference_mode(False):
        padded = bits.new_zeros(*outer, cols + -cols % per_step)
        return padded[..., :cols].copy_(bits).view(rows.dtype)


class RepackedLayer(Module):
    """Repacks its weights whenever torch has replaced them.

    Its state dict has the same views, so that whatever is written there reaches the layer.
    """

    def _named_weights(self) -> Iterator[tuple[tuple[str, ...], Any]]:
        """Each weight, after the names under which it holds that weight's tensors."""
        raise NotImplementedError

    def _four_bit_weights(self) -> list[tuple[tuple[str, ...], Any]]:
        quantized = (named for named in self._named_weights() if not isinstance(named[1], Tensor))
        return [(names, weight) for names, weight in quantized if weight[0].dtype in FP4_TYPES]

    def _repack(self) -> None:
        for names, weight in self._four_bit_weights():
            # A layer may pass through any device. Only a call has to refuse what cannot run.
            with contextlib.suppress(ArgumentTypeError, InvalidArgumentError, UnsupportedError):
                for name, old, new in zip(names, weight, repack(weight)):
                    if new is not old:
                        is_parameter = name in self._parameters
                        setattr(self, name, Parameter(new, False) if is_parameter else new)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._repack()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._repack()
        return self

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        self._repack()
