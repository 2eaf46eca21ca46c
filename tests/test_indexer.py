"""Indexer logits and their top k, under their own names and DeepGEMM's."""

import pytest
import torch

import ferrogemm
from ferrogemm import PagedKeys, PageTable, RangedKeys, deep_gemm
from oracle import E4M3, exact, integers

HEADS, SIZE, PAGE, KEYS = 32, 64, 32, 200


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def random_keys(count, device):
    scales = 2.0 ** torch.randint(-2, 3, (count,))
    return integers(count, SIZE, dtype=E4M3, device=device), scales.to(device)


def random_queries(*rows, device):
    q = integers(*rows, HEADS, SIZE, dtype=E4M3, device=device)
    return q, integers(q.shape[:-2].numel(), HEADS, dtype=torch.float32, device=device)


def ranged(device):
    starts, ends = int32([0, 0, 37, 150, 90], device), int32([1, 200, 120, 170, 90], device)
    return *random_queries(5, device=device), RangedKeys(*random_keys(KEYS, device), starts, ends)


def fused(values, scales):
    halves = [half.view(torch.uint8).view(len(scales) // PAGE, -1) for half in (values, scales)]
    return torch.cat(halves, 1).view(-1, PAGE, 1, SIZE + 4)


def paged(device, lengths=((99, 100), (0, 1), (127, 128))):
    table = torch.randperm(16, dtype=torch.int32)[: 4 * len(lengths)].view(-1, 4).to(device)
    keys = PagedKeys(fused(*random_keys(16 * PAGE, device)), table, int32(lengths, device))
    return *random_queries(*keys.lengths.shape, device=device), keys


def visible(keys, row):
    """The values and scales that a row sees, and where each is stored."""
    if isinstance(keys, RangedKeys):
        stored = torch.arange(keys.starts[row].item(), keys.ends[row].item())
        return exact(keys.values)[stored], exact(keys.scales)[stored], stored
    numbers = keys.block_table[row // keys.lengths.shape[1]].long().tolist()
    pages = torch.stack([keys.cache[number].cpu().flatten() for number in numbers])
    values = exact(pages[:, : PAGE * SIZE].reshape(-1, SIZE).view(E4M3))
    scales = exact(pages[:, PAGE * SIZE :].flatten().view(torch.float32))
    stored = (torch.tensor(numbers)[:, None] * PAGE + torch.arange(PAGE)).flatten()
    seen = slice(keys.lengths.flatten()[row].item())
    return values[seen], scales[seen], stored[seen]


def row_logits(q, weights, keys):
    for row, query in enumerate(exact(q).flatten(0, -3)):
        values, scales, stored = visible(keys, row)
        yield exact(weights)[row] @ (query @ values.T).relu() * scales, stored


def expected_logits(q, weights, keys, cols=None):
    """With `cols`, column 0 is each row's first key."""
    expected = torch.full((len(weights), cols or KEYS), -torch.inf, dtype=torch.float64)
    for row, (logits, stored) in enumerate(row_logits(q, weights, keys)):
        where = torch.arange(len(logits))[:cols] if cols else stored
        expected[row, where] = logits[: len(where)]
    return expected


def expected_topk(q, weights, keys, k, physical=False):
    expected = torch.full((len(weights), k), -1, dtype=torch.int32)
    for row, (logits, stored) in enumerate(row_logits(q, weights, keys)):
        best = logits.sort(descending=True, stable=True).indices[:k].sort().values
        expected[row, : len(best)] = stored[best] if physical else best
    return expected


def assert_logits(found, expected, dtype=torch.float32, cleaned=True):
    assert (found.dtype, found.shape) == (dtype, expected.shape)
    judged = ... if cleaned else expected.isfinite()
    assert torch.equal(found.cpu()[judged], expected.to(dtype)[judged])


def test_ranged_logits(device):
    inputs = ranged(device)
    assert_logits(ferrogemm.indexer_logits(*inputs), expected_logits(*inputs))
    relative = ferrogemm.indexer_logits(*inputs, max_keys=70, out_dtype=torch.bfloat16)
    assert_logits(relative, expected_logits(*inputs, 70), torch.bfloat16)


def test_paged_logits_into_the_callers_tensor(device):
    inputs = paged(device)
    expected = expected_logits(*inputs, 4 * PAGE)
    assert_logits(ferrogemm.indexer_logits(*inputs), expected)
    whole = torch.full((6, 150), 7.0, device=device)
    out = whole[:, 3:113]
    assert ferrogemm.indexer_logits(*inputs, fill=False, out=out) is out
    assert_logits(out, expected[:, :110].nan_to_num(neginf=7))
    assert whole[:, :3].eq(7).all()
    assert whole[:, 113:].eq(7).all()


@pytest.mark.parametrize("make", [ranged, paged])
@pytest.mark.parametrize("physical", [False, True])
def test_topk(device, make, physical):
    inputs = make(device)
    expected = expected_topk(*inputs, 48, physical)
    for budget in (None, 4 * KEYS):
        found = ferrogemm.indexer_topk(*inputs, 48, physical=physical, scratch_bytes=budget)
        assert found.dtype == torch.int32
        assert torch.equal(found.cpu(), expected)


@pytest.mark.parametrize("stride", [2**20, 2**20 + 4])
def test_pages_past_four_gib(device, stride):
    q, weights, keys = paged(device, [[128]])
    # Only the pages that are written take host memory.
    memory = torch.empty(4287 * stride, dtype=torch.uint8, device=device)
    cache = memory.as_strided((4287, PAGE, 1, SIZE + 4), (stride, SIZE + 4, SIZE + 4, 1))
    numbers = [4286, 2049, 0, 4097]
    for index, number in enumerate(numbers):
        cache[number] = keys.cache[index]
    inputs = q, weights, PagedKeys(cache, int32([numbers], device), keys.lengths)
    assert_logits(ferrogemm.indexer_logits(*inputs), expected_logits(*inputs, 128))


@pytest.mark.gpu
def test_a_graph_replays_with_new_lengths():
    q, weights, keys = paged("cuda")
    prefill = ranged("cuda")
    metadata = deep_gemm.get_paged_mqa_logits_metadata(keys.lengths, PAGE, deep_gemm.get_num_sms())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        decoded = deep_gemm.fp8_paged_mqa_logits(
            q, keys.cache, weights, keys.lengths, keys.block_table, metadata, 128, True
        )
        chosen = ferrogemm.indexer_topk(q, weights, keys, 16, physical=True)
        prefilled = ferrogemm.indexer_logits(*prefill)
    for _ in range(3):
        keys.lengths.random_(129)
        prefill[2].ends.random_(150, KEYS + 1)
        graph.replay()
        assert_logits(decoded, expected_logits(q, weights, keys, 128))
        assert torch.equal(chosen.cpu(), expected_topk(q, weights, keys, 16, physical=True))
        assert_logits(prefilled, expected_logits(*prefill))


@pytest.mark.parametrize(
    ("name", "args", "kwargs", "cols", "dtype", "cleaned"),
    [
        ("fp8_mqa_logits", (), {}, None, torch.float32, True),
        ("fp8_mqa_logits", (False, 90), {}, 90, torch.float32, False),
        ("fp8_mqa_logits", (), {"clean_logits": True, "max_seqlen_k": 9}, 9, torch.float32, True),
        ("fp8_mqa_logits", (1,), {}, None, torch.float32, True),
        ("fp8_fp4_mqa_logits", (1,), {"max_seqlen_k": 90}, 90, torch.float32, True),
        ("fp8_fp4_mqa_logits", (True, 0, torch.bfloat16), {}, None, torch.bfloat16, True),
        ("fp8_fp4_mqa_logits", (1, 90), {}, 90, torch.float32, True),
        ("fp8_fp4_mqa_logits", (90, torch.bfloat16, None), {}, 90, torch.bfloat16, False),
        ("fp8_fp4_mqa_logits", (1,), {"schedule_meta": None}, 1, torch.float32, False),
    ],
)
def test_deep_gemm_ranged_dialects(device, name, args, kwargs, cols, dtype, cleaned):
    q, weights, keys = inputs = ranged(device)
    queries = (q, None) if "fp4" in name else q
    found = getattr(deep_gemm, name)(queries, keys[:2], weights, *keys[2:], *args, **kwargs)
    assert_logits(found, expected_logits(*inputs, cols), dtype, cleaned)
    assert found.stride(0) % 256 == 0


def test_deep_gemm_counts_may_come_from_numpy():
    count = pytest.importorskip("numpy").int64
    q, weights, keys = inputs = ranged("cpu")
    found = deep_gemm.fp8_fp4_mqa_logits(q, keys[:2], weights, *keys[2:], count(90))
    assert_logits(found, expected_logits(*inputs, 90), cleaned=False)
    assert deep_gemm.get_paged_mqa_logits_metadata(keys.ends, count(64), count(8)).shape == (9, 2)
    deep_gemm.set_mk_alignment_for_contiguous_layout(count(128))
    assert type(deep_gemm.get_mk_alignment_for_contiguous_layout()) is int


@pytest.mark.parametrize("bounds", [("cu_seq_len_k_start", "cu_seq_len_k_end"), ("ks", "ke")])
def test_deep_gemm_keywords_and_lenient_inputs(device, bounds):
    q, weights, keys = inputs = ranged(device)
    kv = keys.values, keys.scales[:, None]
    named = dict(zip(bounds, keys[2:]))
    found = deep_gemm.fp8_mqa_logits(q=q, kv=kv, weights=weights.bfloat16(), **named)
    assert_logits(found, expected_logits(*inputs))


@pytest.mark.parametrize(
    ("name", "args", "dtype", "cleaned"),
    [
        ("fp8_paged_mqa_logits", (), torch.float32, False),
        ("fp8_paged_mqa_logits", (True, None), torch.float32, True),
        ("fp8_fp4_paged_mqa_logits", (True, torch.bfloat16, None), torch.bfloat16, True),
        ("fp8_fp4_paged_mqa_logits", (torch.bfloat16, None), torch.bfloat16, False),
    ],
)
def test_deep_gemm_paged_dialects(device, name, args, dtype, cleaned):
    q, weights, keys = inputs = paged(device)
    queries = (q, None) if "fp4" in name else q
    for lengths in (keys.lengths, keys.lengths[:, -1]):
        metadata = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE, 131)
        assert (metadata.shape, metadata.dtype) == ((132, 2), torch.int32)
        assert metadata.device == lengths.device
        found = getattr(deep_gemm, name)(
            queries, keys.cache, weights, lengths, keys.block_table, metadata, 333, *args
        )
        assert_logits(found, expected_logits(*inputs, 333), dtype, cleaned)


def test_deep_gemm_indices(device):
    q, weights, keys = paged(device, [[60], [61], [62], [9]])
    indices = int32([0, 0, 0, 1], device)
    keys = keys._replace(block_table=keys.block_table[indices.long()])
    metadata = deep_gemm.get_paged_mqa_logits_metadata(keys.lengths, PAGE, 8, indices=indices)
    found = deep_gemm.fp8_fp4_paged_mqa_logits(
        (q, None),
        keys.cache,
        weights,
        keys.lengths,
        keys.block_table,
        metadata,
        64,
        indices=indices,
    )
    assert_logits(found, expected_logits(q, weights, keys, 64), cleaned=False)


def test_mistakes_name_the_argument(device):
    q, weights, keys = inputs = ranged(device)
    steps, step_weights, (cache, table, lengths, _) = paged(device)
    logits, topk = ferrogemm.indexer_logits, ferrogemm.indexer_topk
    prefill, decode = deep_gemm.fp8_fp4_mqa_logits, deep_gemm.fp8_paged_mqa_logits
    good = q, keys[:2], weights, *keys[2:]
    out = torch.zeros(5, KEYS, device=device)
    mistakes = [
        ("keys", lambda: logits(q, weights, tuple(keys))),
        ("q", lambda: logits(q[0], weights, keys)),
        ("ends", lambda: logits(q, weights, keys._replace(ends=keys.ends.float()))),
        ("scales", lambda: logits(q, weights, keys._replace(scales=None))),
        ("max_keys", lambda: logits(*inputs, max_keys=-1)),
        ("max_keys", lambda: logits(*inputs, max_keys=9, out=out)),
        ("out", lambda: logits(q, out[:, :HEADS], keys, out=out)),
        ("k", lambda: topk(*inputs, 2**40)),
        ("k", lambda: topk(*inputs, 9, out=out.int())),
        ("scratch_bytes", lambda: topk(*inputs, 9, scratch_bytes=-1)),
        ("q's scales", lambda: prefill((q, q), *good[1:])),
        ("kv", lambda: prefill(q, keys.values, *good[2:])),
        ("kv's scales", lambda: prefill(q, (keys.values, keys.scales[1:]), *good[2:])),
        ("cu_seq_len_k_end", lambda: prefill(*good[:4], keys.ends[1:])),
        ("clean_logits", lambda: prefill(*good, True, clean_logits=True)),
        ("max_seqlen_k", lambda: prefill(*good, keys.ends.max())),
        ("logits_dtype", lambda: prefill(*good, logits_dtype=torch.int32)),
        ("kv_cache", lambda: decode(steps, cache[..., 4:], step_weights, lengths, table, None, 9)),
        ("context_lens", lambda: decode(steps, cache, step_weights, lengths.T, table, None, 9)),
        ("max_context_len", lambda: decode(steps, cache, step_weights, lengths, table, None, -9)),
        ("context_lens", lambda: deep_gemm.get_paged_mqa_logits_metadata([3], PAGE, 8)),
        ("num_sms", lambda: deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE, 0)),
        ("num_sms", lambda: deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE, 2**70)),
    ]
    if device == "cuda":
        mistakes.append(("starts", lambda: topk(q, weights, keys._replace(starts=out.cpu()), 9)))
    for name, call in mistakes:
        with pytest.raises(ferrogemm.Error, match=f"^{name}: "):
            call()
    assert not out.any()


def test_a_page_table_stands_for_the_block_table_and_lengths(device):
    q, weights, keys = paged(device, ((99, 100), (1, 2), (127, 128)))
    cache, table, lengths, _ = keys
    pages = torch.cat([table[0], table[1, :1], table[2]])
    csr = PageTable.csr(int32([0, 4, 5, 9], device), pages, int32([4, 2, 32], device))
    for page_table, cols in ((PageTable(table, lengths), 4 * PAGE), (csr, 9 * PAGE)):
        inputs = q, weights, PagedKeys(cache, page_table)
        assert_logits(ferrogemm.indexer_logits(*inputs), expected_logits(q, weights, keys, cols))
        chosen = ferrogemm.indexer_topk(*inputs, 16, physical=True)
        assert torch.equal(chosen.cpu(), expected_topk(q, weights, keys, 16, physical=True))
    for wrong in (PagedKeys(cache, csr, lengths), PagedKeys(cache, table)):
        with pytest.raises(ferrogemm.ArgumentTypeError, match=r"^lengths: "):
            ferrogemm.indexer_logits(q, weights, wrong)
