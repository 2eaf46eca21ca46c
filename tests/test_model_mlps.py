"""A model's gated MLPs as one native call, which these tests allow on the CPU too."""

import copy
import io
from types import SimpleNamespace

import pytest
import torch
from torch.nn import Linear, Module
from torch.nn.functional import silu
from transformers.activations import SiLUActivation
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4MLP
from transformers.models.gemma2.modeling_gemma2 import Gemma2MLP
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.models.phi3.modeling_phi3 import Phi3MLP

import ferrogemm as fg
from ferrogemm._models import fused, mlps
from oracle import assert_same_bits
from tiny_models import IDS, difference, load, tiny

HIDDEN, WIDTH = 128, 200


@pytest.fixture(autouse=True)
def _on_any_device(monkeypatch):
    monkeypatch.setattr(fused, "ALLOWS_CPU", True)
    with torch.no_grad():
        yield


class Custom(Module):
    """Its names say nothing, and its up comes first."""

    def __init__(self, rule):
        super().__init__()
        self.c, self.b = Linear(WIDTH, HIDDEN), Linear(HIDDEN, WIDTH)
        self.a, self.rule, self.seen = Linear(HIDDEN, WIDTH), rule, []

    def forward(self, x):
        return self.rule(self, x)


def plain(mlp, x):
    return mlp.c(silu(mlp.a(x)) * mlp.b(x))


def made(kind=LlamaMLP, act="silu", **fields):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": WIDTH, "mlp_bias": True}
    return kind(SimpleNamespace(**sizes, hidden_act=act, hidden_activation=act, **fields))


def optimized(mlp, device="cpu", **policy):
    fg.optimize_model(mlp.eval().to(device, torch.bfloat16), policy)
    return mlp


def random(device="cpu", tokens=10):
    return 4 * torch.randn(2, tokens, HIDDEN, dtype=torch.bfloat16, device=device)


