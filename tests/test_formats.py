"""MXFP8, MXFP4 and NVFP4, against ml_dtypes and gfloat."""

import math

import numpy as np
import pytest
import torch

import ferrogemm
from oracle import assert_same_bits

ml_dtypes = pytest.importorskip("ml_dtypes")

E4M3, E5M2, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn
ELEMENTS = {"mxfp8": E4M3, "mxfp8_e5m2": E5M2, "mxfp4": E2M1}
FORMATS = [*ELEMENTS, "nvfp4"]


def codes(tensor):
    return tensor.cpu().view(torch.uint8).numpy()


def element_codes(values):
    stored = codes(values)
    if values.dtype != torch.uint8:
        return stored
    return np.stack([stored & 15, stored >> 4], -1).reshape(*stored.shape[:-1], -1)


def cast(x, element):
    largest = float(ml_dtypes.finfo(element).max)
    return np.clip(x, -largest, largest).astype(np.float32).astype(element)


def blocks_of(x, size):
    x = x.float().numpy()
    return np.pad(x, [(0, 0), (0, -x.shape[1] % size)]).reshape(len(x), -1, size)


def wide_range(rows, cols, low, high):
    """Gaussian rows whose sizes run from 2^low to 2^high, and a row of zeros."""
    x = torch.randn(rows, cols).double() * torch.logspace(low, high, rows, 2).double()[:, None]
    x[3] = 0
    return x.float()


def finite_values(element):
    values = np.arange(16 if element is E2M1 else 256, dtype=np.uint8).view(element)
    values = values.astype(np.float32)
    return values[np.isfinite(values)]


