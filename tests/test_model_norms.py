"""A model's norms as one native call, which these tests allow on the CPU too."""

import copy
import pickle

import pytest
import torch
from accelerate import hooks
from torch.nn import Module, Parameter
from torch.nn.utils import parametrize, prune
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.mamba2.modeling_mamba2 import MambaRMSNormGated

import ferrogemm as fg
from ferrogemm._models import fused, norms
from oracle import assert_same_bits
from tiny_models import difference, load, tiny

WIDTH, EPS = 64, 1e-3


@pytest.fixture(autouse=True)
def _on_any_device(monkeypatch):
    monkeypatch.setattr(fused, "ALLOWS_CPU", True)
    with torch.no_grad():
        yield


class Custom(Module):
    def __init__(self, rule):
        super().__init__()
        self.weight, self.eps, self.rule = Parameter(torch.ones(WIDTH)), EPS, rule

    def forward(self, x):
        return self.rule(self, x.float()).to(x.dtype)


def plain(norm, x):
    return x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.weight


def optimized(norm, device="cpu", **policy):
    norm.weight.data.normal_()
    model = torch.nn.Sequential(norm, torch.nn.Linear(WIDTH, 16)).to(device, torch.bfloat16)
    fg.optimize_model(model, policy)
    return norm


def random(device):
    return torch.randn(2, 5, 3, WIDTH, dtype=torch.bfloat16, device=device)


def assert_fused(norm, x, eps=EPS):
    assert_same_bits(norm(x), fg.rms_norm(x, norm.weight, eps))


def is_fused(module):
    return isinstance(module, norms.FusedNorm)


@pytest.mark.parametrize(
    ("kind", "offset"), [(LlamaRMSNorm, 0), (Gemma2RMSNorm, 1), (torch.nn.RMSNorm, 0)]
)
def test_norms_run_the_kernel_and_keep_their_looks(device, kind, offset):
    norm, x = optimized(kind(WIDTH, EPS), device), random(device).transpose(1, 2)
    assert is_fused(norm)
    assert isinstance(norm, kind)
    assert (repr(norm), list(norm.state_dict())) == (repr(kind(WIDTH, EPS)), ["weight"])
    assert_same_bits(norm(x), fg.rms_norm(x, norm.weight, EPS, offset=offset))
    torch.testing.assert_close(norm(x), kind.forward(norm, x))
    assert norm(x).is_contiguous() == (kind is torch.nn.RMSNorm)


