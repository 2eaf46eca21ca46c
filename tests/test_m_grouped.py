"""Products whose rows come in groups, through the native call and DeepGEMM's names."""

import pickle

import pytest
import torch

import ferrogemm
from ferrogemm import deep_gemm
from oracle import assert_rounds_to, column_major, each, exact, operands, transposed

N, K = 144, 256
UNTOUCHED = 7.0
# Groups of 70, 0 and 130 rows that start at multiples of 128, in a buffer with a dead tail.
ROWS, SPANS = 400, [(0, 70), (128, 128), (128, 258)]
LABELS = [0] * 70 + [-1] * 58 + [2] * 130 + [-1] * 142


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def stacked(parts):
    if isinstance(parts[0], torch.Tensor):
        return torch.stack(parts)
    return tuple(map(torch.stack, zip(*parts)))


def experts(kind, rows, device, groups=3):
    """`a` as [G, M, K] and `b` as [G, N, K]."""
    return map(stacked, zip(*(operands(kind, rows, N, K, device) for _ in range(groups))))


def contiguous(kind, device):
    a, b = experts(kind, ROWS, device)
    d = torch.full((ROWS, N), UNTOUCHED, dtype=torch.bfloat16, device=device)
    return each(a, lambda stack: stack[0]), b, d


def expected(a, b, spans, zeros=1):
    a, b = exact(a), exact(b)
    result = torch.full((len(a), N), UNTOUCHED, dtype=torch.float64)
    for group, (start, end) in enumerate(spans):
        result[start:end] = a[start:end] @ b[group].T
        result[end : end + -end % zeros] = 0
    return result


@pytest.mark.parametrize("kind", ["fp8", "bf16", "fp16"])
@pytest.mark.parametrize(
    ("name", "entries", "options", "spans"),
    [
        ("labels", LABELS, {}, SPANS),
        ("ends", [70, 128, 258], {"alignment": 128, "zero_padding": 16}, SPANS),
        ("ends", [70, 70, 201], {"expected_rows": 3}, [(0, 70), (70, 70), (70, 201)]),
        ("offsets", [5, 6, 300, 9999], {}, [(5, 6), (6, 300), (300, ROWS)]),
    ],
)
def test_contiguous_rows(device, kind, name, entries, options, spans):
    a, b, d = contiguous(kind, device)
    groups = {name: int32(entries, device)}
    assert ferrogemm.grouped_gemm(a, transposed(b), out=d, **groups, **options) is d
    assert_rounds_to(d, expected(a, b, spans, options.get("zero_padding", 1)))


def test_a_new_result_has_the_shape_of_the_rows(device):
    a, b = experts("fp8", 5, device)
    counts = int32([5, 5, 5], device)
    result = ferrogemm.grouped_gemm(a, transposed(b), counts=counts, out_dtype=torch.float32)
    assert result.dtype == torch.float32
    assert_rounds_to(result, exact(a) @ exact(b).mT)


@pytest.mark.parametrize("layout", ["nt", "nn"])
@pytest.mark.parametrize(("name", "kind"), [("fp8", "fp8"), ("fp8_fp4", "fp8"), ("bf16", "bf16")])
@pytest.mark.parametrize(
    ("entries", "options", "zeros"),
    [
        (LABELS, {}, 128),
        ([70, 128, 258], {"use_psum_layout": True}, 128),
        ([70, 128, 258], {"use_psum_layout": True, "ensure_zero_padding": False}, 1),
    ],
)
def test_deep_gemm_contiguous(device, name, kind, layout, entries, options, zeros):
    a, b, d = contiguous(kind, device)
    call = getattr(deep_gemm, f"m_grouped_{name}_gemm_{layout}_contiguous")
    stored = transposed(each(b, column_major)) if layout == "nn" else b
    assert call(a, stored, d, int32(entries, device), **options) is None
    assert_rounds_to(d, expected(a, b, SPANS, zeros))
    assert pickle.loads(pickle.dumps(call)) is call