@pytest.mark.parametrize("name", ELEMENTS)
def test_every_code_and_every_tie(device, name):
    values = finite_values(ELEMENTS[name])
    ordered = np.unique(values)
    ties = (ordered[1:] + ordered[:-1]) / 2
    x = np.concatenate([values, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    # The largest element beside each makes the scale one.
    x = np.stack([x, np.full_like(x, values.max())], 1)
    result = ferrogemm.quantize(torch.from_numpy(x).to(device), name)
    assert (codes(result.scales) == 127).all()
    expected = cast(x, ELEMENTS[name])
    assert np.array_equal(element_codes(result.values), expected.view(np.uint8))
    restored = ferrogemm.dequantize(result, out_dtype=torch.float32)
    assert_same_bits(restored, torch.from_numpy(expected.astype(np.float32)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rule", ["floor", "ceil"])
@pytest.mark.parametrize("name", ELEMENTS)
def test_mx_matches_ml_dtypes(device, name, rule, dtype):
    x = wide_range(96, 200, -148, 124).to(dtype)
    blocks = blocks_of(x, 32).astype(np.float64)
    amax, largest = np.abs(blocks).max(-1), float(ml_dtypes.finfo(ELEMENTS[name]).max)
    with np.errstate(divide="ignore"):
        floor = np.floor(np.log2(amax)) - math.floor(math.log2(largest))
        exponents = (floor if rule == "floor" else np.ceil(np.log2(amax / largest))).clip(-127)
    expected = cast(blocks / 2 ** exponents[..., None], ELEMENTS[name]).reshape(96, -1)[:, :200]
    result = ferrogemm.quantize(x.to(device), name, scale_rule=rule)
    assert np.array_equal(codes(result.scales), exponents + 127)
    assert np.array_equal(element_codes(result.values), expected.view(np.uint8))


@pytest.mark.parametrize(
    ("name", "standard"),
    [("mxfp8", "mxfp8_e4m3"), ("mxfp8_e5m2", "mxfp8_e5m2"), ("mxfp4", "mxfp4_e2m1")],
)
def test_mx_matches_gfloat(device, name, standard):
    gfloat = pytest.importorskip("gfloat")
    info = getattr(pytest.importorskip("gfloat.formats"), f"format_info_{standard}")
    x = wide_range(40, 32, -145, 124)
    expected = [
        gfloat.quantize_block(info, row, gfloat.compute_scale_amax) for row in x.double().numpy()
    ]
    found = ferrogemm.dequantize(ferrogemm.quantize(x.to(device), name), out_dtype=torch.float32)
    assert np.array_equal(found.cpu().numpy(), np.stack(expected).astype(np.float32))


@pytest.mark.parametrize("given", [None, 0.37])
def test_nvfp4_matches_ml_dtypes(device, given):
    x = wide_range(80, 600, -22, 9)
    blocks = blocks_of(x, 16)
    tensor_scale = np.float32(given or np.abs(blocks).max() / np.float32(2688))
    scales = cast((np.abs(blocks).max(-1) / np.float32(6) / tensor_scale).clip(2**-9), E4M3)
    wide_scales = scales.astype(np.float32)[..., None]
    values = cast(blocks * (np.float32(1) / (wide_scales * tensor_scale)), E2M1)

    option = given and torch.tensor(given, device=device)
    result = ferrogemm.quantize(x.to(device), "nvfp4", tensor_scale=option)
    assert result.tensor_scale.shape == ()
    assert result.tensor_scale.item() == tensor_scale
    assert np.array_equal(codes(result.scales), scales.view(np.uint8))
    expected = values.view(np.uint8).reshape(80, -1)[:, :600]
    assert np.array_equal(element_codes(result.values), expected)
    restored = (values.astype(np.float32) * wide_scales * tensor_scale).reshape(80, -1)[:, :600]
    found = ferrogemm.dequantize(result, out_dtype=torch.float32)
    assert_same_bits(found, torch.from_numpy(restored))


@pytest.mark.parametrize("name", FORMATS)
def test_infinity_and_nan_spoil_only_their_block(device, name):
    x = torch.randn(3, 64).clamp(-3, 3)
    x[0, 0] = 4
    clean = ferrogemm.dequantize(ferrogemm.quantize(x.to(device), name)).cpu()
    x[1, 5], x[2, 63] = math.inf, math.nan
    found = ferrogemm.dequantize(ferrogemm.quantize(x.to(device), name)).cpu()
    size = 16 if name == "nvfp4" else 32
    clean[1, :size] = clean[2, -size:] = math.nan
    torch.testing.assert_close(found, clean, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("name", "decibels"), [("mxfp8", 30), ("mxfp4", 18.5), ("nvfp4", 20)])
def test_signal_to_noise(device, name, decibels):
    x = torch.randn(64, 512, device=device)
    noise = ferrogemm.dequantize(ferrogemm.quantize(x, name), out_dtype=torch.float32) - x
    assert 20 * (x.norm() / noise.norm()).log10() > decibels


@pytest.mark.parametrize("name", FORMATS)
def test_stacks_views_and_outputs(device, name):
    x = (torch.randn(2, 48, 160) * torch.tensor([1.0, 50.0])[:, None, None]).half().to(device)
    stack = ferrogemm.quantize(x, name)
    for index, matrix in enumerate(x):
        for part, expected in zip(stack, ferrogemm.quantize(matrix.T.contiguous().T, name)):
            assert_same_bits(part[index], expected)
    out = tuple(torch.empty_like(part) for part in stack)
    for part, given, expected in zip(ferrogemm.quantize(x, name, out=out), out, stack):
        assert part is given
        assert_same_bits(part, expected)
    assert_same_bits(ferrogemm.dequantize(stack.T), ferrogemm.dequantize(stack).mT)


@pytest.mark.parametrize("shape", [(5, 2), (1, 32)])
def test_transposed_fp4_with_an_axis_of_one(device, shape):
    x = ferrogemm.quantize(torch.randn(shape, device=device), "mxfp4")
    assert torch.equal(ferrogemm.dequantize(x.T), ferrogemm.dequantize(x).T)


def test_other_spellings_of_the_types(device):
    x = ferrogemm.quantize(torch.randn(5, 64, device=device), "mxfp4")
    typed = x.values.view(torch.float4_e2m1fn_x2), x.scales.view(torch.uint8)
    assert_same_bits(ferrogemm.dequantize(typed), ferrogemm.dequantize(x))


def test_numpy_arrays():
    x = torch.randn(4, 64)
    result, expected = ferrogemm.quantize(x.numpy(), "mxfp4"), ferrogemm.quantize(x, "mxfp4")
    assert result.scales.dtype == ml_dtypes.float8_e8m0fnu
    found = ferrogemm.dequantize(result, out_dtype=np.float32)
    assert np.array_equal(found, ferrogemm.dequantize(expected, out_dtype=torch.float32))


@pytest.mark.parametrize(
    ("message", "cols", "name", "options"),
    [
        ("x: expected an even", 33, "mxfp4", {}),
        ("block: expected one of", 32, "mxfp6", {}),
        ("scale_rule: expected one of", 32, "mxfp8", {"scale_rule": "round"}),
        ("scale_rule: expected none", 32, "nvfp4", {"scale_rule": "ceil"}),
        ("power_of_two: expected none", 32, "mxfp8", {"power_of_two": True}),
        ("tensor_scale: expected none", 32, "mxfp4", {"tensor_scale": torch.ones(())}),
        ("tensor_scale: expected a scalar", 32, "nvfp4", {"tensor_scale": torch.ones(2)}),
    ],
)
def test_bad_arguments(message, cols, name, options):
    with pytest.raises(ferrogemm.InvalidArgumentError, match=f"^{message}"):
        ferrogemm.quantize(torch.ones(2, cols), name, **options)


def test_a_refused_call_writes_nothing():
    values, scales, _ = ferrogemm.quantize(torch.ones(2, 32), "nvfp4")
    tensor_scale = torch.tensor(5.0)
    with pytest.raises(ferrogemm.InvalidArgumentError, match=r"^scales: expected shape"):
        ferrogemm.quantize(torch.ones(2, 32), "nvfp4", out=(values, scales[:1], tensor_scale))
    assert tensor_scale == 5


def _operand(x, name):
    """The operand, and the numbers that it stands for."""
    if name in ("bfloat16", "float16"):
        x = x.to(getattr(torch, name))
        return x, x.cpu().double()
    operand = ferrogemm.quantize(x, name)
    return operand, ferrogemm.dequantize(operand, out_dtype=torch.float32).cpu().double()


def assert_near(found, expected, bound=5e-5):
    assert (found.cpu() - expected).norm() <= bound * expected.norm()


@pytest.mark.parametrize(
    ("a_format", "b_format"),
    [
        ("bfloat16", "mxfp4"),
        ("bfloat16", "nvfp4"),
        ("bfloat16", "block"),
        ("float16", "mxfp4"),
        ("token", "mxfp4"),
        ("mxfp8", "mxfp8"),
        ("mxfp8_e5m2", "mxfp8"),
        ("nvfp4", "nvfp4"),
    ],
)
def test_products(device, a_format, b_format):
    a, a_exact = _operand(torch.randn(19, 418, device=device), a_format)
    b, b_exact = _operand(torch.randn(150, 418, device=device), b_format)
    bias = torch.randn(150, device=device)
    found = ferrogemm.gemm(a, b.T, bias=bias, alpha=0.5, out_dtype=torch.float32)
    assert_near(found, a_exact @ b_exact.T / 2 + bias.cpu())


@pytest.mark.parametrize(("a_format", "b_format"), [("bfloat16", "nvfp4"), ("token", "mxfp4")])
def test_grouped_products(device, a_format, b_format):
    sizes = torch.tensor([1.0, 9.0, 0.1], device=device)[:, None, None]
    a, a_exact = _operand(torch.randn(30, 256, device=device), a_format)
    b, b_exact = _operand(torch.randn(3, 40, 256, device=device) * sizes, b_format)
    offsets = torch.tensor([0, 7, 7, 30], dtype=torch.int32, device=device)
    found = ferrogemm.grouped_gemm(a, b.T, offsets=offsets, out_dtype=torch.float32)
    # W4A8 runs on a GPU's FP8 tensor cores, and has their bound.
    bound = 3e-4 if (a_format, device) == ("token", "cuda") else 5e-5
    assert_near(found[:7], a_exact[:7] @ b_exact[0].T, bound)
    assert_near(found[7:], a_exact[7:] @ b_exact[2].T, bound)


def test_bad_operands():
    x = torch.ones(4, 128, dtype=torch.bfloat16)
    mx, nv = ferrogemm.quantize(x, "mxfp4").T, ferrogemm.quantize(x, "nvfp4").T
    words = torch.ones(1, 4, dtype=torch.int32)
    for a, b, message in [
        (x[:, :64], mx, r"b: expected shape \[32, N\]"),
        (x[:, :127], mx, "a: expected an even K"),
        (x, mx.values, "b: expected type bf16"),
        (x, (mx.values, mx.scales[:3]), r"b's scales: expected shape \[1, 4\], \[4, 4\]"),
        (x, (nv.values, nv.scales[:4]), r"b's scales: expected shape \[8, 4\]"),
        (x, (*mx, nv.tensor_scale), "tensor_scale: expected none"),
        (x, (mx.values, words), "b's scales: expected unpacked"),
    ]:
        with pytest.raises(ferrogemm.InvalidArgumentError, match=f"^{message}"):
            ferrogemm.gemm(a, b)
