"""Products by expression, in the native API and under DeepGEMM's names."""

import pytest
import torch

import ferrogemm
from ferrogemm import deep_gemm
from oracle import E4M3, assert_rounds_to, assert_same_bits, exact, integers, relative_error

# Each expression with its M, N and K.
EXPRESSIONS = {
    "bmk,bnk->mn": "mnk",
    "bhr,hdr->bhd": "bdr",
    "bhd,hdr->bhr": "brd",
    "bhd,bhr->hdr": "drb",
}
SIZES = {"b": 136, "h": 3, "r": 272, "d": 144, "m": 24, "n": 40, "k": 160}


def shapes(expr):
    return [[SIZES[axis] for axis in term] for term in expr.replace("->", ",").split(",")]


def scaled(term, blocks, device):
    """An FP8 pair whose scales follow `blocks`, and the numbers that it stands for."""
    values = integers(*(SIZES[axis] for axis in term), dtype=E4M3)
    scales = 2.0 ** torch.randint(-1, 2, [-(-SIZES[axis] // blocks.get(axis, 1)) for axis in term])
    spread = scales.double()
    for dim, axis in enumerate(term):
        spread = spread.repeat_interleave(blocks.get(axis, 1), dim).narrow(dim, 0, SIZES[axis])
    return (values.to(device), scales.to(device)), exact(values) * spread


@pytest.mark.parametrize("expr", EXPRESSIONS)
def test_slices_of_wider_tensors(expr, device):
    a, b, d = (integers(*shape[:-1], shape[-1] + 8, device=device) for shape in shapes(expr))
    expected = exact(d)
    expected[..., :-8] = torch.einsum(expr, exact(a[..., :-8]), exact(b[..., 1:-7]))
    deep_gemm.einsum(expr, a[..., :-8], b[..., 1:-7], d[..., :-8], use_cublaslt=False)
    assert_rounds_to(d, expected)


@pytest.mark.parametrize("recipe", [(1, 128, 128), (1, 1, 128)])
@pytest.mark.parametrize("expr", EXPRESSIONS)
def test_fp8_accumulates(expr, recipe, device):
    blocks = dict(zip(EXPRESSIONS[expr], recipe))
    (a, exact_a), (b, exact_b) = (scaled(term, blocks, device) for term in (expr[:3], expr[4:7]))
    d = integers(*shapes(expr)[2], dtype=torch.float32, device=device)
    expected = exact(d) + torch.einsum(expr, exact_a, exact_b)
    deep_gemm.fp8_einsum(expr, a, b, d, d, recipe=recipe)
    assert_rounds_to(d, expected)


@pytest.mark.parametrize("expr", ["mk,nk->nm", "xyz, zwy -> wxy", "kbm,nkb->mn"])
def test_native_call_takes_any_letters_in_any_order(expr, device):
    sizes = dict(zip("mnkbxyzw", range(5, 13)))
    terms = expr.replace(" ", "").replace("->", ",").split(",")
    a, b, c = (integers(*map(sizes.get, t), dtype=torch.float16, device=device) for t in terms)
    out = ferrogemm.einsum(expr, a, b, c=c)
    assert out.dtype == torch.float16
    assert_rounds_to(out, torch.einsum(expr, exact(a), exact(b)) + exact(c))


@pytest.mark.parametrize(("batch", "k"), [(0, 8), (3, 0)])
def test_an_empty_sum_gives_c(batch, k, device):
    a, c = integers(batch, 5, k, device=device), integers(5, 5, device=device)
    assert_same_bits(ferrogemm.einsum("bmk,bnk->mn", a, a, c=c), c)


def test_a_long_batch_sum_is_accurate_and_repeats(device):
    a, b = (torch.randn(1001, rows, 32).bfloat16().to(device) for rows in (16, 24))
    first, second = (ferrogemm.einsum("bmk,bnk->mn", a, b, out_dtype=torch.float32) for _ in "12")
    assert relative_error(first, torch.einsum("bmk,bnk->mn", exact(a), exact(b))) < 1e-5
    assert_same_bits(first, second)


def test_mistakes_are_described_in_the_callers_axes(device):
    expr = "bhd,hdr->bhr"
    (a, _), (b, _) = scaled("bhd", {"d": 128}, device), scaled("hdr", {"d": 128, "r": 128}, device)
    d = torch.ones(shapes(expr)[2], device=device)
    for message, changes in [
        ("expr: expected a str", {"expr": None}),
        ("expr: expected two inputs", {"expr": "bhd,hdr"}),
        ("a: expected 3 axes", {"a": (a[0][0], a[1][0])}),
        ("a: expected a pair", {"a": a[0]}),
        (r"b: expected shape \[3, 144, 272\]", {"b": (b[0][:2], b[1][:2])}),
        (r"b's scales: expected shape \[3, 2, 272\]", {"recipe": (1, 1, 128)}),
        (r"d: expected shape \[136, 3, 272\]", {"d": d.transpose(0, 1)}),
        ("c: expected shape", {"c": d[0]}),
    ]:
        with pytest.raises(ferrogemm.InvalidArgumentError, match=f"^{message}"):
            deep_gemm.fp8_einsum(**{"expr": expr, "a": a, "b": b, "d": d, **changes})
    with pytest.raises(ValueError, match=r"^a's scales: expected shape \[136, 3, 2\], \[2, 3, 2\]"):
        ferrogemm.einsum(expr, (a[0], a[1][:4]), b, out=d)
    with pytest.raises(NotImplementedError, match=r"^expr: no kernel"):
        deep_gemm.fp8_einsum("bhd,hdr->b", a, b, d)
    assert_rounds_to(d, torch.ones(d.shape))


def test_deep_gemm_sums_a_kept_batch_in_one_run(device):
    h, d, r, rows = (8, 1024, 4096, 4096) if device == "cuda" else (2, 72, 1024, 70)
    x, w = (torch.randn(shape).bfloat16().to(device) for shape in ((rows, h, r), (h, d, r)))
    few, many = (torch.empty(m, h, d, device=device) for m in (4, rows))
    deep_gemm.einsum("bhr,hdr->bhd", x[:4], w, few)
    deep_gemm.einsum("bhr,hdr->bhd", x, w, many)
    assert torch.equal(few, many[:4])
