"""The indexer of sparse attention: a score for every key that a query sees, and the best ones."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _native
from .._errors import ArgumentTypeError
from .._rules import Named, Rule, new, new_floats

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from .._page_table import PageTable

__all__ = ["PagedKeys", "RangedKeys", "indexer_logits", "indexer_topk"]


class RangedKeys(NamedTuple):
    """Keys for prefill: E4M3 `values` [N, D] and FP32 `scales` [N].

    The queries are [S, H, D], and query i sees the keys from `starts[i]` up to `ends[i]`.
    """

    values: Tensor
    scales: Tensor
    starts: Tensor
    ends: Tensor


class PagedKeys(NamedTuple):
    """Keys for decoding, where the queries are [B, next_n, H, D].

    `cache` is [pages, page_size, 1, D + 4] in bytes: each page holds its keys, then their scales.
    Row b of `block_table` lists the pages of sequence b. `lengths` is [B, next_n], or [B] with the
    length of each sequence's last query. With a next_n of 1, neighbours that have equal
    `sequence_ids` must have equal rows in the table, and share the reading of their pages.

    A `PageTable` may take the place of both `block_table` and `lengths`.
    """

    cache: Tensor
    block_table: Tensor | PageTable
    lengths: Tensor | None = None
    sequence_ids: Tensor | None = None


def _tagged(keys: RangedKeys | PagedKeys) -> _native.Keys:
    if not isinstance(keys, (RangedKeys, PagedKeys)):
        found = type(keys).__name__
        raise ArgumentTypeError(f"keys: expected RangedKeys or PagedKeys, got {found}")
    return isinstance(keys, PagedKeys), keys


def indexer_logits(
    q: _native.Operand,
    weights: Tensor,
    keys: RangedKeys | PagedKeys,
    *,
    max_keys: int | None = None,
    fill: bool = True,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    settings: _native.Settings | None = None,
) -> Tensor:
    """Returns `scale * sum over heads of weight * relu(q . key)`, with a row for each query.

    There is a column for each ranged key, or for each key that a row of the block table can list.
    With `max_keys` there are that many instead, and column 0 is each row's first key. `fill` writes
    -inf outside each row's range. Without `out` or `out_dtype` the result is FP32.

    For MXFP8 and FP4, `q` is a pair of E4M3 or packed values and int32 scales, one for each head
    with an E8M0 for each 32 values. The keys are then stored and scaled in the same way.
    """
    return _native.indexer_logits(
        q, weights, _tagged(keys), max_keys, fill, out, out_dtype, settings
    )


def indexer_topk(
    q: _native.Operand,
    weights: Tensor,
    keys: RangedKeys | PagedKeys,
    k: int,
    *,
    physical: bool = False,
    scratch_bytes: int | None = None,
    out: Tensor | None = None,
    settings: _native.Settings | None = None,
) -> Tensor:
    """Returns int32 [queries, k]: the keys with the largest logits in their own order, then -1.

    The earlier key wins a tie. A key is named by its position in the query's range or, if
    `physical`, by its row in `values` or as `page * page_size + offset`. The logits take at most
    `scratch_bytes` of temporary memory, 256 MiB by default.
    """
    return _native.indexer_topk(
        q, weights, _tagged(keys), k, physical, scratch_bytes, out, settings
    )


def _capacity(named: Named) -> Any:
    is_paged, (keys, table, *_) = named["keys"]
    pages = table[0] if isinstance(table, tuple) else table
    return keys.shape[1] * pages.shape[-1] if is_paged else keys.shape[0]


def _logits(named: Named) -> list[Tensor]:
    weights = named["weights"]
    cols = _capacity(named) if named["max_keys"] is None else named["max_keys"]
    return new_floats(named, weights, (weights.shape[0], cols), "float32")


def _padded_logits(named: Named) -> list[Tensor]:
    weights, cols, is_paged = named["weights"], named["cols"], named["keys"][0]
    cols = cols if is_paged or cols > 0 else _capacity(named)
    step = _native.LOGITS_ROW_STEP
    shape, strides = (weights.shape[0], cols), ((cols + step - 1) // step * step, 1)
    return [weights.new_empty_strided(shape, strides, dtype=named["logits_dtype"])]


def _top_k(named: Named) -> list[Tensor]:
    weights = named["weights"]
    return [new(weights, (weights.shape[0], named["k"]), "int32")]


RULES = {
    "indexer_logits": Rule(("out",), _logits, refuses_gradients=True),
    "indexer_topk": Rule(("out",), _top_k),
    "deep_gemm_logits": Rule((), _padded_logits),
}
