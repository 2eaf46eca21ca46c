"""The look-up of tokens in a table of embeddings."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._native import embedding
from .._rules import Named, Rule

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["embedding"]


def _results(named: Named) -> list[Tensor]:
    table = named["table"]
    return [table.new_empty((*named["tokens"].shape, table.shape[1]))]


RULES = {"embedding": Rule(("out",), _results, refuses_gradients=True)}