OTHER_RULES = {
    "centred": lambda norm, x: plain(norm, x - x.mean(-1, keepdim=True)),
    "clamped": lambda norm, x: plain(norm, x.clamp(-1e4, 1e4)),
    "eps outside": lambda norm, x: x / (x.square().mean(-1, True).sqrt() + norm.eps) * norm.weight,
    "fixed eps": lambda norm, x: torch.rms_norm(x, [WIDTH], norm.weight, EPS),
    "grouped": lambda norm, x: (
        torch.rms_norm(x.unflatten(-1, (2, -1)), [WIDTH // 2], None, norm.eps).flatten(-2)
        * norm.weight
    ),
    "scaled": lambda norm, x: plain(norm, x) * 1.0001,
    "dropout": lambda norm, x: torch.dropout(plain(norm, x), 0.1, norm.training),
    "in place": lambda norm, x: x.copy_(plain(norm, x)),
    "recording": lambda norm, x: setattr(norm, "last", x) or plain(norm, x),
    "images differ": lambda norm, x: plain(norm, x) if x.ndim != 4 else x,
}


@pytest.mark.parametrize("rule", OTHER_RULES)
def test_another_rule_is_left_alone(rule):
    assert not is_fused(optimized(Custom(OTHER_RULES[rule]).eval()))


def test_other_modules_and_policies_are_left_alone():
    for norm in CohereLayerNorm(WIDTH), torch.nn.LayerNorm(WIDTH, bias=False):
        assert not is_fused(optimized(norm))
    norm = optimized(Custom(plain))
    assert is_fused(norm)
    for policy in {"fuse_norms": False}, {"training": True}, {"precision": "bf16"}:
        assert type(optimized(norm, **policy)) is Custom


def test_other_calls_run_the_modules_own_code(device, monkeypatch):
    norm, x = optimized(MambaRMSNormGated(WIDTH, EPS), device), random(device)
    own = MambaRMSNormGated.forward(norm, x)
    assert not torch.equal(norm(x), own)
    assert_same_bits(norm(x, x), MambaRMSNormGated.forward(norm, x, x))
    assert_same_bits(norm(x, gate=x), norm(x, x))
    assert_same_bits(norm(x.as_subclass(type("Sub", (torch.Tensor,), {}))), own)
    assert_same_bits(torch.vmap(norm)(x), own)
    assert_same_bits(torch.compile(norm, backend="eager", fullgraph=True)(x), own)
    assert norm(x.half()).dtype == torch.float32
    assert norm(x[..., :1]).shape == x.shape
    with torch.autocast(device, torch.bfloat16):
        assert_same_bits(norm(x), MambaRMSNormGated.forward(norm, x))
    with torch.enable_grad():
        assert norm(x).requires_grad
    monkeypatch.setattr(fused, "ALLOWS_CPU", False)
    assert torch.equal(norm(x), own) == (device == "cpu")


def test_later_changes_count(device, monkeypatch):
    norm, x = optimized(Custom(plain), device), random(device)
    norm.weight, norm.eps = Parameter(norm.weight * 3), 0.5
    assert_fused(norm.train().float(), x, 0.5)
    assert is_fused(norm)
    with monkeypatch.context() as patch:
        patch.setattr(Custom, "forward", lambda _, x: x)
        assert norm(x) is x
    norm.rule = lambda _, x: x
    assert_same_bits(norm(x), x)


def test_copies_and_hooks(device):
    norm, x, seen = LlamaRMSNorm(WIDTH, EPS), random(device), []
    hooks.add_hook_to_module(norm, hooks.AlignDevicesHook(device))
    assert_fused(optimized(norm, device), x)
    twins = copy.deepcopy(norm), pickle.loads(pickle.dumps(hooks.remove_hook_from_module(norm)))
    for twin in twins:
        twin.weight.mul_(3)
        assert_fused(twin, x)
    norm.register_forward_hook(lambda *_: seen.append(1))
    assert_fused(norm, x)
    assert seen == [1]


def test_optimizing_and_loading_treat_norms_alike(tmp_path, native_calls, device):
    tiny("qwen3").save_pretrained(tmp_path / "wide")
    model = load(tmp_path / "wide", dtype=torch.bfloat16, device_map=device)
    for name, weight in model.named_parameters():
        weight.mul_(torch.rand_like(weight) + 0.5 if "norm" in name else 1)
    fg.optimize_model(model, "fp8")
    model.save_pretrained(tmp_path / "fp8")
    loaded = load(tmp_path / "fp8", device_map=device)
    fg.patch_transformers(fuse_norms=False)
    unfused = load(tmp_path / "fp8", device_map=device)
    fg.patch_transformers()
    assert [sum(map(is_fused, each.modules())) for each in (model, loaded, unfused)] == [5, 5, 0]
    assert difference(loaded, model) == 0 < difference(unfused, model) < 0.1


def test_a_new_attribute_ends_the_fusing():
    norm, x = optimized(Gemma2RMSNorm(WIDTH, EPS)), random("cpu")
    norm._norm = lambda x: x
    assert not is_fused(norm)
    assert_same_bits(norm(x), Gemma2RMSNorm.forward(norm, x))


def test_a_copy_follows_a_patched_forward(monkeypatch):
    norm, x, usual = optimized(LlamaRMSNorm(WIDTH, EPS)), random("cpu"), LlamaRMSNorm.forward
    monkeypatch.setattr(LlamaRMSNorm, "forward", lambda norm, x: 2 * usual(norm, x))
    assert_same_bits(copy.deepcopy(norm)(x), 2 * usual(norm, x))


@pytest.mark.parametrize("guard", [torch.nan_to_num, lambda x: x.clamp(-65504, 65504)])
def test_norms_that_guard_their_input_are_left_alone(guard):
    assert not is_fused(optimized(Custom(lambda norm, x: plain(norm, guard(x)))))


def test_a_hook_may_end_the_fusing():
    norm, x = optimized(LlamaRMSNorm(WIDTH, EPS)), random("cpu")
    norm.register_forward_pre_hook(lambda norm, _: setattr(norm, "calls", 1))
    assert_same_bits(norm(x), LlamaRMSNorm.forward(norm, x))
    pruned = prune.l1_unstructured(optimized(LlamaRMSNorm(WIDTH, EPS)), "weight", 0.5)
    torch.testing.assert_close(pruned(x), LlamaRMSNorm.forward(pruned, x))


def test_unfusing_keeps_parametrizations_and_modules_made_from_the_class():
    norm, x = optimized(LlamaRMSNorm(WIDTH, EPS)), random("cpu")
    twin = type(norm)(WIDTH).bfloat16()
    twin.variance_epsilon = EPS
    parametrize.register_parametrization(norm, "weight", torch.nn.Tanh())
    for module in norm, twin:
        optimized(module, fuse_norms=False)
        assert_same_bits(module(x), LlamaRMSNorm.forward(module, x))
    assert norm.weight.abs().max() <= 1


def test_whatever_replaces_torchs_call_sees_a_fused_norm(monkeypatch):
    norm, seen, usual = optimized(LlamaRMSNorm(WIDTH, EPS)), [], Module.__call__

    def recording(module, *args):
        seen.append(module)
        return usual(module, *args)

    monkeypatch.setattr(Module, "__call__", recording)
    assert_fused(norm, random("cpu"))
    assert seen == [norm]
