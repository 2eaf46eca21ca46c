"""The product that skips the middle of each head, and the TF32 one with sums of squares."""

import pytest
import torch

from ferrogemm import InvalidArgumentError, deep_gemm
from oracle import (
    assert_rounds_to,
    assert_same_bits,
    column_major,
    exact,
    integers,
    operands,
    product,
    relative_error,
)


@pytest.mark.parametrize(("kind", "recipe"), [("fp8", None), ("wgrad", (1, 1, 128))])
@pytest.mark.parametrize("splits", [(128, 64, 128), (96, 5, 33), (0, 8, 128), (64, 0, 32)])
def test_the_middle_of_each_head_is_untouched(splits, kind, recipe, device):
    (left, mid, right), m, heads = splits, 37, 3
    a, b = operands(kind, m, heads * (left + right), 256, device)
    d = integers(m, heads, left + mid + right, device=device)
    sides = product(a, b).view(m, heads, -1).split([left, right], dim=2)
    expected = torch.cat([sides[0], exact(d)[..., left : left + mid], sides[1]], dim=2)
    deep_gemm.fp8_gemm_nt_skip_head_mid(a, b, d.view(m, -1), splits, recipe)
    assert_rounds_to(d, expected)


def test_wrong_head_splits_are_refused(device):
    a, b = operands("fp8", 4, 256, 128, device)
    d = torch.empty(4, 320, device=device)
    for splits in [(0, 64, 0), (100, 64, 100), (128, -64, 128), (128, 64), (2**63, 0, 2**63)]:
        with pytest.raises(InvalidArgumentError, match=r"^head_splits: expected"):
            deep_gemm.fp8_gemm_nt_skip_head_mid(a, b, d, splits)
    with pytest.raises(InvalidArgumentError, match=r"^d: expected shape \[4, 288\]"):
        deep_gemm.fp8_gemm_nt_skip_head_mid(a, b, d, (128, 32, 128))


def prenorm(a, b, num_splits=None):
    lead = () if num_splits is None else (num_splits,)
    d = b.new_full((*lead, len(a), len(b)), torch.nan)
    sqr_sum = b.new_full((*lead, len(a)), torch.nan)
    deep_gemm.tf32_hc_prenorm_gemm(a, b, d, sqr_sum, num_splits=num_splits)
    return d, sqr_sum


@pytest.mark.parametrize("num_splits", [None, 1, 16])
@pytest.mark.parametrize(("m", "n", "k"), [(137, 24, 7168), (5, 70, 103), (3, 0, 64), (3, 8, 0)])
def test_prenorm_is_exact_on_integers(m, n, k, num_splits, device):
    a, b = integers(m, k, device=device), integers(n, k, dtype=torch.float32, device=device)
    for layout in (torch.clone, column_major):
        d, sqr_sum = prenorm(layout(a), layout(b), num_splits)
        if num_splits:
            d, sqr_sum = d.sum(0), sqr_sum.sum(0)
        assert_rounds_to(d, product(a, b))
        assert_rounds_to(sqr_sum, exact(a).square().sum(1))


def test_prenorm_rounds_b_and_keeps_a_rows_bits_at_any_m(device):
    a, b = torch.randn(300, 7168).bfloat16().to(device), torch.randn(24, 7168)
    fraction, exponent = b.double().frexp()
    rounded = torch.ldexp((fraction * 2**11).round() / 2**11, exponent)
    d, sqr_sum = prenorm(a, b.to(device))
    # Truncating b would give 4e-4, and not rounding it 2e-4.
    assert relative_error(d, exact(a) @ rounded.T) < 2e-5
    assert relative_error(sqr_sum, exact(a).square().sum(1)) < 1e-5
    for few, many in zip(prenorm(a[200:207], b.to(device)), (d, sqr_sum)):
        assert_same_bits(few, many[200:207])


def test_prenorm_names_the_wrong_argument(device):
    a, b = integers(4, 64, device=device), torch.ones(8, 64, device=device)
    d, sqr_sum = prenorm(a, b)
    for message, changes in [
        ("a: expected type bf16", {"a": a.float()}),
        (r"b: expected shape \[N, 64\]", {"b": b.T}),
        (r"d: expected shape \[2, 4, 8\]", {"num_splits": 2}),
        ("num_splits: expected", {"num_splits": 0}),
        (r"sqr_sum: expected shape \[4\]", {"sqr_sum": sqr_sum[:3]}),
        ("d: expected memory of its own", {"sqr_sum": d[:, 0]}),
    ]:
        with pytest.raises(InvalidArgumentError, match=f"^{message}"):
            deep_gemm.tf32_hc_prenorm_gemm(
                **{"a": a, "b": b, "d": d, "sqr_sum": sqr_sum, **changes}
            )


def test_the_dual_prenorm_is_two_of_them(device):
    a, (b, b2) = integers(5, 640, device=device), torch.randn(2, 24, 640, device=device)
    (first, squares), (second, _) = prenorm(a, b, 3), prenorm(a, b2, 3)
    d, d2, sqr_sum = (torch.zeros_like(like) for like in (first, second, squares))
    arguments = {"a": a, "b": b, "b2": b2, "d": d, "d2": d2, "sqr_sum": sqr_sum, "num_splits": 3}
    for message, changes in [
        (r"b2: expected shape \[24, 640\]", {"b2": b2[:8]}),
        ("b2: expected type f32", {"b2": b2.half()}),
        (r"d2: expected shape \[3, 5, 24\]", {"d2": d2[0]}),
        ("d2: expected memory of its own", {"d2": d}),
        ("d: expected memory of its own", {"d": b2.flatten()[: d.numel()].view(d.shape)}),
    ]:
        with pytest.raises(InvalidArgumentError, match=f"^{message}"):
            deep_gemm.tf32_hc_prenorm_gemm_dual(**{**arguments, **changes})
    assert not d.any()
    deep_gemm.tf32_hc_prenorm_gemm_dual(**arguments)
    for actual, expected in zip((d, d2, sqr_sum), (first, second, squares)):
        assert_same_bits(actual, expected)
