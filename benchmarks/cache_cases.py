"""Inputs for attention over caches, with our call and those of the installed peers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import ferrogemm

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
HEAD, LATENT, JOINED, PAGE, TOP_K = 128, 512, 576, 64, 2048
MLA_SCALE = 192**-0.5
WORKSPACE_BYTES = 256 << 20
# It takes one copy of the caches.
Call = Callable[[Sequence[Tensor]], Tensor]


class Contest(NamedTuple):
    caches: list[Tensor]
    ours: Callable[[Sequence[Tensor], ferrogemm.Settings], Tensor]
    peers: Iterator[tuple[str, Call]]
    # The last token's results, in FP32.
    expected: Tensor
    bytes: int
    flops: int


def _draw(device: str, *shape: int, dtype: torch.dtype = BF16) -> Tensor:
    return torch.randn(shape, dtype=BF16, device=device).to(dtype)


def _ints(values: Any, device: str) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def _has(peer: str, device: str) -> bool:
    return device != "cpu" and find_spec(peer) is not None


def _attend(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    grouped = query.float().view(keys.shape[1], -1, keys.shape[2])
    weights = (grouped @ keys.float().permute(1, 2, 0) * scale).softmax(-1)
    return (weights @ values.float().transpose(0, 1)).flatten(0, 1)


def _scattered(lengths: list[int], page: int, device: str) -> tuple[Tensor, Tensor, list[int]]:
    """Pages in random order: as a dense table, as one list, and each sequence's start in it."""
    counts = [-(-length // page) for length in lengths]
    listed = torch.randperm(sum(counts), dtype=torch.int32, device=device)
    table = torch.nn.utils.rnn.pad_sequence(list(listed.split(counts)), batch_first=True)
    return table, listed, [0, *itertools.accumulate(counts)]


def _rows(cache: Tensor, pages: Tensor, length: int) -> Tensor:
    return cache.view(torch.uint8)[pages.long()].view(cache.dtype).flatten(0, 1)[:length]


def gqa_decode(
    heads: int, key_heads: int, lengths: list[int], dtype: torch.dtype, page: int, device: str
) -> Contest:
    table, listed, starts = _scattered(lengths, page, device)
    caches = [_draw(device, len(listed), page, key_heads, HEAD, dtype=dtype) for _ in range(2)]
    query, sizes = _draw(device, len(lengths), heads, HEAD), _ints(lengths, device)
    pages, out = ferrogemm.PageTable(table, sizes), torch.empty_like(query)

    def ours(caches: Sequence[Tensor], settings: ferrogemm.Settings) -> Tensor:
        return ferrogemm.paged_attention(query, *caches, pages, out=out, settings=settings)

    def peers() -> Iterator[tuple[str, Call]]:
        if not _has("flashinfer", device):
            return
        import flashinfer

        spaces = torch.zeros(2, WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        if dtype == BF16:
            fa2 = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
                spaces[0], "NHD", use_tensor_cores=True, backend="fa2"
            )
            last = _ints([(length - 1) % page + 1 for length in lengths], device)
            shape = heads, key_heads, HEAD, page
            fa2.plan(
                _ints(starts, device), listed, last, *shape, q_data_type=BF16, kv_data_type=BF16
            )
            yield "fa2", lambda caches: fa2.run(query, tuple(caches), out=out)
        if page == PAGE:
            fixed = spaces[1], table, sizes.view(torch.uint32), max(lengths)
            xqa = flashinfer.decode.xqa_batch_decode_with_kv_cache
            options = {"bmm1_scale": HEAD**-0.5, "out": out, "kv_layout": "NHD"}
            yield "xqa", lambda caches: xqa(query, tuple(caches), *fixed, **options)

    keys, values = (_rows(cache, listed[starts[-2] :], lengths[-1]) for cache in caches)
    read = 2 * sum(lengths) * key_heads * HEAD * dtype.itemsize
    expected = _attend(query[-1], keys, values, HEAD**-0.5)
    return Contest(caches, ours, peers(), expected, read, 4 * sum(lengths) * heads * HEAD)


def mla_decode(
    heads: int, tokens: int, lengths: list[int], dtype: torch.dtype, device: str
) -> Contest:
    table, listed, starts = _scattered(lengths, PAGE, device)
    cache, sizes = _draw(device, len(listed), PAGE, JOINED, dtype=dtype), _ints(lengths, device)
    # FlashMLA takes an FP8 cache only with FP8 queries. Ours are the same numbers in BF16.
    narrow = _draw(device, len(lengths), tokens, heads, JOINED, dtype=dtype)
    query, pages = narrow.to(BF16), ferrogemm.PageTable(table, sizes)

    def ours(caches: Sequence[Tensor], settings: ferrogemm.Settings) -> Tensor:
        return ferrogemm.mla_attention(query, caches[0], pages, scale=MLA_SCALE, settings=settings)

    def peers() -> Iterator[tuple[str, Call]]:
        if _has("flash_mla", device):
            import flash_mla

            plan = flash_mla.get_mla_metadata()[0]
            options = {"softmax_scale": MLA_SCALE, "causal": tokens > 1, "use_legacy": True}
            if dtype == E4M3:
                plan.tile_scheduler_metadata, plan.num_splits = flash_mla.get_mla_decoding_metadata(
                    sizes, tokens * heads, 1, is_fp8_kvcache=True, use_legacy=True
                )
                one = torch.ones(1, device=device)
                options |= {"is_fp8_kvcache": True, "descale_q": one, "descale_k": one}
            run, fixed = flash_mla.flash_mla_with_kvcache, (table, sizes, LATENT, plan)
            yield (
                "flashmla",
                lambda caches: run(narrow, caches[0][:, :, None], *fixed, **options)[0],
            )
        if dtype == BF16 and _has("flashinfer", device):
            from flashinfer import mla

            space = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
            fa3 = mla.BatchMLAPagedAttentionWrapper(space, backend="fa3")
            offsets = _ints([tokens * index for index in range(len(lengths) + 1)], device)
            fa3.plan(
                metadata=mla.MLAPlanMetadata.csr(offsets, _ints(starts, device), listed, sizes),
                **{"num_heads": heads, "head_dim_ckv": LATENT, "head_dim_kpe": JOINED - LATENT},
                **{"page_size": PAGE, "causal": tokens > 1, "sm_scale": MLA_SCALE},
                **{"q_data_type": BF16, "kv_data_type": BF16},
            )
            rows = query.flatten(0, 1)
            out = rows.new_empty(len(rows), heads, LATENT)
            yield "flashinfer", lambda caches: fa3.run(query=rows, kv_cache=caches[0], out=out)

    keys = _rows(cache, listed[starts[-2] :], lengths[-1])[:, None]
    expected = _attend(query[-1, -1], keys, keys[..., :LATENT], MLA_SCALE)
    flops = 2 * sum(lengths) * tokens * heads * (JOINED + LATENT)
    return Contest([cache], ours, peers(), expected, sum(lengths) * JOINED * dtype.itemsize, flops)


def _chosen(rows: int, length: int, device: str) -> Tensor:
    return torch.rand(rows, length, device=device).topk(min(TOP_K, length // 4)).indices.int()


def _sparse(
    query: Tensor,
    cache: Tensor,
    indices: Tensor,
    last_keys: Tensor,
    peers: Iterator[tuple[str, Call]],
    read: int,
) -> Contest:
    def ours(caches: Sequence[Tensor], settings: ferrogemm.Settings) -> Tensor:
        return ferrogemm.sparse_attention(
            query, caches[0], indices, scale=MLA_SCALE, settings=settings
        )

    expected = _attend(query[-1], last_keys[:, None], last_keys[:, None, :LATENT], MLA_SCALE)
    flops = 2 * indices.numel() * query.shape[1] * (JOINED + LATENT)
    return Contest([cache], ours, peers, expected, read, flops)


def sparse_decode(heads: int, batch: int, tokens: int, length: int, device: str) -> Contest:
    """Over the cache of 656 bytes a token."""
    slots = batch * length
    codes, rope = _draw(device, slots, LATENT, dtype=E4M3), _draw(device, slots, JOINED - LATENT)
    scales = torch.rand(slots, 4, device=device) + 0.5
    cache = torch.cat([part.view(torch.uint8) for part in (codes, scales, rope)], 1)
    firsts = torch.arange(batch, device=device).repeat_interleave(tokens)[:, None] * length
    indices = _chosen(batch * tokens, length, device) + firsts.int()
    query = _draw(device, batch * tokens, heads, JOINED)

    def peers() -> Iterator[tuple[str, Call]]:
        if _has("flash_mla", device):
            import flash_mla

            run, plan = flash_mla.flash_mla_with_kvcache, flash_mla.get_mla_metadata()[0]
            rows, picks = (each.unflatten(0, (batch, tokens)) for each in (query, indices))
            options = {"softmax_scale": MLA_SCALE, "is_fp8_kvcache": True, "use_legacy": True}
            fixed = None, None, LATENT, plan
            yield "flashmla", lambda caches: run(rows, *caches, *fixed, indices=picks, **options)[0]

    last = indices[-1].long()
    latent = codes.view(torch.uint8)[last].view(E4M3).float() * scales[last].repeat_interleave(
        128, 1
    )
    keys, read = torch.cat([latent, rope[last]], 1), batch * indices.shape[1] * cache.shape[1]
    return _sparse(query, cache.view(-1, PAGE, 1, cache.shape[1]), indices, keys, peers(), read)


def sparse_prefill(heads: int, tokens: int, length: int, device: str) -> Contest:
    cache, indices = _draw(device, length, 1, JOINED), _chosen(tokens, length, device)
    query = _draw(device, tokens, heads, JOINED)

    def peers() -> Iterator[tuple[str, Call]]:
        if _has("flash_mla", device):
            from flash_mla import flash_mla_sparse_fwd as run

            picks = indices[:, None]
            yield (
                "flashmla",
                lambda caches: run(query, *caches, picks, MLA_SCALE, use_legacy=True)[0],
            )

    keys = cache[indices[-1].long(), 0]
    return _sparse(query, cache, indices, keys, peers(), query.nbytes + cache.nbytes)


def paged_prefill(
    heads: int, key_heads: int, lengths: list[int], page: int, device: str
) -> Contest:
    """The peer is our own kernel for ragged batches."""
    table, listed, starts = _scattered(lengths, page, device)
    caches = [_draw(device, len(listed), page, key_heads, HEAD) for _ in range(2)]
    query = _draw(device, sum(lengths), heads, HEAD)
    offsets = _ints([0, *itertools.accumulate(lengths)], device)
    pages = ferrogemm.PageTable(table, _ints(lengths, device))
    packed = [
        torch.cat([_rows(cache, listed[at:], length) for at, length in zip(starts, lengths)])
        for cache in caches
    ]

    def ours(caches: Sequence[Tensor], settings: ferrogemm.Settings) -> Tensor:
        return ferrogemm.paged_attention(
            query, caches[0], caches[1], pages, query_offsets=offsets, settings=settings
        )

    def ragged(caches: Sequence[Tensor]) -> Tensor:
        both = {"query_offsets": offsets, "key_offsets": offsets}
        return ferrogemm.attention(query, *caches[2:], is_causal=True, enable_gqa=True, **both)

    expected = _attend(query[-1], *(each[-lengths[-1] :] for each in packed), HEAD**-0.5)
    flops = 2 * sum(length**2 for length in lengths) * heads * HEAD
    read = query.nbytes + 2 * caches[0].nbytes
    return Contest(caches + packed, ours, iter([("ragged", ragged)]), expected, read, flops)


def one_query(heads: int, key_heads: int, length: int, device: str) -> Contest:
    """`ferrogemm.attention` on plain tensors."""
    query = _draw(device, 1, heads, 1, HEAD)
    caches = [_draw(device, 1, key_heads, length, HEAD) for _ in range(2)]

    def ours(caches: Sequence[Tensor], settings: ferrogemm.Settings) -> Tensor:
        return ferrogemm.attention(query, *caches, enable_gqa=True, settings=settings)

    def cudnn(caches: Sequence[Tensor]) -> Tensor:
        with sdpa_kernel(SDPBackend.MATH if device == "cpu" else SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(query, *caches, enable_gqa=True)

    expected = _attend(query[0, :, 0], *(each[0].transpose(0, 1) for each in caches), HEAD**-0.5)
    read, flops = 2 * caches[0].nbytes, 4 * length * heads * HEAD
    return Contest(caches, ours, iter([("cudnn", cudnn)]), expected, read, flops)
