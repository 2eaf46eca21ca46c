"""MXFP8 queries and keys, as vLLM sends them on Blackwell."""

import pytest
import torch

import ferrogemm
from ferrogemm import deep_gemm
from oracle import E4M3, assert_rounds_to, integers

HEADS, SIZE, PAGE = 32, 128, 64


def mxfp8(*shape, sign):
    """Values, their words, and the numbers. A row's blocks lie up to 2^50 apart."""
    exponents = sign * torch.tensor([0, 30, -20, 7]) + torch.randint(2, (*shape, 4))
    values = integers(*shape, SIZE, dtype=E4M3)
    numbers = values.double() * 2.0 ** exponents.repeat_interleave(32, -1).double()
    return values, (exponents + 127).to(torch.uint8).view(torch.int32)[..., 0], numbers


def scores(q, weights, keys):
    return torch.einsum("shn,sh->sn", (q @ keys.T).relu(), weights.double())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ranged(device, dtype):
    (*q, q_numbers), (*kv, k_numbers) = mxfp8(3, HEADS, sign=1), mxfp8(300, sign=-1)
    weights, spans = integers(3, HEADS, dtype=dtype), [(0, 280), (20, 300), (7, 8)]
    expected = scores(q_numbers, weights, k_numbers)
    starts, ends = torch.tensor(spans, dtype=torch.int32, device=device).T
    q, kv, weights = [t.to(device) for t in q], [t.to(device) for t in kv], weights.to(device)
    relative = deep_gemm.fp8_fp4_mqa_logits(q, kv, weights, starts, ends, 280, dtype)
    absolute = ferrogemm.indexer_logits(q, weights.float(), ferrogemm.RangedKeys(*kv, starts, ends))
    assert relative.dtype == dtype
    for row, (start, end) in enumerate(spans):
        assert_rounds_to(relative[row, : end - start], expected[row, start:end])
        assert_rounds_to(absolute[row, start:end], expected[row, start:end])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_paged(device, dtype):
    (*q, q_numbers), (*kv, k_numbers) = mxfp8(3, 1, HEADS, sign=1), mxfp8(4, PAGE, sign=-1)
    parts = [part.contiguous().view(torch.uint8).flatten(1) for part in kv]
    cache = torch.cat(parts, 1).view(4, PAGE, 1, SIZE + 4).to(device)
    weights, pages, lengths = (
        integers(3, HEADS, dtype=dtype),
        [[2, 0], [2, 0], [3, 1]],
        [99, 100, 5],
    )
    table, lens, ids = (
        torch.tensor(rows, dtype=torch.int32, device=device) for rows in (pages, lengths, [0, 0, 1])
    )
    inputs = [t.to(device) for t in q], cache, weights.to(device), lens[:, None], table
    logits = deep_gemm.fp8_fp4_paged_mqa_logits(*inputs, None, 128, logits_dtype=dtype, indices=ids)
    for row, length in enumerate(lengths):
        keys = k_numbers[pages[row]].flatten(0, 1)[:length]
        assert_rounds_to(logits[row, :length], scores(q_numbers[row], weights[row, None], keys)[0])
