"""The forms in which vLLM, SGLang and transformers make their calls."""

import pytest
import torch

from calls import HEAD_SIZE, HEADS, PAGE, paged_cache
from ferrogemm import InvalidArgumentError, deep_gemm
from oracle import (
    BLOCK,
    E4M3,
    TOKEN,
    assert_rounds_to,
    column_major,
    exact,
    integers,
    operands,
    packed,
    product,
    run_python,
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
@pytest.mark.parametrize("capability", [9], indirect=True)
def test_linear_layer(device, capability, arrange, k, dtype):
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


@pytest.mark.parametrize("capability", [10, 12], indirect=True)
@pytest.mark.parametrize("recipe", [None, (1, 1, 128), (1, 128, 128)])
@pytest.mark.parametrize("k", [128, 640])
def test_linear_layer_on_blackwell(device, capability, recipe, k):
    (values, scales), (weights, weight_scales) = a, b = operands("fp8", 7, N, k, device)
    words = deep_gemm.transform_sf_into_required_layout(
        sf=weight_scales[None], mn=N, k=k, recipe=(1, 128, 128), num_groups=1, is_sfa=False
    ).squeeze(0)
    assert words.dtype == torch.int32
    # Warm-up sends FP32 scales with the packed weights, and serving sends packed ones.
    for given in (scales, deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales)):
        d = integers(7, N, device=device)
        deep_gemm.fp8_gemm_nt((values, given), (weights, words), d, recipe=recipe)
        assert_rounds_to(d, product(a, b))


@pytest.mark.parametrize("capability", [9, 10, 12], indirect=True)
@pytest.mark.parametrize("packs_tokens", [False, True], ids=["sglang", "vllm"])
def test_output_projection_of_deepseek_v4(device, capability, packs_tokens):
    a, b = stacked(2, 5, TOKEN, device), stacked(2, 256, BLOCK, device)
    weight_scales = deep_gemm.transform_sf_into_required_layout(
        b[1], mn=256, k=K, recipe=(1, 128, 128), num_groups=2, is_sfa=False
    )
    scales = packed(a[1]) if packs_tokens and capability > 9 else a[1]
    tokens = a[0].transpose(0, 1), column_major(scales).transpose(0, 1)
    d, recipe = integers(5, 2, 256, device=device), (1, 128 if capability == 9 else 1, 128)
    deep_gemm.fp8_einsum("bhr,hdr->bhd", tokens, (b[0], weight_scales), d, recipe=recipe)
    assert_rounds_to(d, product(a, b).transpose(0, 1))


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


@pytest.mark.parametrize("capability", [9, 10, 12], indirect=True)
@pytest.mark.parametrize("use_psum_layout", [False, True])
def test_experts_padded_to_the_probed_alignment(device, capability, use_psum_layout):
    counts = [3, 0, 130, 1]
    step = min(deep_gemm.get_theoretical_mk_alignment_for_contiguous_layout(sum(counts), 4), 128)
    m = deep_gemm.align(sum(counts) + 4 * (step - 1), step)
    assert m % 128 == 0
    a, b = scaled_integers(m, K, TOKEN, device), stacked(4, 128, BLOCK, device)
    scales = deep_gemm.transform_sf_into_required_layout(b[1], 128, K, (1, 128, 128), 4, False)
    labels, ends = torch.full((m,), -1, dtype=torch.int32), [0]
    for group, count in enumerate(counts):
        ends.append(deep_gemm.align(ends[-1], step) + count)
        labels[ends[-1] - count : ends[-1]] = group
    spoil(a, (labels < 0).to(device))
    d, layout = integers(m, 128, device=device), ends[1:] if use_psum_layout else labels.tolist()
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
        a, (b[0], scales), d, ints(layout, device), use_psum_layout=use_psum_layout
    )
    for group in range(4):
        assert_rounds_to(d.cpu()[labels == group], exact(a)[labels == group] @ exact(b)[group].T)


def test_warm_up_labels_come_in_any_order(device):
    a, b = scaled_integers(384, K, TOKEN, device), stacked(3, 128, BLOCK, device)
    d, order = integers(384, 128, device=device), [2, 0, 2]
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, d, ints(order, device).repeat_interleave(128))
    assert_rounds_to(d.view(3, 128, -1), exact(a).view(3, 128, -1) @ exact(b)[order].mT)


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


F32, BF16, META = torch.float32, torch.bfloat16, "the metadata"