def test_both_dialects_of_the_contiguous_call(device):
    a, b, blank = contiguous("fp8", device)
    labels, ends = int32(LABELS, device), int32([70, 128, 258], device)
    for arguments, keywords in [
        ((labels, (1, 128, 128), "nk", True), {}),
        ((), {"m_indices": labels, "disable_ue8m0_cast": True}),
        ((), {"grouped_layout": labels, "recipe_a": (1, 128), "recipe_b": (128, 128)}),
        ((ends, None, None, None, "nk", False, True, True, 64), {}),
    ]:
        d = blank.clone()
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, d, *arguments, **keywords)
        assert_rounds_to(d, expected(a, b, SPANS, 128))


@pytest.mark.parametrize(
    ("name", "kind", "extra"),
    [
        ("m_grouped_fp8_gemm_nt_masked", "fp8", (None, "nk", True)),
        ("m_grouped_fp8_fp4_gemm_nt_masked", "fp8", (None, (1, 128), (128, 128), "nk", True)),
        ("fp8_m_grouped_gemm_nt_masked", "fp8", ()),
        ("m_grouped_bf16_gemm_nt_masked", "bf16", ("nk",)),
        ("bf16_m_grouped_gemm_nt_masked", "bf16", ()),
    ],
)
def test_deep_gemm_masked(device, name, kind, extra):
    a, b = experts(kind, 40, device)
    d = torch.full((3, 40, N), UNTOUCHED, dtype=torch.bfloat16, device=device)
    counts = [37, 0, 40]
    getattr(deep_gemm, name)(a, b, d, int32(counts, device), 2, *extra)
    result = exact(a) @ exact(b).mT
    for group, count in enumerate(counts):
        result[group, count:] = UNTOUCHED
    assert_rounds_to(d, result)


def test_the_alignment_setting(device):
    assert deep_gemm.get_mk_alignment_for_contiguous_layout() == 128
    with pytest.raises(ValueError, match="new_value"):
        deep_gemm.set_mk_alignment_for_contiguous_layout(0)

    a, b, d = contiguous("bf16", device)
    deep_gemm.set_mk_alignment_for_contiguous_layout(32)
    try:
        assert deep_gemm.get_mk_alignment_for_contiguous_layout() == 32
        ends = int32([5, 40, 64], device)
        deep_gemm.m_grouped_bf16_gemm_nt_contiguous(a, b, d, ends, use_psum_layout=True)
    finally:
        deep_gemm.set_mk_alignment_for_contiguous_layout(128)
    assert_rounds_to(d, expected(a, b, [(0, 5), (32, 40), (64, 64)], 32))


def test_errors_name_the_argument(device):
    a, b, d = contiguous("bf16", device)
    labels = int32(LABELS, device)
    for name, keywords in [
        ("labels", {}),
        ("labels", {"labels": labels, "offsets": labels}),
        ("labels", {"labels": labels.float()}),
        ("offsets", {"offsets": labels[:3]}),
        ("alignment", {"labels": labels, "alignment": 128}),
        ("alignment", {"ends": labels[:3], "alignment": 0}),
        ("zero_padding", {"labels": labels, "zero_padding": -1}),
        ("expected_rows", {"labels": labels, "expected_rows": 1.5}),
        ("a", {"counts": labels[:3]}),
    ]:
        with pytest.raises(ferrogemm.InvalidArgumentError, match=f"^{name}:"):
            ferrogemm.grouped_gemm(a, b.mT, out=d, **keywords)
    for name, arguments in [
        ("grouped_layout", (a, b, d)),
        ("grouped_layout", (a, b, d, labels[1:])),
        ("b", (a, b[0], d, labels)),
        ("d", (a, b, d[1:], labels)),
    ]:
        with pytest.raises(ferrogemm.InvalidArgumentError, match=f"^{name}:"):
            deep_gemm.m_grouped_bf16_gemm_nt_contiguous(*arguments)
    assert (d == UNTOUCHED).all()
