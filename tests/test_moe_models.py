"""`ferrogemm.moe` against the expert modules of transformers, which run in float64."""

import importlib

import pytest
import torch
import transformers

import ferrogemm as fg
from oracle import each, exact, relative_error

TOKENS, EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 24, 4, 2, 192, 96
# What rounding costs, to BF16, to FP16, or twice to FP8.
BF16, FP16, FP8 = 0.004, 0.0005, 0.06

pytestmark = pytest.mark.usefixtures("_without_gradients")


@pytest.fixture
def _without_gradients():
    with torch.no_grad():
        yield


def module(model, name, config, **fields):
    """Its weights give gates a spread of about four, so that clamps matter."""
    modeling = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    settings = getattr(transformers, config)(hidden_size=HIDDEN, **fields)
    settings._experts_implementation = "eager"
    made = getattr(modeling, name)(settings).double()
    for key, parameter in made.named_parameters():
        spread = 1 if key.endswith("bias") else 4 if "_proj" in key else 1
        parameter.copy_(torch.randn(parameter.shape) * spread)
        if not key.endswith("bias"):
            parameter.copy_((parameter / HIDDEN**0.5).bfloat16())
    return made


def coded(parameter, format, device):
    """An operand in this format or type, which the module then holds too."""
    if isinstance(format, str):
        operand = fg.quantize(parameter.float().contiguous(), format)
        parameter.copy_(fg.dequantize(operand, out_dtype=torch.float32))
    else:
        operand = parameter.to(format)
        parameter.copy_(operand)
    return each(operand, lambda tensor: tensor.to(device))


def shared_expert(mlp, format, device):
    gated = hasattr(mlp, "gate_proj")
    projections = [mlp.gate_proj.weight, mlp.up_proj.weight] if gated else [mlp.up_proj.weight]
    stacked = torch.cat(projections)
    gate_up = coded(stacked, format, device)
    for projection, part in zip(projections, stacked.chunk(len(projections))):
        projection.copy_(part)
    return {"shared_gate_up": gate_up, "shared_down": coded(mlp.down_proj.weight, format, device)}


def batch(dtype=torch.bfloat16):
    weights, ids = torch.rand(TOKENS, EXPERTS).topk(TOP_K)
    return torch.randn(TOKENS, HIDDEN).to(dtype), ids, weights


def run(device, inputs, *experts, **options):
    inputs = [tensor.to(device) for tensor in inputs]
    return fg.moe(*inputs, *experts, **options, out_dtype=torch.float32)


def reference(experts, inputs):
    x, ids, weights = inputs
    return experts(exact(x), ids, exact(weights))


def stacks(experts, format, device):
    return [coded(weights, format, device) for weights in (experts.gate_up_proj, experts.down_proj)]


@pytest.mark.parametrize(("activation_format", "tolerance"), [(None, BF16), ("token", FP8)])
def test_gpt_oss(device, activation_format, tolerance):
    sizes = {"num_local_experts": EXPERTS, "intermediate_size": INTERMEDIATE}
    experts, inputs = module("gpt_oss", "GptOssExperts", "GptOssConfig", **sizes), batch()
    found = run(
        device,
        inputs,
        coded(experts.gate_up_proj.mT, "mxfp4", device),
        coded(experts.down_proj.mT, "mxfp4", device),
        activation="swiglu_oai",
        clamp=7.0,
        interleaved=True,
        gate_up_bias=coded(experts.gate_up_proj_bias, torch.bfloat16, device),
        down_bias=coded(experts.down_proj_bias, torch.bfloat16, device),
        activation_format=activation_format,
    )
    assert relative_error(found, reference(experts, inputs)) < tolerance


def test_minimax_m3_has_that_activation_on_halves(device):
    sizes = {"num_local_experts": EXPERTS, "intermediate_size": INTERMEDIATE}
    experts = module("minimax_m3_vl", "MiniMaxM3VLExperts", "MiniMaxM3VLTextConfig", **sizes)
    inputs, weights = batch(), stacks(experts, "mxfp8", device)
    found = run(device, inputs, *weights, activation="swiglu_oai", clamp=experts.swiglu_limit)
    assert relative_error(found, reference(experts, inputs)) < FP8


