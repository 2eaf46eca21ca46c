"""The forms in which vLLM, SGLang and transformers make their calls."""

import pytest
import torch

from calls import HEAD_SIZE, HEADS, PAGE, paged_cache
from ferrogemm import deep_gemm
from oracle import (
    BLOCK,
    E4M3,
    TOKEN,
    assert_rounds_to,
    column_major,
    exact,
    integers,
    operands,
    product,
    scaled_integers,
)

N, K = 272, 384


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def stacked(groups, rows, block, device):
    """Groups of a whole number of blocks."""
    pair = scaled_integers(groups * rows, K, block, device)
    return tuple(part.view(groups, -1, part.shape[1]) for part in pair)


def spoil(pair, rows):
    pair[0].view(torch.uint8)[rows] = 0x7F
    pair[1][rows] = torch.nan


@pytest.mark.parametrize(
    "arrange", [torch.clone, column_major, deep_gemm.get_mn_major_tma_aligned_tensor]
)
@pytest.mark.parametrize(("k", "dtype"), [(K, torch.bfloat16), (K - 64, torch.float16)])
def test_linear_layer(device, arrange, k, dtype):
    (values, scales), (weights, weight_scales) = a, b = operands("fp8", 7, N, k, device)
    transformed = deep_gemm.transform_sf_into_required_layout(
        sf=weight_scales[None], mn=N, k=k, recipe=(1, 128, 128), num_groups=1, is_sfa=False
    )[0]
    assert transformed.stride() == weight_scales.stride()
    d = integers(7, N, dtype=dtype, device=device)
    deep_gemm.fp8_gemm_nt(
        (values, arrange(scales)), (weights, transformed), d, disable_ue8m0_cast=True
    )
    assert_rounds_to(d, product(a, b))


def test_blocks_without_a_kernel_let_callers_fall_back():
    (a, _), (b, _) = operands("fp8", 4, 64, 128, "cpu")
    with pytest.raises(NotImplementedError):
        deep_gemm.fp8_gemm_nt(
            (a, torch.ones(4, 2)), (b, torch.ones(1, 2)), integers(4, 64), recipe=(1, 64, 64)
        )


@pytest.mark.parametrize(
    ("capability", "expected"),
    [(None, 128), (8, 128), (9, 128), (10, 256), (12, 128)],
    indirect=["capability"],
)
def test_no_alignment_probe_leads_an_engine_below_128(capability, expected):
    theoretical = deep_gemm.utils.get_theoretical_mk_alignment_for_contiguous_layout
    # vLLM asks about all routed rows and the experts, and SGLang about one expert's rows.
    answers = {theoretical(), theoretical(None), theoretical(24 * 8, 128), theoretical(2)}
    answers |= {theoretical(expected_m=rows, num_groups=8) for rows in range(0, 4096, 7)}
    assert answers == {expected}
    assert deep_gemm.get_mk_alignment_for_contiguous_layout() == 128


@pytest.mark.parametrize("padding", ["minus one", "own id", "zero in the tail"])
def test_contiguous_padding(device, padding):
    m, spans = 300, {1: slice(0, 5), 2: slice(128, 258)}
    a, b = scaled_integers(m, K, TOKEN, device), stacked(3, 256, BLOCK, device)
    labels = ints([1] * 128 + [2] * (m - 128), device)
    for dead in (slice(5, 128), slice(258, m)):
        spoil(a, dead)
        if padding != "own id":
            labels[dead] = 0 if dead.stop == m and padding == "zero in the tail" else -1
    d = integers(m, 256, device=device)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, d, m_indices=labels)
    for group, rows in spans.items():
        assert_rounds_to(d[rows], exact(a)[rows] @ exact(b)[group].T)
    assert padding == "own id" or not d[5:128].any()


