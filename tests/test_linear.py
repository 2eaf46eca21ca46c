"""`linear` and `nn.Linear`, against a plain torch simulation."""

import copy
import io
import operator
import pickle

import pytest
import torch

import ferrogemm as fg
from oracle import assert_same_bits, exact, relative_error, run_python
from simulation import rounded
from train import train

M, N, K = 136, 160, 288
TRAINABLE, FP4 = ["bf16", "fp8", "mxfp8"], ["mxfp4", "nvfp4"]
# Room for rounding the result and for a GPU's short sums. Other blocks would differ by 3e-2.
TOLERANCES = {torch.bfloat16: 3e-3, torch.float16: 1e-3, torch.float32: 1e-3}


def uneven(rows, cols, dtype, device):
    """Rows and columns differ in size, so blocks along the wrong axis round differently."""
    x = torch.randn(rows, cols) * torch.randn(rows, 1).exp() * torch.randn(cols).exp() / 8
    return x.to(dtype).to(device)


def simulated(a, b, precision, *, is_weight):
    return (
        exact(rounded(a.cpu(), precision))
        @ exact(rounded(b.cpu(), precision, is_weight=is_weight)).T
    )


@pytest.mark.parametrize(
    ("precision", "dtype", "master_type"),
    [
        ("fp8", torch.bfloat16, torch.float32),
        ("fp8", torch.float16, torch.float16),
        ("mxfp8", torch.bfloat16, torch.float32),
        ("bf16", torch.bfloat16, torch.float32),
    ],
)
def test_result_and_gradients_match_the_simulation(device, precision, dtype, master_type):
    x, dy = uneven(M, K, dtype, device).requires_grad_(), uneven(M, N, dtype, device)
    weight = uneven(N, K, master_type, device).requires_grad_()
    bias = torch.randn(N).to(master_type).to(device).requires_grad_()
    y = fg.linear(x.view(8, -1, K), weight, bias, precision=precision)
    assert (y.shape, y.dtype) == ((8, M // 8, N), dtype)
    y.backward(dy.view(y.shape))
    for actual, expected in [
        (y.view(M, N), simulated(x, weight, precision, is_weight=True) + exact(bias)),
        (x.grad, simulated(dy, weight.T, precision, is_weight=True)),
        (weight.grad, simulated(dy.T, x.T, precision, is_weight=False)),
        (bias.grad, exact(dy).sum(0)),
    ]:
        assert relative_error(actual, expected) < TOLERANCES[actual.dtype]


@pytest.mark.parametrize("precision", ["fp8", "mxfp8"])
def test_training_follows_torch(device, precision):
    size = {"width": 64, "depth": 1, "batch": 16} if device == "cpu" else {}
    (first, baseline), (_, last) = (train(choice, device, **size) for choice in (None, precision))
    print(f"{precision} on {device}: {first:.4f} -> {last:.4f}, and {baseline:.4f} with torch")
    assert baseline < first / 2
    assert last == pytest.approx(baseline, rel=0.02)


@pytest.mark.parametrize("precision", FP4)
def test_fp4_weights_meet_unquantized_activations_and_refuse_backward(device, precision):
    layer = fg.nn.Linear(K, N, device=device, dtype=torch.bfloat16, precision=precision)
    x = uneven(M, K, torch.bfloat16, device)
    weight = fg.dequantize(fg.quantize(layer.weight.detach(), precision), out_dtype=torch.float32)
    for y in (layer(x), layer.frozen()(x)):
        assert (
            relative_error(y, exact(x) @ exact(weight).T + exact(layer.bias)) < TOLERANCES[y.dtype]
        )
        with pytest.raises(fg.UnsupportedError, match=f"{precision} is for inference only"):
            y.sum().backward()


@pytest.mark.parametrize(
    ("block", "precision"), [("block", "fp8"), ("row", "fp8"), ("mxfp8", "mxfp8")]
)
def test_gradients_pass_through_a_quantized_weight(block, precision):
    x, dy = uneven(M, K, torch.float32, "cpu").requires_grad_(), torch.randn(M, N)
    weight = fg.quantize(uneven(N, K, torch.float32, "cpu"), block)
    fg.linear(x, weight).backward(dy)
    numbers = fg.dequantize(weight, out_dtype=torch.float32)
    assert relative_error(x.grad, simulated(dy, numbers.T, precision, is_weight=True)) < 1e-5


@pytest.mark.parametrize("precision", TRAINABLE)
@pytest.mark.parametrize("shape", [(7,), (0, 7), (2, 0, 7), (2, 1, 3, 1, 2, 7), (3, 0)])
def test_any_leading_axes_and_empty_sizes(precision, shape):
    x = torch.randint(-2, 3, shape).float().requires_grad_()
    weight = torch.randint(-2, 3, (5, shape[-1])).float().requires_grad_()
    results = []
    for linear in (
        torch.nn.functional.linear,
        lambda *inputs: fg.linear(*inputs, precision=precision),
    ):
        y = linear(x, weight, torch.ones(5))
        results.append([y, *torch.autograd.grad(y.mul_(2).sum(), (x, weight))])
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)


@pytest.mark.parametrize("precision", TRAINABLE)
@pytest.mark.parametrize("size", [2.0**-40, 2.0**40])
def test_gradients_of_any_size_round_alike(precision, size):
    x, weight = (torch.randn(rows, K, requires_grad=True) for rows in (M, N))
    y, dy = fg.linear(x, weight, precision=precision), torch.randn(M, N)
    usual = torch.autograd.grad(y, (x, weight), dy, retain_graph=True)
    for actual, expected in zip(torch.autograd.grad(y, (x, weight), dy * size), usual):
        assert relative_error(actual / size, exact(expected)) < 1e-6


def test_second_derivatives_are_refused_rather_than_zero():
    layer, x = fg.nn.Linear(8, 1), torch.randn(4, 8, requires_grad=True)
    y = layer(x).sum()
    (slope,) = torch.autograd.grad(y, x, create_graph=True)
    for call in (
        lambda: (y + slope.square().sum()).backward(),
        lambda: torch.autograd.functional.hessian(lambda x: layer(x).square().sum(), x[0]),
        lambda: torch.autograd.functional.jvp(layer.frozen(), x, x),
    ):
        with pytest.raises(fg.UnsupportedError, match="no second derivatives"):
            call()


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@torch.no_grad()
def test_a_trace_that_would_miss_the_product_is_refused():
    with pytest.raises(fg.UnsupportedError, match=r"Use torch\.compile"):
        torch.jit.trace(fg.nn.Linear(8, 4), torch.ones(2, 8))


def test_autocast_sets_the_result_but_not_the_gradients():
    layer, x = fg.nn.Linear(K, N), torch.randn(4, K, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
    y.sum().backward()
    assert_same_bits(y.detach(), layer(x.bfloat16()).detach())
    assert x.grad.dtype == layer.weight.grad.dtype == layer.bias.grad.dtype == torch.float32


@pytest.mark.skipif(not hasattr(torch.compiler, "substitute_in_graph"), reason="needs torch 2.5")
def test_layers_compile_whole_with_their_backward_pass():
    model = torch.nn.Sequential(fg.nn.Linear(K, N), fg.nn.Linear(N, 32, precision="mxfp8").frozen())
    x, results = torch.randn(2, 3, K, requires_grad=True), []
    for run in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
        y = run(x)
        results.append([y, *torch.autograd.grad(y.square().sum(), (x, *model.parameters()))])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["fp8", "mxfp8", *FP4])
@torch.no_grad()
def test_a_frozen_layer_keeps_its_bits(precision):
    trained, x = fg.nn.Linear(K, N, bias=False, precision=precision), torch.randn(4, K).half()
    frozen, expected = trained.frozen(), trained(x)
    stored = io.BytesIO()
    torch.save(frozen, stored)
    stored.seek(0)
    layers = [frozen, torch.load(stored, weights_only=False)]
    layers += [copy.deepcopy(frozen).half(), copy.deepcopy(frozen).type(torch.float16)]
    for source in (frozen, trained):
        layers.append(copy.deepcopy(frozen).to("meta").to_empty(device="cpu"))
        layers[-1].load_state_dict(source.state_dict())
    for layer in layers:
        assert_same_bits(layer(x), expected)
    assert (frozen.weight.dtype, layers[2].weight.dtype) == (torch.float32, torch.float16)
    assert relative_error(frozen.weight, exact(trained.weight)) < 0.2


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="needs torch 2.8")
def test_fp4_values_may_have_torchs_own_type():
    (values, scales), x = fg.quantize(torch.randn(8, 64), "mxfp4"), torch.randn(2, 64)
    layer = fg.nn.FrozenLinear((values.view(torch.float4_e2m1fn_x2), scales))
    assert (layer.precision, layer.in_features) == ("mxfp4", 64)
    assert_same_bits(layer(x), fg.linear(x, (values, scales)))