def unpickled(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def is_fused(module):
    return isinstance(module, mlps.FusedMlp)


def by_hand(gate, up, down, activation="swiglu", clamp=None):
    format = "token" if down.precision == "fp8" else None
    hidden = fg.activate(gate, up, activation, clamp=clamp, format=format)
    return fg.linear(hidden, down.quantized_weight, down.bias, out_dtype=gate.dtype)


def assert_fused(mlp, x, *options):
    assert_same_bits(mlp(x), by_hand(mlp.gate_proj(x), mlp.up_proj(x), mlp.down_proj, *options))


def assert_unfused(mlp, x):
    assert_same_bits(mlp(x), LlamaMLP.forward(mlp, x))


def assert_near_its_own_code(mlp, x):
    found, own = mlp(x).float(), mlp._unfused.forward(mlp, x).float()
    assert 0 < (found - own).norm() < 0.03 * own.norm()


@pytest.mark.parametrize(
    ("kind", "act", "precision", "options"),
    [
        (LlamaMLP, "silu", "fp8", ["swiglu"]),
        (LlamaMLP, "gelu", "nvfp4", ["geglu"]),
        (Gemma2MLP, "gelu_pytorch_tanh", "mxfp8", ["geglu_tanh"]),
        (DeepseekV4MLP, "silu", "int4", ["swiglu", 1.5]),
    ],
)
def test_mlps_run_the_kernel_and_keep_their_looks(device, kind, act, precision, options):
    mlp, twin = (made(kind, act, swiglu_limit=1.5) for _ in range(2))
    optimized(mlp, device, precision=precision)
    optimized(twin, device, precision=precision, fuse_norms=False)
    assert (is_fused(mlp), isinstance(mlp, kind), type(twin)) == (True, True, kind)
    assert (repr(mlp), list(mlp.state_dict())) == (repr(twin), list(twin.state_dict()))
    for tokens in 1, 10:
        assert_fused(mlp, random(device, tokens), *options)
    assert_near_its_own_code(mlp, random(device))
    assert mlp(random(device, 0)).shape == (2, 0, HIDDEN)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_joined_projection(device, dtype):
    mlp, x = optimized(made(Phi3MLP), device).to(dtype), random(device).to(dtype)
    assert_same_bits(mlp(x), by_hand(*mlp.gate_up_proj(x).chunk(2, -1), mlp.down_proj))
    assert_same_bits(mlp(x[0, 0]), mlp(x[:1, :1])[0, 0])
    assert_near_its_own_code(mlp, x.bfloat16())


def test_the_trial_finds_each_layers_part():
    mlp, x = optimized(Custom(plain)), random()
    assert_same_bits(mlp(x), by_hand(mlp.a(x), mlp.b(x), mlp.c))


OTHER_RULES = {
    "residual": lambda mlp, x: plain(mlp, x) + x,
    "scaled input": lambda mlp, x: plain(mlp, x * 1.0001),
    "scaled gate": lambda mlp, x: mlp.c(silu(mlp.a(x) * 1.001) * mlp.b(x)),
    "scaled result": lambda mlp, x: plain(mlp, x) * 1.0001,
    "relu": lambda mlp, x: mlp.c(mlp.a(x).relu() * mlp.b(x)),
    "guarded": lambda mlp, x: mlp.c((silu(mlp.a(x)) * mlp.b(x)).nan_to_num()),
    "guarded result": lambda mlp, x: plain(mlp, x).clamp(-65504, 65504),
    "dropout": lambda mlp, x: torch.dropout(plain(mlp, x), 0.1, mlp.training),
    "in place": lambda mlp, x: x.copy_(plain(mlp, x)),
    "pair": lambda mlp, x: (plain(mlp, x), None),
    "recording": lambda mlp, x: mlp.seen.append(x) or plain(mlp, x),
    "reads a weight": lambda mlp, x: mlp.c(silu(mlp.a(x)) * (x @ mlp.b.weight.T.to(x))),
    "tokens mix": lambda mlp, x: plain(mlp, x if x.ndim != 3 else x.flip(1)),
}


@pytest.mark.parametrize("rule", OTHER_RULES)
def test_another_rule_is_left_alone(rule):
    assert not is_fused(optimized(Custom(OTHER_RULES[rule])))


def test_other_policies_are_left_alone():
    for policy in {"training": True}, {"precision": "bf16"}, {"overrides": {"up_proj": None}}:
        assert type(optimized(made(), **policy)) is LlamaMLP


def test_other_calls_run_the_modules_own_code(device, monkeypatch):
    mlp, x = optimized(made(), device), random(device)
    own = LlamaMLP.forward(mlp, x)
    assert not torch.equal(mlp(x), own)
    assert_same_bits(mlp(x=x), own)
    assert_same_bits(mlp(x.as_subclass(type("Sub", (torch.Tensor,), {}))), own)
    assert_same_bits(torch.compile(mlp, backend="eager", fullgraph=True)(x), own)
    assert_unfused(mlp, x.transpose(0, 1))
    with torch.autocast(device, torch.float16):
        assert_unfused(mlp, x)
    with pytest.raises(fg.InvalidArgumentError, match="128 features"):
        mlp(x[..., :64])
    with torch.enable_grad():
        mlp.requires_grad_(False).down_proj.bias.requires_grad_()
        assert mlp(x).requires_grad
        assert mlp.requires_grad_(False)(x.clone().requires_grad_()).requires_grad
    monkeypatch.setattr(fused, "ALLOWS_CPU", False)
    assert torch.equal(mlp(x), own) == (device == "cpu")


def doubling(module, _, output):
    return 2 * output


CHANGES = {
    "hook on the gate": lambda mlp: mlp.gate_proj.register_forward_hook(doubling),
    "hook on the down": lambda mlp: mlp.down_proj.register_forward_pre_hook(lambda _, x: -x[0]),
    "hook on the activation": lambda mlp: mlp.act_fn.register_forward_hook(doubling),
    "new activation": lambda mlp: setattr(mlp, "act_fn", torch.nn.ReLU()),
    "no activation module": lambda mlp: delattr(mlp, "act_fn") or setattr(mlp, "act_fn", abs),
    "activation's option": lambda mlp: setattr(mlp.act_fn, "act", torch.relu),
    "activation's forward": lambda mlp: setattr(mlp.act_fn, "forward", torch.relu),
    "wrapped layer": lambda mlp: setattr(mlp, "up_proj", torch.nn.Sequential(mlp.up_proj)),
    "plain layer": lambda mlp: setattr(mlp, "up_proj", Linear(HIDDEN, WIDTH).bfloat16()),
    "new child": lambda mlp: mlp.add_module("extra", torch.nn.ReLU()),
    "option": lambda mlp: setattr(mlp, "intermediate_size", 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_later_changes_count(change):
    mlp, x = optimized(made(act="gelu")), random()
    CHANGES[change](mlp)
    assert_unfused(mlp, x)


def test_patches_and_global_hooks_count(monkeypatch):
    mlp, x, seen, usual = optimized(made()), random(), [], Module.__call__
    with torch.nn.modules.module.register_module_forward_hook(lambda it, *_: seen.append(it)):
        mlp(x)
    with monkeypatch.context() as patch:
        patch.setattr(Module, "__call__", lambda it, x: seen.append(it) or usual(it, x))
        mlp(x)
    assert len(seen) == 10
    assert_fused(mlp, x)
    monkeypatch.setattr(SiLUActivation, "forward", lambda _, x: x.relu())
    for each in mlp, copy.deepcopy(mlp), unpickled(mlp):
        assert_unfused(each, x)


def test_copies_and_its_own_hooks_stay_fused():
    # The second takes the first's trial, but has an activation of its own.
    pair = optimized(torch.nn.Sequential(*(made(act="gelu_pytorch_tanh") for _ in range(2))))
    mlp, x, seen = pair[1], random(), []
    for twin in copy.deepcopy(mlp), unpickled(mlp):
        twin.up_proj.weight_scales.mul_(3)
        assert_fused(twin.train(), x, "geglu_tanh")
    mlp.register_forward_hook(lambda *_: seen.append(1))
    with torch.inference_mode():
        assert_fused(mlp, x, "geglu_tanh")
    assert seen == [1]


@pytest.mark.parametrize("kind", ["llama", "gemma2", "phi3"])
def test_optimizing_and_loading_treat_mlps_alike(tmp_path, native_calls, device, kind):
    model = tiny(kind, pad_token_id=None, eos_token_id=0)
    model.save_pretrained(tmp_path / "wide")
    model = load(tmp_path / "wide", dtype=torch.bfloat16, device_map=device)
    fg.optimize_model(model, "fp8")
    model.save_pretrained(tmp_path / "fp8")
    loaded = load(tmp_path / "fp8", device_map=device)
    assert [sum(map(is_fused, each.modules())) for each in (model, loaded)] == [1, 1]
    assert difference(loaded, model) == 0
    fused.unfuse(loaded.model.layers[0].mlp)
    assert 0 < difference(loaded, model) < 0.05


def test_lora_adapters_count():
    peft = pytest.importorskip("peft")
    model = optimized(tiny("llama"))
    before = model(IDS).logits
    config = peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    assert (adapted(IDS).logits - before).norm() > 0.1 * before.norm()
    assert_same_bits(adapted.unload()(IDS).logits, before)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 40])
def test_a_graph_replays_a_fused_mlp(tokens):
    mlp, x, graph = optimized(made(), "cuda"), random("cuda", tokens), torch.cuda.CUDAGraph()
    mlp(x)
    with torch.cuda.graph(graph):
        y = mlp(x)
    x.copy_(random("cuda", tokens))
    graph.replay()
    assert_same_bits(y, by_hand(mlp.gate_proj(x), mlp.up_proj(x), mlp.down_proj))