def test_prefix_sums_with_an_empty_group(device):
    a, b = scaled_integers(256, K, TOKEN, device), stacked(3, 256, BLOCK, device)
    spoil(a, slice(5, 128))
    d = integers(256, 256, device=device)
    deep_gemm.m_grouped_fp8_fp4_gemm_nt_contiguous(
        a, b, d, ints([5, 128, 131], device), use_psum_layout=True, expected_m_for_psum_layout=1
    )
    assert_rounds_to(d[:5], exact(a)[:5] @ exact(b)[0].T)
    assert_rounds_to(d[128:131], exact(a)[128:131] @ exact(b)[2].T)
    assert not d[5:128].any()


@pytest.mark.parametrize("counts", [[0, 0], [200, 3]])
def test_masked_counts_ignore_the_hint(device, counts):
    a, b = stacked(2, 200, TOKEN, device), stacked(2, 256, BLOCK, device)
    d = integers(2, 200, 256, device=device)
    expected = exact(d)
    deep_gemm.fp8_m_grouped_gemm_nt_masked(
        a, b, d, ints(counts, device), 1, disable_ue8m0_cast=True
    )
    for group, count in enumerate(counts):
        expected[group, :count] = product(a, b)[group, :count]
    assert_rounds_to(d, expected)


def test_k_groups_come_from_the_device(device):
    a, b = integers(K, 64, device=device), integers(K, N, device=device)
    d = torch.zeros(2, 64, N, device=device)
    deep_gemm.k_grouped_bf16_gemm_tn_contiguous(a, b, d, [K, 0], ints([128, 256], device), d)
    for group, part in enumerate((slice(128), slice(128, K))):
        assert_rounds_to(d[group], product(a[part].T, b[part].T))


def scores(q, weights, keys):
    return torch.einsum("hn,h->n", (exact(q) @ keys.T).relu(), exact(weights))


@pytest.mark.parametrize(
    "options", [(False, 40, torch.float32), (40, torch.float32, None)], ids=["2.6", "fork"]
)
def test_ranged_logits_start_at_each_row(device, options):
    q = integers(2, HEADS, HEAD_SIZE, dtype=E4M3, device=device)
    weights = integers(2, HEADS, dtype=torch.float32, device=device)
    kv = integers(99, HEAD_SIZE, dtype=E4M3, device=device), torch.ones(99, device=device)
    bounds = ints([0, 59], device), ints([40, 99], device)
    logits = deep_gemm.fp8_fp4_mqa_logits((q, None), kv, weights, *bounds, *options)
    for row, keys in enumerate((slice(40), slice(59, 99))):
        assert_rounds_to(logits[row], scores(q[row], weights[row], exact(kv[0])[keys]))


@pytest.mark.parametrize("next_n", [1, 3])
@pytest.mark.parametrize("per_query", [False, True])
def test_paged_logits_with_copied_metadata(device, next_n, per_query):
    q = integers(2, next_n, HEADS, HEAD_SIZE, dtype=E4M3, device=device)
    weights = integers(2 * next_n, HEADS, dtype=torch.float32, device=device)
    cache, keys = paged_cache(6, device)
    table = ints([[2, 9, 0, 9], [1, 9, 1, 9]], device)[:, ::2]
    seen = list(range(101 - next_n, 101))
    lengths = ints([seen, [0] * next_n] if per_query else [100, 0], device)
    stale = deep_gemm.get_paged_mqa_logits_metadata(lengths * 0, PAGE, deep_gemm.get_num_sms())
    assert (stale.dtype, stale.shape) == (torch.int32, (deep_gemm.get_num_sms() + 1, 2))
    logits = deep_gemm.fp8_paged_mqa_logits(
        q, cache[::2], weights, lengths, table, stale.clone(), 111, clean_logits=True
    )
    expected = torch.full((2 * next_n, 111), -torch.inf, dtype=torch.float64)
    for row, count in enumerate(seen):
        expected[row, :count] = scores(q[0, row], weights[row], keys[[4, 0]].flatten(0, 1)[:count])
    assert logits.stride(0) % 4 == 0
    assert_rounds_to(logits, expected)