def test_a_frozen_weight_can_be_read_but_not_edited():
    layer = fg.nn.Linear(8, 8).frozen()
    weight = layer.weight
    for edit in (
        lambda: operator.iadd(weight.data, 1),
        lambda: setattr(weight, "data", weight + 1),
        lambda: weight.detach()[0].zero_(),
        lambda: weight.T.zero_(),
        lambda: torch.mul(weight, 2, out=weight),
        lambda: operator.setitem(weight, 0, 1),
        layer.reset_parameters,
    ):
        with pytest.raises(fg.UnsupportedError, match="read-only copy"):
            edit()
    assert_same_bits(fg.linear(weight, weight), fg.linear(weight.clone(), weight.clone()))
    for own in (
        weight[[1, 2]],
        weight.to_sparse(),
        copy.deepcopy(weight),
        pickle.loads(pickle.dumps(weight)),
    ):
        assert type(own.zero_()) is torch.Tensor
    assert f"{weight[0, 0]:.2f}" == f"{weight[0, 0].item():.2f}"
    torch.nn.init.zeros_(torch.nn.Parameter(weight))


def test_a_frozen_layer_refuses_other_formats_and_newer_versions():
    fp8, mxfp8 = (fg.nn.Linear(32, 1, precision=name).frozen() for name in ("fp8", "mxfp8"))
    before, newer = fp8.weight, fg.nn.Linear(32, 1).frozen().state_dict()
    newer._metadata[""]["version"] = 2
    for state, message in [(mxfp8.state_dict(), "weight_scales: expected"), (newer, "newer")]:
        with pytest.raises(RuntimeError, match=message):
            fp8.load_state_dict(state)
    assert torch.equal(fp8.weight, before)


