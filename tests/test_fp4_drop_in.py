"""FP4, blocks of 32 and packed scales through `ferrogemm.deep_gemm`."""

import pytest
import torch

import ferrogemm
from ferrogemm import deep_gemm
from oracle import E4M3, assert_rounds_to, assert_same_bits, integers, quantized

M, N, K = 10, 72, 640
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def pack_pairs(codes):
    return (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8).view(torch.int8)


def operand(kind, shape, block, device, packs_scales=False):
    """The pair, and the numbers that it stands for."""
    *groups, rows, k = shape
    codes = torch.randint(16, shape)
    values = pack_pairs(codes) if kind == "fp4" else integers(*shape, dtype=E4M3)
    scales = 2.0 ** torch.randint(-2, 2, (*groups, -(-rows // block[0]), -(-k // block[1])))
    spread = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :rows, :k]
    numbers = (FP4[codes] if kind == "fp4" else values.float()).double() * spread
    scales = scales.to(device)
    if packs_scales:
        scales = deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales)
    return (values.to(device), scales), numbers


@pytest.mark.parametrize(
    ("kinds", "blocks", "packs_scales", "recipes"),
    [
        (("fp8", "fp4"), ((1, 128), (1, 32)), False, {"recipe_a": (1, 128), "recipe_b": (1, 32)}),
        (("fp8", "fp4"), ((1, 128), (1, 32)), True, {"recipe_a": (1, 128), "recipe_b": (1, 32)}),
        (("fp4", "fp4"), ((1, 32), (1, 32)), True, {"recipe": (1, 1, 32)}),
        (("fp8", "fp8"), ((1, 32), (32, 32)), False, {"recipe": (1, 32, 32)}),
        (("fp8", "fp8"), ((1, 128), (1, 128)), True, {}),
    ],
)
@pytest.mark.parametrize("k", [K, 96])
def test_dense(device, kinds, blocks, packs_scales, recipes, k):
    a, a_numbers = operand(kinds[0], (M, k), blocks[0], device, packs_scales)
    b, b_numbers = operand(kinds[1], (N, k), blocks[1], device, packs_scales)
    d = integers(M, N, dtype=torch.float32, device=device)
    expected = a_numbers @ b_numbers.T + d.cpu()
    deep_gemm.fp8_fp4_gemm_nt(a, b, d, d, **recipes)
    assert_rounds_to(d, expected)


def test_weights_packed_along_n(device):
    a, a_numbers = operand("fp8", (M, K), (1, 128), device)
    (values, scales), b_numbers = operand("fp4", (N, K), (1, 32), device)
    along_n = deep_gemm.transpose_packed_fp4(values)
    assert along_n.shape == (K, N // 2)
    for call, b in [
        (deep_gemm.fp8_fp4_gemm_nn, (along_n, scales.T)),
        (deep_gemm.fp8_fp4_gemm_nn, (values.T, scales.T)),
        (deep_gemm.fp8_fp4_gemm_nt, (along_n.T, scales)),
    ]:
        d = integers(M, N, device=device)
        call(a, b, d, recipe_a=(1, 128), recipe_b=(1, 32))
        assert_rounds_to(d, a_numbers @ b_numbers.T)


def test_groups(device):
    recipes = {"recipe_a": (1, 128), "recipe_b": (1, 32)}
    (values, scales), b_numbers = operand("fp4", (3, N, K), (1, 32), device)
    b = values, deep_gemm.transform_sf_into_required_layout(scales, N, K, (1, 32), 3)
    a, a_numbers = operand("fp8", (M, K), (1, 128), device, packs_scales=True)
    labels = torch.tensor([2] * 4 + [0] * 6, dtype=torch.int32)
    d = integers(M, N, device=device)
    deep_gemm.m_grouped_fp8_fp4_gemm_nt_contiguous(a, b, d, labels.to(device), **recipes)
    assert_rounds_to(d, torch.einsum("mk,mnk->mn", a_numbers, b_numbers[labels]))

    a, a_numbers = operand("fp8", (3, M, K), (1, 128), device)
    counts = torch.tensor([M, 0, 3], dtype=torch.int32)
    d = torch.zeros(3, M, N, dtype=torch.bfloat16, device=device)
    deep_gemm.m_grouped_fp8_fp4_gemm_nt_masked(a, b, d, counts.to(device), 4, **recipes)
    assert_rounds_to(d, a_numbers @ b_numbers.mT * (torch.arange(M) < counts[:, None])[..., None])


def test_names_for_two_fp4_operands(device):
    a, a_numbers = operand("fp4", (2, M, K), (1, 32), device, packs_scales=True)
    b, b_numbers = operand("fp4", (2, N, K), (1, 32), device, packs_scales=True)
    expected, options = a_numbers @ b_numbers.mT, {"recipe": (1, 1, 32)}
    last_a, last_b = ((values[1], scales[1]) for values, scales in (a, b))
    counts, labels = (torch.full((n,), x, device=device).int() for n, x in ((2, M), (M, 1)))
    d = integers(4, M, N, device=device)
    deep_gemm.m_grouped_fp4_gemm_nt_masked(a, b, d[:2], counts, M, **options)
    deep_gemm.m_grouped_fp4_gemm_nt_contiguous(last_a, b, d[2], labels, **options)
    deep_gemm.fp4_gemm_nt(last_a, last_b, d[3], **options)
    assert_rounds_to(d, expected[[0, 1, 1, 1]])


@pytest.mark.parametrize(("kind", "gran_k"), [("fp8", 128), ("fp8", 32), ("fp4", 32)])
@pytest.mark.parametrize("k", [K, 96])
def test_einsum_and_skipped_middles(device, kind, gran_k, k):
    recipe = (1, 1, gran_k)
    a, a_numbers = operand("fp8", (3, M, k), recipe[1:], device, packs_scales=True)
    b, b_numbers = operand(kind, (3, N, k), recipe[1:], device, packs_scales=True)
    expected = a_numbers @ b_numbers.mT
    d = integers(M, 3, N, device=device)
    deep_gemm.fp8_einsum("bhr,hdr->bhd", [part.transpose(0, 1) for part in a], b, d, recipe=recipe)
    assert_rounds_to(d, expected.transpose(0, 1))

    d = torch.zeros(M, 2, 40, device=device)
    firsts = [(values[0], scales[0]) for values, scales in (a, b)]
    deep_gemm.fp8_gemm_nt_skip_head_mid(*firsts, d.view(M, -1), (30, 4, 6), recipe)
    left, right = expected[0].view(M, 2, -1).split([30, 6], 2)
    assert_rounds_to(d, torch.cat([left, left.new_zeros(M, 2, 4), right], 2))


@pytest.mark.parametrize("gran_k", [32, 128])
@pytest.mark.parametrize("packed", [False, True])
def test_fp4_casts(device, gran_k, packed):
    codes = torch.randint(16, (5, 160))
    codes[:, ::32] = 7
    x = (FP4[codes] * 2.0 ** torch.arange(5)[:, None]).bfloat16().to(device)
    values, scales = deep_gemm.per_token_cast_to_fp4(x, True, gran_k, packed)
    assert_same_bits(values, pack_pairs(codes.where(codes != 8, 0)))
    assert scales.shape == (5, -(-160 // (gran_k * (4 if packed else 1))))
    assert torch.equal(deep_gemm.cast_back_from_fp4(values, scales, gran_k, packed), x.float())
    for wrong in (None, scales[:4]):
        with pytest.raises(ferrogemm.InvalidArgumentError, match=r"^sf:"):
            deep_gemm.cast_back_from_fp4(values, wrong, gran_k, packed)


@pytest.mark.parametrize(
    ("name", "block"), [("token", (1, 32)), ("channel", (32, 1)), ("block", (32, 32))]
)
def test_fp8_casts_in_blocks_of_32(device, name, block):
    x = torch.randn(70, 100).bfloat16()
    result = getattr(deep_gemm, f"per_{name}_cast_to_fp8")(x.to(device), False, 32)
    for actual, expected in zip(result, quantized(x, block)):
        assert_same_bits(actual, expected)


def test_a_packed_fp8_cast_fills_its_last_word_with_ones(device):
    x = torch.randn(3, 64).bfloat16()
    words = deep_gemm.per_token_cast_to_fp8(x.to(device), True, 32, use_packed_ue8m0=True)[1]
    expected = torch.cat([quantized(x, (1, 32), power_of_two=True)[1], torch.ones(3, 2)], 1)
    assert_same_bits(deep_gemm.unpack_ue8m0_from_int(words), expected)


def _indexer_rows(shape, device):
    """Packed values, a word of scales for each row, and the numbers."""
    (values, scales), numbers = operand("fp4", shape, (1, 32), "cpu")
    padded = torch.nn.functional.pad(scales, (0, 4 - scales.shape[-1]), value=2.0**40)
    return values.to(device), deep_gemm.pack_ue8m0_to_int(padded)[..., 0].to(device), numbers


def _logits(q, weights, keys):
    return torch.einsum("sh,shn->sn", weights.cpu().double(), (q @ keys.T).relu())


@pytest.mark.parametrize("size", [64, 128])
def test_logits(device, size):
    heads, page, pages = 16, 32, 5
    *q, q_numbers = _indexer_rows((2, heads, size), device)
    values, words, keys = _indexer_rows((pages * page, size), device)
    weights = integers(2, heads, dtype=torch.float32, device=device)
    expected = _logits(q_numbers, weights, keys)
    starts, ends = torch.tensor([[0, 40], [160, 99]], dtype=torch.int32, device=device)
    found = deep_gemm.fp8_fp4_mqa_logits(q, (values, words), weights, starts, ends).cpu().double()
    tolerance = {"rtol": 0, "atol": 1e-3 * expected.abs().max()}
    torch.testing.assert_close(found[0], expected[0], **tolerance)
    torch.testing.assert_close(found[1, 40:99], expected[1, 40:99], **tolerance)

    halves = [half.view(torch.uint8).reshape(pages, -1) for half in (values, words.contiguous())]
    cache = torch.cat(halves, 1).view(pages, page, 1, size // 2 + 4)
    table = torch.tensor([[3, 0], [4, 3]], dtype=torch.int32, device=device)
    lengths = torch.tensor([[64], [37]], dtype=torch.int32, device=device)
    steps = [part[:, None] for part in q]
    found = deep_gemm.fp8_fp4_paged_mqa_logits(steps, cache, weights, lengths, table, None, 64)
    for row, length in enumerate([64, 37]):
        stored = (table[row, :, None].cpu() * page + torch.arange(page)).flatten()[:length]
        actual = found[row, :length].cpu().double()
        torch.testing.assert_close(actual, expected[row, stored], **tolerance)

    steps[0] = steps[0].view(torch.uint8)
    best = ferrogemm.indexer_topk(steps, weights, ferrogemm.PagedKeys(cache, table, lengths), 1)
    assert best[0, 0] == found[0].argmax()


def test_mistakes():
    (a, _), (b, _) = operand("fp8", (M, K), (1, 128), "cpu"), operand("fp4", (N, K), (1, 32), "cpu")
    d, gemm = integers(M, N), deep_gemm.fp8_fp4_gemm_nt
    for message, call in [
        (r"b's scales: expected shape \[1, 5\]", lambda: gemm(a, b, d)),
        (
            r"b: expected shape \[N, 320\]",
            lambda: gemm(a, (b[0][:, 1:], b[1]), d, None, None, (1, 128), (1, 32)),
        ),
        ("a: expected an even number of rows", lambda: deep_gemm.transpose_packed_fp4(b[0][1:])),
        ("a: expected a matrix of int8", lambda: deep_gemm.transpose_packed_fp4(d)),
        ("x: expected an even", lambda: deep_gemm.per_token_cast_to_fp4(d[:, 1:], True)),
        ("gran_k: expected 1 to", lambda: deep_gemm.per_token_cast_to_fp8(d, True, 0)),
    ]:
        with pytest.raises(ferrogemm.InvalidArgumentError, match=f"^{message}"):
            call()


@pytest.mark.parametrize(("n", "k"), [(1, 64), (2, 64), (8, 2), (2, 2), (1, 2)])
def test_an_axis_of_one(device, n, k):
    a, a_numbers = operand("fp8", (M, k), (1, 128), device)
    (values, scales), b_numbers = operand("fp4", (n, k), (1, 32), device)
    stored = [values.T, values.T.flatten().view(k // 2, n)] if 1 in values.shape else [values.T]
    if n % 2 == 0:
        stored.append(deep_gemm.transpose_packed_fp4(values))
    for b in stored:
        for call, pair in [
            (deep_gemm.fp8_fp4_gemm_nn, (b, scales.T)),
            (deep_gemm.fp8_fp4_gemm_nt, (b.T, scales)),
        ]:
            d = torch.empty(M, n, device=device)
            call(a, pair, d, recipe_a=(1, 128), recipe_b=(1, 32))
            assert_rounds_to(d, a_numbers @ b_numbers.T)
