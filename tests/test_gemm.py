"""`ferrogemm.gemm` against float64. Tests share one shape where they can, and so their kernels."""

import pytest
import torch

import ferrogemm
from oracle import (
    E4M3,
    assert_rounds_to,
    column_major,
    each,
    exact,
    integers,
    operands,
    product,
    relative_error,
    transposed,
)

M, N, K = 144, 272, 384


@pytest.mark.parametrize("kind", ["fp8", "wgrad", "rowwise", "tensorwise", "bf16", "fp16"])
def test_kinds_of_operand(device, kind):
    a, b = operands(kind, M, N, K, device)
    result = ferrogemm.gemm(a, transposed(b))
    assert result.device.type == device
    assert result.dtype == (torch.float16 if kind == "fp16" else torch.bfloat16)
    assert_rounds_to(result, product(a, b))


@pytest.mark.parametrize("kind", ["fp8", "bf16"])
@pytest.mark.parametrize("layout", ["nn", "tn", "tt"])
def test_layouts(device, kind, layout):
    a, b = operands(kind, M, N, K, device)
    a = each(a, column_major) if layout[0] == "t" else a
    b = each(b, column_major) if layout[1] == "n" else b
    assert_rounds_to(ferrogemm.gemm(a, transposed(b)), product(a, b))


@pytest.mark.parametrize("padding", [0, 2])
def test_column_major_scales(device, padding):
    rows = M - 2
    (values, scales), b = operands("fp8", rows, N, K, device)
    padded = torch.full((scales.shape[1], rows + padding), torch.nan)
    padded[:, :rows] = scales.T.cpu()
    a = (values, padded.to(device).T[:rows])
    assert_rounds_to(ferrogemm.gemm(a, transposed(b)), product(a, b))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_output_types(device, dtype):
    a, b = operands("fp8", M, N, K, device)
    result = ferrogemm.gemm(a, transposed(b), out_dtype=dtype)
    assert result.dtype == dtype
    assert_rounds_to(result, product(a, b))


def test_alpha_c_and_bias(device):
    a, b = operands("fp8", M, N, K, device)
    c, bias = integers(M, N, device=device), integers(N, dtype=torch.float32, device=device)
    result = ferrogemm.gemm(a, transposed(b), c=c, bias=bias, alpha=-2)
    assert_rounds_to(result, -2 * product(a, b) + exact(c) + exact(bias))


def test_accumulates_in_place(device):
    a, b = operands("wgrad", M, N, K, device)
    out = integers(M, N, dtype=torch.float32, device=device)
    expected = exact(out) + product(a, b)
    assert ferrogemm.gemm(a, transposed(b), c=out, out=out) is out
    assert_rounds_to(out, expected)


def test_writes_only_inside_a_strided_output(device):
    a, b = operands("fp8", M, N, K, device)
    canvas = integers(M + 2, N + 16, device=device)
    expected = exact(canvas)
    expected[1:-1, 8:-8] = product(a, b)
    ferrogemm.gemm(a, transposed(b), out=canvas[1:-1, 8:-8])
    assert_rounds_to(canvas, expected)


@pytest.mark.parametrize("kind", ["fp8", "bf16"])
@pytest.mark.parametrize("shape", [(1, N, K), (7, 9, 103), (0, N, K), (M, 0, K), (M, N, 0)])
def test_awkward_shapes(device, kind, shape):
    a, b = operands(kind, *shape, device)
    assert_rounds_to(ferrogemm.gemm(a, transposed(b)), product(a, b))


def test_views_at_odd_offsets(device):
    a, b = (integers(rows, K + 1, device=device)[:, 1:] for rows in (M, N))
    assert_rounds_to(ferrogemm.gemm(a, b.T), product(a, b))


@pytest.mark.parametrize("b_shape", [(N, K), (2, N, K)])
def test_batches(device, b_shape):
    a, b = integers(2, M, K, device=device), integers(*b_shape, device=device)
    assert_rounds_to(ferrogemm.gemm(a, b.mT), product(a, b))


def test_scales_are_not_rounded(device):
    a = torch.ones(4, 512).to(E4M3).to(device), torch.full((4, 4), 0.75).to(device)
    b = torch.ones(128, 512).to(E4M3).to(device), torch.tensor(1.5).to(device)
    result = ferrogemm.gemm(a, ferrogemm.Quantized(*b).T)
    assert_rounds_to(result, torch.full((4, 128), 576.0))


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 3e-4), (torch.bfloat16, 2e-3)])
def test_gaussian_data(device, dtype, bound):
    a = ferrogemm.quantize(torch.randn(M, 2048).to(device))
    b = ferrogemm.quantize(torch.randn(N, 2048).to(device), "block")
    assert relative_error(ferrogemm.gemm(a, b.T, out_dtype=dtype), product(a, b)) <= bound


def test_settings_leave_the_result_alone(device):
    a, b = operands("fp8", M, N, K, device)
    settings = ferrogemm.Settings(sm_limit=3, dependent_launch=False)
    assert_rounds_to(ferrogemm.gemm(a, transposed(b), settings=settings), product(a, b))
