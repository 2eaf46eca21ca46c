"""Which pages of a cache hold each sequence's keys."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class PageTable(NamedTuple):
    """Row b of `block_table` lists the pages of sequence b, which has `lengths[b]` keys.

    The tensors are int32 or int64, on the cache's device. The host never reads them, so a captured
    graph replays with new contents. `offsets` is for `PageTable.csr` to set.
    """

    block_table: Tensor
    lengths: Tensor | None
    offsets: Tensor | None = None

    @staticmethod
    def csr(offsets: Tensor, pages: Tensor, last_page_lengths: Tensor | None = None) -> PageTable:
        """Sequence b has the `pages` from `offsets[b]` up to `offsets[b + 1]`.

        The last of them holds `last_page_lengths[b]` keys, or without those is full.
        """
        return PageTable(pages, last_page_lengths, offsets)
