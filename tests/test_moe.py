"""`ferrogemm.moe`."""

import pytest
import torch

import ferrogemm
from oracle import E4M3, TOKEN, assert_same_bits, each, exact, quantized, relative_error

# A few activations round the other way. Not requantizing them would cost 2.6%.
TOLERANCE = 0.012


def layer(device, tokens=40, top_k=3, experts=4, total=4, hidden=256, intermediate=128):
    def weights(rows, cols):
        scales = (torch.rand(experts, -(-rows // 128), -(-cols // 128)) + 0.5) / cols**0.5
        return torch.randn(experts, rows, cols).to(E4M3), scales

    routing = torch.rand(tokens, total).topk(top_k)
    parts = {
        "tokens": torch.randn(tokens, hidden).bfloat16(),
        "ids": routing.indices,
        "weights": routing.values,
        "gate_up": weights(2 * intermediate, hidden),
        "down": weights(hidden, intermediate),
    }
    return {name: each(part, lambda tensor: tensor.to(device)) for name, part in parts.items()}


def expected(tokens, ids, weights, gate_up, down, first_expert=0, up_first=False, clamp=torch.inf):
    x = exact(quantized(tokens, TOKEN))
    total = torch.zeros_like(x)
    for expert, (first, second) in enumerate(zip(exact(gate_up), exact(down)), first_expert):
        halves = (x @ first.T).chunk(2, dim=1)
        gate, up = reversed(halves) if up_first else halves
        activated = torch.nn.functional.silu(gate.clamp(max=clamp)) * up.clamp(-clamp, clamp)
        shares = (exact(weights) * (ids.cpu() == expert)).sum(dim=1, keepdim=True)
        total += shares * (exact(quantized(activated, TOKEN)) @ second.T)
    return total


@pytest.mark.parametrize("options", [{}, {"up_first": True}, {"clamp": 0.5}])
@pytest.mark.parametrize("sizes", [{}, {"tokens": 400}, {"hidden": 200, "intermediate": 72}])
def test_layer_matches_float64(device, sizes, options):
    inputs = layer(device, **sizes)
    out = ferrogemm.moe(**inputs, **options)
    assert (out.dtype, out.device.type) == (torch.bfloat16, device)
    assert relative_error(out, expected(**inputs, **options)) < TOLERANCE
    assert_same_bits(ferrogemm.moe(**inputs, **options), out)


def test_only_local_experts_count(device):
    inputs = layer(device, total=12)
    inputs["ids"][0] = torch.tensor([-1, 12, 2**32 + 4])
    out = ferrogemm.moe(**inputs, first_expert=4, total_experts=12)
    assert relative_error(out, expected(**inputs, first_expert=4)) < TOLERANCE
    assert not out[0].any()


def test_fp8_tokens_give_the_same_bits(device):
    inputs = layer(device)
    fp8 = {**inputs, "tokens": ferrogemm.quantize(inputs["tokens"])}
    assert_same_bits(ferrogemm.moe(**fp8), ferrogemm.moe(**inputs))


@pytest.mark.parametrize("shape", [(), (4, 1, 1)])
def test_one_scale_for_a_tensor_or_an_expert(device, shape):
    inputs = layer(device)
    for name in ("gate_up", "down"):
        inputs[name] = inputs[name][0], ((torch.rand(shape) + 0.5) / 16).to(device)
    assert relative_error(ferrogemm.moe(**inputs), expected(**inputs)) < TOLERANCE


def test_result_types(device):
    inputs = layer(device)
    wide = ferrogemm.moe(**inputs, out_dtype=torch.float32)
    out = torch.empty(256, 40, dtype=torch.float16, device=device).T
    assert ferrogemm.moe(**inputs, out=out) is out
    assert_same_bits(out, wide.cpu().half())
    assert ferrogemm.moe(**{**inputs, "tokens": out}).dtype == torch.float16


def test_no_tokens(device):
    inputs = layer(device, tokens=0)
    inputs["ids"], inputs["weights"] = ferrogemm.route(torch.empty(0, 4, device=device), 3)
    assert ferrogemm.moe(**inputs).shape == (0, 256)


@pytest.mark.parametrize("plan", ["unfused", "fused"])
def test_either_way_to_activate(device, plan):
    inputs = layer(device)
    out = torch.empty_like(inputs["tokens"])
    ferrogemm.moe(**inputs, total_experts=4, out=out, settings=ferrogemm.Settings()._forcing(plan))
    assert relative_error(out, expected(**inputs)) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [8, 600])
def test_a_graph_follows_new_routing(tokens):
    inputs, logits = layer("cuda", tokens), torch.zeros(tokens, 4, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        inputs["ids"], inputs["weights"] = ferrogemm.route(logits, 2)
        out = ferrogemm.moe(**inputs)
    for skew in (0, 9):
        new_logits = torch.randn(tokens, 4) + skew * torch.arange(4)
        logits.copy_(new_logits)
        graph.replay()
        assert inputs["ids"].tolist() == new_logits.topk(2).indices.tolist()
        assert relative_error(out, expected(**inputs)) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [3, 2000])
def test_scratch_memory_is_as_documented(tokens):
    inputs = layer("cuda", tokens)
    out = ferrogemm.moe(**inputs)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ferrogemm.moe(**inputs, out=out)
    hidden, intermediate, fp8 = 256, 128, 33 / 32
    per_slot = 4 + fp8 * intermediate + max(2 * hidden, fp8 * hidden + 8 * intermediate)
    # torch's allocator may hand out up to 1 MiB more than it was asked for.
    assert 0 < torch.cuda.max_memory_allocated() - before < 3 * tokens * per_slot + 2**20 + 4096


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("tokens", lambda x: {"tokens": x["tokens"][0]}),
        ("tokens' scales", lambda x: {"tokens": x["tokens"].to(E4M3)}),
        ("ids", lambda x: {"ids": x["ids"].tolist()}),
        ("weights", lambda x: {"weights": x["weights"][:, :2]}),
        ("gate_up", lambda x: {"gate_up": x["down"]}),
        ("down's scales", lambda x: {"down": (x["down"][0], x["gate_up"][1])}),
        ("first_expert", lambda x: {"first_expert": -1}),
        ("total_experts", lambda x: {"total_experts": 3}),
        ("clamp", lambda x: {"clamp": -1.0}),
        ("activation", lambda x: {"activation": 1}),
        ("situ_betas", lambda x: {"situ_betas": (4.0, 25.0)}),
        ("situ_betas", lambda x: {"activation": "situ", "situ_betas": (4.0,)}),
        ("activation_format", lambda x: {"activation_format": 8}),
        ("gate_up_bias", lambda x: {"gate_up_bias": torch.zeros(4, 128)}),
        ("down_bias", lambda x: {"down_bias": torch.zeros(256)}),
        ("shared_down", lambda x: {"shared_gate_up": x["tokens"]}),
        ("shared_gate_up", lambda x: {"shared_gate_up": x["gate_up"], "shared_down": x["down"]}),
        ("out", lambda x: {"down_bias": (out := torch.zeros(40, 256))[:4], "out": out}),
        ("out", lambda x: {"out": x["tokens"]}),
    ],
)
def test_bad_layers_name_the_argument(name, change):
    inputs = layer("cpu")
    with pytest.raises(ferrogemm.InvalidArgumentError, match=f"^{name}:"):
        ferrogemm.moe(**{**inputs, **change(inputs)})


def test_every_limit_names_its_argument():
    with pytest.raises(ferrogemm.InvalidArgumentError, match=r"^ids: .*32"):
        ferrogemm.moe(**layer("cpu", hidden=8, intermediate=8, top_k=33, total=40))
    with pytest.raises(ferrogemm.UnsupportedError, match=r"4096 local experts.*gate_up"):
        ferrogemm.moe(**layer("cpu", hidden=8, intermediate=8, experts=4097))
