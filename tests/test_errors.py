"""A bad call raises an error that names the argument, and leaves everything as it was."""

import copy
import pickle

import pytest
import torch

import ferrogemm
from oracle import assert_rounds_to, exact, integers, operands, product, transposed

M, N, K = 144, 272, 384

# The start of the message, and what to change in a good call.
MISTAKES = [
    ("a: expected a pair", lambda a, **_: {"a": (*a, *a)}),
    ("a: expected shape", lambda a, **_: {"a": (a[0][0], a[1])}),
    ("a's scales: expected scales", lambda a, **_: {"a": a[0]}),
    ("a's scales: expected shape", lambda a, **_: {"a": (a[0], a[1][:, :2])}),
    ("a's scales: expected a torch.Tensor", lambda a, **_: {"a": (a[0], 1.0)}),
    ("b: expected shape", lambda b, **_: {"b": transposed(b)}),
    ("out: expected shape", lambda out, **_: {"out": out.T}),
    ("out: expected a view whose", lambda out, **_: {"out": out[:1].expand(M, N)}),
    ("out: expected memory of its own", lambda out, **_: {"bias": out[0]}),
    ("c: expected shape", lambda out, **_: {"c": out.new_empty(M)}),
    ("bias: expected shape", lambda out, **_: {"bias": out.new_empty(M)}),
    ("alpha: expected a float", lambda **_: {"alpha": "2"}),
    ("alpha: expected a float", lambda out, **_: {"alpha": out[0, 0]}),
    ("out_dtype: expected bf16, the type of out", lambda **_: {"out_dtype": torch.float32}),
    ("out_dtype: expected bf16, f16", lambda **_: {"out": None, "out_dtype": torch.int32}),
    ("out_dtype: expected one of", lambda **_: {"out_dtype": "bf16"}),
    ("settings: expected", lambda **_: {"settings": {"sm_limit": 1}}),
]


@pytest.mark.parametrize(("message", "mistake"), MISTAKES)
def test_gemm(device, message, mistake):
    a, b = operands("fp8", M, N, K, device)
    out = integers(M, N, device=device)
    before, good = exact(out), {"a": a, "b": transposed(b), "out": out}
    with pytest.raises(ferrogemm.InvalidArgumentError) as caught:
        ferrogemm.gemm(**{**good, **mistake(**good)})
    assert str(caught.value).startswith(message)
    assert_rounds_to(out, before)
    assert_rounds_to(ferrogemm.gemm(**good), product(a, b))


@pytest.mark.gpu
def test_devices_never_mix():
    a, b = operands("fp8", M, N, K, "cuda")
    with pytest.raises(
        ValueError, match=r"^a's scales: expected a tensor on cuda:0, got one on cpu"
    ):
        ferrogemm.gemm((a[0], a[1].cpu()), transposed(b))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("x", {"x": torch.ones(8)}),
        ("x", {"x": torch.ones(4, 8, dtype=torch.int32)}),
        ("block", {"block": "tile"}),
        ("block", {"block": 128}),
        ("power_of_two", {"power_of_two": "yes"}),
        ("out", {"out": torch.ones(4, 8)}),
        ("values", {"out": (torch.ones(4, 8), torch.ones(4, 1))}),
    ],
)
def test_quantize(name, change):
    with pytest.raises(ferrogemm.InvalidArgumentError, match=f"^{name}: expected"):
        ferrogemm.quantize(**{"x": torch.ones(4, 8), **change})


@pytest.mark.parametrize("limit", [0, -1, 1.5, "1"])
def test_sm_limit(limit):
    with pytest.raises(ferrogemm.InvalidArgumentError, match=r"^sm_limit: expected"):
        ferrogemm.Settings(sm_limit=limit)


def test_errors_and_settings_cross_processes():
    with pytest.raises(ferrogemm.Error) as caught:
        ferrogemm.gemm(None, None)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (type(error), error.args) == (ferrogemm.ArgumentTypeError, caught.value.args)
    settings = ferrogemm.Settings(sm_limit=112, dependent_launch=False)
    assert pickle.loads(pickle.dumps(settings)) == copy.deepcopy(settings) == settings
    assert repr(settings).startswith("Settings(sm_limit=112, dependent_launch=False, batch_")


def test_a_number_out_of_range_is_not_blamed_on_its_type():
    x = torch.ones(4, 4, dtype=torch.bfloat16)
    with pytest.raises(ferrogemm.InvalidArgumentError, match=r"^alpha: .* out of range"):
        ferrogemm.gemm(x, x, alpha=10**400)
    with pytest.raises(ferrogemm.InvalidArgumentError, match=r"^top_k: .* out of range"):
        ferrogemm.route(x, 2**63)
