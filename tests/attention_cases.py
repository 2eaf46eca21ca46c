"""Batches over caches in every layout, with NaN in each slot that no query sees."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from itertools import accumulate

import torch

import ferrogemm as fg
from attention_oracle import assert_accurate
from oracle import E4M3

LATENT, ROPE = 512, 64
# For each sequence of a mixed batch. The first has the longest context, and the second none.
MIXED_QUERIES = (70, 2, 1, 130, 0, 3)
SHORT_LENGTHS = (0, 1, 130, 157, 64)
SEQUENCES = len(MIXED_QUERIES)


def longest(device):
    """On a GPU, enough keys for several blocks to share."""
    return 200 if device == "cpu" else 2100


@dataclass(frozen=True)
class Case:
    form: str  # paged, mla or sparse
    heads: int
    key_heads: int = 1
    sizes: tuple[int, int] = (LATENT + ROPE, LATENT)
    dtype: torch.dtype = torch.bfloat16
    tokens: int | None = 1  # Of each sequence, or None for a mixed batch.
    page: int = 64
    storage: str = "half"  # half, fp8 or 656
    # Any of: HND, stacked, csr, int64, apart (RoPE), head (an axis of one), flat, counts.
    layout: str = ""
    options: dict = field(default_factory=dict)
    sinks: torch.dtype | None = None
    portable: bool = False


def stored(values, case, scale):
    """The rows of a cache, and the numbers that they stand for."""
    if case.storage == "half":
        return values.to(case.dtype), values.to(case.dtype).double()
    if case.storage == "fp8":
        codes = (values / scale).to(E4M3)
        return codes, codes.float().double() * scale
    groups, rope = values[..., :LATENT].unflatten(-1, (4, 128)), values[..., LATENT:].bfloat16()
    scales = groups.abs().amax(-1, keepdim=True) / 448
    codes = (groups / scales).to(E4M3)
    parts = codes.flatten(-2), scales.flatten(-2), rope
    latent = (codes.float().double() * scales).flatten(-2)
    return torch.cat([x.view(torch.uint8) for x in parts], -1), torch.cat([latent, rope], -1)


class Batch:
    """Random inputs for a case. Their shapes depend on neither `lengths` nor the seed.

    The cache starts with at least `unused_bytes` of pages that nothing lists.
    """

    def __init__(self, case, device, lengths=None, unused_bytes=0):
        self.case, self.device, self.layout = case, device, case.layout.split()
        self.lengths = lengths or (longest(device), *SHORT_LENGTHS)
        self.counts = (case.tokens,) * SEQUENCES if case.tokens else MIXED_QUERIES
        self.options = dict(case.options)
        if case.sinks:
            self.options["sinks"] = (3 * torch.randn(case.heads)).to(case.sinks).to(device)
        if case.form != "paged":
            self.options["scale"] = 192**-0.5
        self.keywords = dict(self.options)
        row_bytes = case.key_heads * case.sizes[1] * (2 if case.storage == "half" else 1)
        self.first_page = math.ceil(unused_bytes / row_bytes / case.page)
        width = math.ceil(longest(device) / case.page)
        self.table = torch.randperm(SEQUENCES * width).view(SEQUENCES, width)
        slots = (self.table[..., None] * case.page + torch.arange(case.page)).flatten(1)
        self.slots = [row[:length] for row, length in zip(slots, self.lengths)]
        query = torch.randn(sum(self.counts), case.heads, case.sizes[0]).to(case.dtype)
        caches, keys, values = self._paged() if case.form == "paged" else self._latent()
        self.sequences = list(zip(query.split(self.counts), keys, values))
        index = self._indices() if case.form == "sparse" else self._page_table()
        self.arguments = [self._shaped(query.to(device)), *caches, index]

    def run(self, **settings):
        settings = fg.Settings(portable=self.case.portable, **settings)
        function = getattr(fg, f"{self.case.form}_attention")
        return function(*self.arguments, **self.keywords, return_lse=True, settings=settings)

    def check(self, results):
        # A GPU rounds the keys of 656 bytes to BF16 once it has scaled them.
        tolerance = 2e-2 if self.case.storage == "656" else 2e-3
        assert_accurate(results, self.sequences, tolerance, **self.options)

    def _ints(self, values):
        dtype = torch.int64 if "int64" in self.layout else torch.int32
        return torch.as_tensor(values).to(self.device, dtype)

    def _cache(self, size, scale_name, scale):
        """[pages, page size, key heads, size], and the numbers of each sequence."""
        case, used = self.case, torch.cat(self.slots)
        rows, numbers = stored(torch.randn(len(used), case.key_heads, size), case, scale)
        if case.storage == "fp8":
            self.keywords[scale_name] = scale
        rows_of_bytes = rows.view(torch.uint8).to(self.device)
        shape = self.first_page + self.table.numel(), case.page, *rows_of_bytes.shape[1:]
        # Set bits are NaN in every type.
        cache = rows_of_bytes.new_full(shape, 0xFF)
        slots = cache[self.first_page :].flatten(0, 1)
        slots[used] = rows_of_bytes
        if window := self.options.get("window"):
            for own, queries in zip(self.slots, self.counts):
                slots[own[: max(0, len(own) - queries + 1 - window)]] = 0xFF
        return cache.view(rows.dtype), numbers.split(self.lengths)

    def _paged(self):
        key_cache, keys = self._cache(self.case.sizes[0], "key_scale", 2**-5)
        value_cache, values = self._cache(self.case.sizes[1], "value_scale", 2**-3)
        caches = [x.view(torch.uint8) for x in (key_cache, value_cache)]
        if "HND" in self.layout:
            caches = [x.transpose(1, 2).contiguous() for x in caches]
            self.keywords["layout"] = "HND"
        if "stacked" in self.layout:
            caches = torch.stack(caches, 1).unbind(1)
        return [x.view(key_cache.dtype) for x in caches], keys, values

    def _latent(self):
        cache, keys = self._cache(LATENT + ROPE, "cache_scale", 2**-4)
        cache = cache if "head" in self.layout else cache[:, :, 0]
        cache = cache.flatten(0, 1) if "flat" in self.layout else cache
        if "apart" in self.layout:
            cache, self.keywords["cache_rope"] = (x.contiguous() for x in cache.split(LATENT, -1))
        return [cache], keys, [x[..., :LATENT] for x in keys]

    def _shaped(self, query):
        if self.case.tokens is None:
            self.keywords["query_offsets"] = self._ints([0, *accumulate(self.counts)])
        elif self.case.tokens > 1:
            query = query.unflatten(0, (SEQUENCES, -1))
        if "apart" in self.layout:
            query, self.keywords["query_rope"] = (x.contiguous() for x in query.split(LATENT, -1))
        return query

    def _page_table(self):
        page, table = self.case.page, self.table + self.first_page
        listed = [math.ceil(length / page) for length in self.lengths]
        is_listed = torch.arange(table.shape[1]) < torch.tensor(listed)[:, None]
        if "csr" not in self.layout:
            return fg.PageTable(self._ints(table.where(is_listed, -1)), self._ints(self.lengths))
        pages = torch.cat([table[is_listed], table[~is_listed]])
        last = self._ints([(length - 1) % page + 1 for length in self.lengths])
        offsets = self._ints([0, *accumulate(listed)])
        return fg.PageTable.csr(offsets, self._ints(pages), last if page > 1 else None)

    def _indices(self):
        """With counts, the rest of a row names a slot of NaN. Without, gaps lie anywhere in it."""
        first, width = self.first_page * self.case.page, longest(self.device)
        unused = self.table[self.lengths.index(0), 0].item() * self.case.page + first
        has_counts = "counts" in self.layout
        indices = torch.full((SEQUENCES, width), unused if has_counts else -1)
        if has_counts:
            self.keywords["counts"] = self._ints(self.lengths)
        else:
            indices[:, ::3] = first + self.table.numel() * self.case.page
        for row, slots in zip(indices, self.slots):
            places = torch.arange(width) if has_counts else torch.randperm(width)
            row[places[: len(slots)]] = slots + first
        return self._ints(indices)