@pytest.mark.parametrize(
    ("name", "options", "keywords", "weight_type", "dtype"),
    [
        ("fp8_fp4_mqa_logits", (False, 40, F32), {}, F32, F32),
        ("fp8_fp4_mqa_logits", (False, 40), {}, BF16, F32),
        ("fp8_fp4_mqa_logits", (False, 40), {"logits_dtype": BF16}, F32, BF16),
        ("fp8_fp4_mqa_logits", (40, F32, None), {}, F32, F32),
        ("fp8_fp4_mqa_logits", (40, BF16, META), {}, BF16, BF16),
        ("fp8_fp4_mqa_logits", (40,), {"logits_dtype": F32}, BF16, F32),
        ("fp8_fp4_mqa_logits", (40,), {}, F32, F32),
        ("fp8_fp4_mqa_logits", (40,), {}, BF16, BF16),
        ("fp8_fp4_mqa_logits", (40, META), {}, BF16, BF16),
        ("fp8_fp4_mqa_logits", (40, None), {}, BF16, BF16),
        ("fp8_fp4_mqa_logits", (), {"max_seqlen_k": 40}, BF16, BF16),
        ("fp8_fp4_mqa_logits_legacy", (False, 40, BF16, META), {}, BF16, BF16),
        ("fp8_mqa_logits", (), {"clean_logits": False, "max_seqlen_k": 40}, BF16, F32),
    ],
)
def test_ranged_logits_start_at_each_row(device, name, options, keywords, weight_type, dtype):
    q = integers(2, HEADS, HEAD_SIZE, dtype=E4M3, device=device)
    weights = integers(2, HEADS, dtype=weight_type, device=device)
    kv = integers(99, HEAD_SIZE, dtype=E4M3, device=device), torch.ones(99, device=device)
    bounds = ints([0, 59], device), ints([40, 99], device)
    metadata = deep_gemm.get_mqa_logits_metadata(*bounds, 99, HEADS)
    assert (metadata.dtype, metadata.device) == (torch.int32, q.device)
    options = [metadata if option is META else option for option in options]
    logits = getattr(deep_gemm, name)((q, None), kv, weights, *bounds, *options, **keywords)
    assert (logits.dtype, logits.shape) == (dtype, (2, 40))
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


@pytest.mark.parametrize(
    ("options", "keyword", "dtype"),
    [((), "indices", BF16), ((), None, BF16), ((F32,), "indices", F32), ((False,), "indices", F32)],
)
def test_paged_logits_of_ragged_rows_with_bf16_weights(device, options, keyword, dtype):
    q = integers(3, 1, HEADS, HEAD_SIZE, dtype=E4M3, device=device)
    weights, (cache, keys) = integers(3, HEADS, device=device), paged_cache(2, device)
    pages, counts, indices = [1, 1, 0], [40, 41, 7], ints([0, 0, 1], device)
    lengths, table = ints(counts, device)[:, None], ints(pages, device)[:, None]
    metadata = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE, 132, indices=indices)
    options, keywords = (options, {keyword: indices}) if keyword else ((indices,), {})
    logits = deep_gemm.fp8_fp4_paged_mqa_logits(
        (q, None), cache, weights, lengths, table, metadata, PAGE, *options, **keywords
    )
    assert logits.dtype == dtype
    arguments = (q, None), cache, weights, lengths, table, metadata, PAGE
    assert deep_gemm.fp8_fp4_paged_mqa_logits(*arguments, indices=None).dtype == F32
    for row, (page, count) in enumerate(zip(pages, counts)):
        assert_rounds_to(logits[row, :count], scores(q[row, 0], weights[row], keys[page, :count]))


def test_metadata_names_the_wrong_argument():
    bounds = ints([0, 1], "cpu")
    for name, arguments in [
        ("cu_seq_len_k_start", (bounds.float(), bounds, 9, HEADS)),
        ("cu_seq_len_k_end", (bounds, bounds[:1], 9, HEADS)),
        ("num_kv_tokens", (bounds, bounds, -1, HEADS)),
        ("num_heads", (bounds, bounds, 9, None)),
    ]:
        with pytest.raises(InvalidArgumentError, match=f"^{name}: expected"):
            deep_gemm.get_mqa_logits_metadata_legacy(*arguments)


@pytest.mark.parametrize(
    "name",
    [
        "bf16_mega_gate",
        "epilogue",
        "fp8_fp4_mega_moe",
        "fp8_fp4_paged_sparse_mqa_logits",
        "fp8_fp4_sparse_mqa_logits",
        "fp8_mega_moe",
        "localize",
        "mega_mhc",
    ],
)
def test_probes_for_what_we_lack_find_nothing(name):
    assert not hasattr(deep_gemm, name)


def test_without_their_switches_the_plugins_import_no_engine():
    code = """
        import importlib.metadata, sys

        points = importlib.metadata.distribution("ferrogemm").entry_points
        plugins = [point for point in points if "plugins" in point.group]
        for plugin in plugins:
            plugin.load()()
        print(len(plugins), *{"vllm", "sglang", "torch"} & set(sys.modules))
    """
    assert run_python("-c", code, VLLM_USE_FERROGEMM="0").split() == ["2"]