@pytest.mark.parametrize(("shared_format", "tolerance"), [(torch.bfloat16, BF16), ("block", FP8)])
def test_deepseek_v4(device, shared_format, tolerance):
    sizes = {"n_routed_experts": EXPERTS, "moe_intermediate_size": INTERMEDIATE}
    experts, mlp = (
        module("deepseek_v4", name, "DeepseekV4Config", **sizes)
        for name in ("DeepseekV4Experts", "DeepseekV4MLP")
    )
    inputs, shared = batch(), shared_expert(mlp, shared_format, device)
    found = run(device, inputs, *stacks(experts, "mxfp4", device), clamp=experts.limit, **shared)
    assert relative_error(found, reference(experts, inputs) + mlp(exact(inputs[0]))) < tolerance


def test_nemotron(device):
    sizes = {"n_routed_experts": EXPERTS, "moe_intermediate_size": INTERMEDIATE}
    experts, mlp = (
        module("nemotron_h", name, "NemotronHConfig", intermediate_size=160, **sizes)
        for name in ("NemotronHExperts", "NemotronHMLP")
    )
    weights = [coded(weights, "nvfp4", device) for weights in (experts.up_proj, experts.down_proj)]
    inputs, shared = batch(), shared_expert(mlp, "nvfp4", device)
    found = run(device, inputs, *weights, activation="relu2", **shared)
    assert relative_error(found, reference(experts, inputs) + mlp(exact(inputs[0]))) < BF16


@pytest.mark.parametrize(
    ("ours", "theirs"), [("geglu_tanh", "gelu_pytorch_tanh"), ("geglu", "gelu")]
)
def test_gemma_4(device, ours, theirs):
    sizes = {"num_experts": EXPERTS, "moe_intermediate_size": INTERMEDIATE}
    experts = module(
        "gemma4", "Gemma4TextExperts", "Gemma4TextConfig", hidden_activation=theirs, **sizes
    )
    inputs = batch(torch.float16)
    found = run(device, inputs, *stacks(experts, torch.float16, device), activation=ours)
    assert relative_error(found, reference(experts, inputs)) < FP16


@pytest.mark.parametrize(("format", "tolerance"), [(torch.bfloat16, BF16), ("row", FP8)])
def test_llama_4(device, format, tolerance):
    sizes = {"num_local_experts": EXPERTS, "intermediate_size": INTERMEDIATE}
    layer, (x, *_) = module("llama4", "Llama4TextMoe", "Llama4TextConfig", **sizes), batch()
    experts = layer.experts.gate_up_proj, layer.experts.down_proj
    weights = [coded(stack.mT, format, device) for stack in experts]
    shared = shared_expert(layer.shared_expert, torch.bfloat16, device)
    expected, logits = layer(exact(x))
    best, ids = logits.float().topk(layer.top_k)
    found = run(device, (x, ids, best.sigmoid()), *weights, weights_on_input=True, **shared)
    assert relative_error(found, expected) < tolerance


def test_qwen_gates_its_shared_expert(device):
    sizes = {"num_experts": EXPERTS, "num_experts_per_tok": TOP_K}
    sizes |= {"moe_intermediate_size": INTERMEDIATE, "shared_expert_intermediate_size": 40}
    layer, (x, *_) = (
        module("qwen2_moe", "Qwen2MoeSparseMoeBlock", "Qwen2MoeConfig", **sizes),
        batch(),
    )
    _, weights, ids = layer.gate(exact(x))
    found = run(
        device,
        (x, ids, weights.float()),
        *stacks(layer.experts, torch.bfloat16, device),
        **shared_expert(layer.shared_expert, torch.bfloat16, device),
        shared_weights=layer.shared_expert_gate(exact(x)).sigmoid()[:, 0].float().to(device),
    )
    assert relative_error(found, layer(exact(x)[None])[0]) < BF16


@pytest.mark.parametrize("betas", [None, (1.0, 3.0)])
def test_kimi_k3(device, betas):
    """transformers lacks the model, so another's experts get its activation."""

    def situ(projected):
        (gate, up), (gate_beta, up_beta) = projected.chunk(2, dim=-1), betas or (4, 25)
        return (
            gate_beta * (gate / gate_beta).tanh() * gate.sigmoid() * up_beta * (up / up_beta).tanh()
        )

    sizes = {"n_routed_experts": EXPERTS, "moe_intermediate_size": INTERMEDIATE}
    experts, inputs = (
        module("deepseek_v4", "DeepseekV4Experts", "DeepseekV4Config", **sizes),
        batch(),
    )
    experts._apply_gate = situ
    found = run(
        device, inputs, *stacks(experts, "mxfp4", device), activation="situ", situ_betas=betas
    )
    assert relative_error(found, reference(experts, inputs)) < BF16
