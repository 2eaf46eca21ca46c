"""`ferrogemm.deep_gemm`, called the way DeepGEMM's users call it."""

import pickle

import pytest
import torch

import ferrogemm
from ferrogemm import deep_gemm
from oracle import (
    assert_rounds_to,
    assert_same_bits,
    column_major,
    each,
    exact,
    integers,
    operands,
    product,
    quantized,
    transposed,
)

M, N, K = 144, 272, 384


@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
@pytest.mark.parametrize(
    ("name", "kind"), [("fp8", "fp8"), ("fp8_fp4", "fp8"), ("bf16", "bf16"), ("cublaslt", "bf16")]
)
def test_dense_calls(device, name, kind, layout):
    a, b = operands(kind, M, N, K, device)
    d = integers(M, N, device=device)
    call = getattr(deep_gemm, f"{name}_gemm_{layout}")
    stored_a = transposed(each(a, column_major)) if layout[0] == "t" else a
    stored_b = transposed(each(b, column_major)) if layout[1] == "n" else b
    assert call(stored_a, stored_b, d) is None
    assert_rounds_to(d, product(a, b))
    assert pickle.loads(pickle.dumps(call)) is call


def test_cublaslt_names_take_unscaled_fp8(device):
    (a, _), (b, _) = operands("fp8", M, N, K, device)
    d = integers(M, N, device=device)
    deep_gemm.cublaslt_gemm_nt(a, b, d)
    assert_rounds_to(d, product(a, b))


@pytest.mark.parametrize(
    ("arguments", "keywords"),
    [
        (((1, 1, 128), "nk", True), {}),
        (((1, 1, 128), "nk"), {"disable_ue8m0_cast": True}),
        ((None, (1, 128), (1, 128), "nk", True), {}),
        ((), {"recipe": [1, 1, 128], "compiled_dims": "mn", "alpha": None}),
    ],
)
def test_dialects(device, arguments, keywords):
    a, b = operands("wgrad", M, N, K, device)
    d = integers(M, N, dtype=torch.float32, device=device)
    expected = exact(d) + product(a, b)
    deep_gemm.fp8_gemm_nt(list(a), b, d, d, *arguments, **keywords)
    assert_rounds_to(d, expected)


def test_alpha_and_parameters():
    a, b = operands("bf16", M, N, K, "cpu")
    d = integers(M, N)
    deep_gemm.bf16_gemm_nt(a, torch.nn.Parameter(b), d, alpha=0.5)
    assert_rounds_to(d, product(a, b) / 2)


@pytest.mark.parametrize(
    ("error", "message", "mistake"),
    [
        (ValueError, r"b's scales: expected shape \[272, 3\]", lambda **_: {"recipe": (1, 1, 128)}),
        (ValueError, "recipe: expected 3", lambda **_: {"recipe": (1, 0, 128)}),
        (ValueError, "recipe: expected either", lambda **_: {"recipe_a": (1, 128)}),
        (ValueError, "d: expected shape", lambda d, **_: {"d": d.T}),
        (ValueError, r"b: .*\[N, 384\]", lambda b, **_: {"b": (b[0][:, :-1], b[1])}),
        (TypeError, "a: expected a pair", lambda a, **_: {"a": a[0]}),
        (NotImplementedError, "recipe: .*1x64", lambda **_: {"recipe": (1, 64, 64)}),
        (ValueError, r"a's scales: .*, 1\] for", lambda a, **_: {"a": (a[0], a[1].int())}),
    ],
)
def test_refusals(error, message, mistake):
    a, b = operands("fp8", M, N, K, "cpu")
    good = {"a": a, "b": b, "d": integers(M, N)}
    with pytest.raises(error, match=f"^{message}") as caught:
        deep_gemm.fp8_gemm_nt(**{**good, **mistake(**good)})
    assert isinstance(caught.value, ferrogemm.Error)


@pytest.mark.parametrize(
    ("name", "block"), [("token", (1, 128)), ("channel", (128, 1)), ("block", (128, 128))]
)
def test_casts(device, name, block):
    x = torch.randn(130, 272).bfloat16()
    cast = getattr(deep_gemm.utils.math, f"per_{name}_cast_to_fp8")
    result = cast(torch.nn.Parameter(x.to(device)), use_ue8m0=True)
    for actual, expected in zip(result, quantized(x, block, power_of_two=True)):
        assert_same_bits(actual, expected)


def test_cast_over_custom_axes():
    x = torch.randn(3, 5, 8)
    values, scales = deep_gemm.per_custom_dims_cast_to_fp8(x, (1,), False)
    expected_values, expected_scales = quantized(x.transpose(0, 1).reshape(5, 24), (1, 24))
    assert_same_bits(values, expected_values.view(5, 3, 8).transpose(0, 1))
    assert_same_bits(scales, expected_scales[:, 0])


def test_scale_helpers():
    rounded = deep_gemm.ceil_to_ue8m0(torch.tensor([0.0, -0.75, 2.0, 2.0000002, 3e38]))
    assert rounded.tolist() == [2.0**-126, 1.0, 2.0, 4.0, 2.0**127]
    packed = deep_gemm.pack_ue8m0_to_int(rounded[:4])
    assert packed.view(torch.uint8).tolist() == [1, 127, 128, 129]
    assert torch.equal(deep_gemm.unpack_ue8m0_from_int(packed), rounded[:4])
    with pytest.raises(ValueError, match="powers of two"):
        deep_gemm.pack_ue8m0_to_int(torch.tensor([1.0, 1.0, 0.75, 1.0]))
    assert [deep_gemm.ceil_div(129, 128), deep_gemm.align(129, 128)] == [2, 256]


def test_settings():
    all_sms = deep_gemm.get_num_sms()
    try:
        deep_gemm.set_num_sms(112)
        deep_gemm.set_pdl(False)
        assert (deep_gemm.get_num_sms(), deep_gemm.get_pdl()) == (112, False)
    finally:
        deep_gemm.set_num_sms(0)
        deep_gemm.set_pdl(True)
    assert (deep_gemm.get_num_sms(), deep_gemm.get_pdl()) == (all_sms, True)


def test_missing_features_are_absent():
    assert not hasattr(deep_gemm, "fp8_fp4_mega_moe")
