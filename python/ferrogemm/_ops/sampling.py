"""The choice of each row's next token."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._native import sample
from .._rules import Named, Rule

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["sample"]


def _results(named: Named) -> list[Tensor]:
    # torch.compile traces this, and cannot follow the import in `new`.
    import torch

    scores = named["scores"]
    return [scores.new_empty(scores.shape[:1], dtype=torch.int64)]


RULES = {"sample": Rule(("out", "state"), _results)}