X, W = torch.ones(2, 8), torch.ones(4, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fg.linear([1.0], W), "x: expected a torch.Tensor"),
        (lambda: fg.linear(X.long(), W), "x: expected type"),
        (lambda: fg.linear(X[0, 0], W), "x: expected shape"),
        (lambda: fg.linear(torch.nested.as_nested_tensor([X, X]), W), "x: expected a dense"),
        (lambda: fg.linear(X[:, :7], W), "x: expected 8 features"),
        (lambda: fg.linear(X, None), "weight: expected a torch.Tensor"),
        (lambda: fg.linear(X, W[None]), "weight: expected shape"),
        (lambda: fg.linear(X, fg.quantize(W).values), "weight: expected type"),
        (lambda: fg.linear(X, (fg.quantize(W).values, torch.ones(3, 3))), "weight's scales: "),
        (lambda: fg.linear(X, W, 1.0), "bias: expected a torch.Tensor"),
        (lambda: fg.linear(X, W, torch.ones(3)), "bias: expected shape"),
        (lambda: fg.linear(X, W, precision="int3"), "precision: expected one of"),
        (lambda: fg.linear(X, fg.quantize(W), precision="mxfp4"), "precision: expected None"),
        (lambda: fg.nn.Linear(7, 4, precision="nvfp4"), "in_features: nvfp4 needs an even"),
        (lambda: fg.nn.FrozenLinear(W), "weight: expected a result of quantize"),
        (lambda: fg.nn.FrozenLinear(fg.quantize(W), True), "bias: expected a torch.Tensor"),
        (lambda: fg.nn.FrozenLinear(fg.quantize(W), dtype=torch.int8), "dtype: expected"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_mistakes_name_the_argument(call, message):
    with pytest.raises(fg.InvalidArgumentError, match=message):
        call()


def test_layers_ask_for_torch_only_when_used():
    program = """
        import sys
        sys.modules["torch"] = None
        import ferrogemm
        try:
            ferrogemm.linear
        except ferrogemm.UnavailableError as error:
            print(error)
    """
    assert "install torch to use ferrogemm.linear" in run_python("-c", program)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("block", "most"), [("block", 2), ("mxfp8", 2), ("mxfp4", 1), ("nvfp4", 1)]
)
def test_launches(block, most):
    x, weight = (torch.randn(rows, 512, dtype=torch.bfloat16, device="cuda") for rows in (16, 256))
    weight, bias = fg.quantize(weight, block), weight[:, 0].contiguous()
    fg.linear(x, weight, bias)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        fg.linear(x, weight, bias)
        torch.cuda.synchronize()
    kernels = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert 1 <= len(kernels) <= most, kernels
    assert all(name.startswith("ferrogemm") for name in kernels), kernels


@pytest.mark.parametrize("tokens", [3, 40])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_mxfp4_weights_may_take_fp8_activations(device, tokens, dtype):
    x = torch.randn(tokens, 512, dtype=dtype, device=device)
    weight = fg.quantize(torch.randn(136, 512, device=device), "mxfp4")
    exact = [fg.dequantize(q, out_dtype=torch.float32).double() for q in (fg.quantize(x), weight)]
    expected = exact[0] @ exact[1].T

    def layer(x):
        return fg.linear(x, weight, activation_format="token")

    for call in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True)):
        found = call(x)
        assert found.dtype == dtype
        assert (found - expected).norm() < (
            2.5e-3 if dtype == torch.bfloat16 else 5e-4
        ) * expected.norm()


@pytest.mark.parametrize(
    ("precision", "activation_format", "error"),
    [
        ("mxfp4", "mxfp4", fg.UnsupportedError),
        ("bf16", "token", fg.InvalidArgumentError),
        ("fp8", "fp7", fg.InvalidArgumentError),
    ],
)
def test_a_wrong_activation_format_is_named(precision, activation_format, error):
    x, weight = torch.randn(3, 128), torch.randn(8, 128)
    with pytest.raises(error, match=r"^activation_format:"):
        fg.linear(x, weight, precision=precision, activation_format=activation_format)


def test_int4_weights_take_no_quantized_activations():
    with pytest.raises(fg.UnsupportedError, match=r"^weight:.*INT4"):
        fg.linear(
            torch.randn(3, 128), torch.randn(8, 128), precision="int4", activation_format="token"
        )
