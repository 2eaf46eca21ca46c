"""The plugin in vLLM's real models, loaded by its real loader."""

from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
from checkpoints import LAYOUTS, assert_close, checkpoint
from vllm_rig import DEVICE, attend_without_a_cache, loaded

# isort: split
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor import model_loader
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.model_loader import base_loader, reload
from vllm.model_executor.models.qwen3_moe import Qwen3MoeSparseMoeBlock

from ferrogemm import _native
from ferrogemm._engines.vllm import logger, register
from folders import read

PARALLELISMS = {
    "one rank": {},
    "tensor": {"ranks": 2},
    "expert": {"ranks": 2, "enable_expert_parallel": True},
}


@pytest.fixture
def said(monkeypatch):
    """The plugin's lines in the log."""
    lines = []
    monkeypatch.setattr(logger, "handle", lambda record: lines.append(record.getMessage()))
    return lines


def feed_forwards(model, x):
    x = x.to(DEVICE, model.lm_head.weight.dtype)
    return torch.stack([layer.mlp(x.clone()).float().cpu() for layer in model.model.layers])


@torch.no_grad()
def assert_ranks_add_up(folder, reference, format, ranks=1, **arguments):
    x = torch.randn(21, reference.config.hidden_size).bfloat16().float()
    total = 0
    for rank in range(ranks):
        with loaded(folder, rank, ranks, **arguments) as model:
            total += feed_forwards(model, x)
    for found, layer in zip(total, reference.model.layers):
        expected = layer.mlp(x[None])
        assert_close(found, (expected[0] if isinstance(expected, tuple) else expected)[0], format)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_ranks_of_each_layout_add_up_to_the_whole(layout, tmp_path, said):
    (folder, reference), format = checkpoint(tmp_path, layout), LAYOUTS[layout][1]
    for arguments in PARALLELISMS.values():
        assert_ranks_add_up(folder, reference, format, **arguments)
    (line,) = set(said)
    taken, left = line.split(" Left on vLLM: ")
    assert f"1 x experts ({format}), 1 x router (softmax)" in taken
    assert left == ("6 x linear (not quantized)." if layout == "bf16" else "none.")


@pytest.mark.parametrize(("kind", "format"), [("deepseek_v3", "block"), ("gpt_oss", "mxfp4")])
def test_other_models_experts_and_routers(kind, format, tmp_path, said):
    folder, reference = checkpoint(tmp_path, format, kind)
    for arguments in PARALLELISMS.values():
        assert_ranks_add_up(folder, reference, format, **arguments)
    taken, _ = said[-1].split(" Left on vLLM: ")
    assert f"experts ({format})" in taken
    assert "router" in taken


def hidden_states(model, ids):
    return model(ids.to(DEVICE), torch.arange(len(ids), device=DEVICE)).float().cpu()


@pytest.mark.parametrize("layout", ["block", "int4"])
def test_a_compiled_model_joins_norms_ropes_and_mlps(layout, tmp_path, monkeypatch):
    monkeypatch.setattr(Attention, "forward", attend_without_a_cache)
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    (folder, reference), calls = checkpoint(tmp_path, layout), []

    def noted(x, residual, norm, eps, weight, bias, down, settings, call=_native.sublayer):
        parts = {"add": residual, "norm": norm, "linear": weight, "down": down}
        calls.append(" ".join(name for name, part in parts.items() if part is not None))
        return call(x, residual, norm, eps, weight, bias, down, settings)

    def noted_rope(query, *arguments, call=_native.rope, **options):
        # A copy would cost a launch.
        assert len(query) == 1 or not query.is_contiguous()
        calls.append("norm rope" if "key_weight" in options else "rope")
        return call(query, *arguments, **options)

    monkeypatch.setattr(_native, "sublayer", noted)
    monkeypatch.setattr(_native, "rope", noted_rope)
    compiled = {"mode": 3, "cudagraph_mode": "NONE", "compile_sizes": []}
    with loaded(
        folder, enforce_eager=False, optimization_level=0, compilation_config=compiled
    ) as model:
        for tokens in 40, 3:
            calls.clear()
            ids = torch.randint(128, (tokens,))
            expected = reference.model(ids[None]).last_hidden_state[0]
            assert_close(hidden_states(model, ids), expected, LAYOUTS[layout][1], layers=2)
    dense = ["norm linear", "norm rope", "linear", "add norm linear down"]
    assert calls == [*dense, "add norm linear", "norm rope", "linear", "linear"]


def test_mla_absorbs_our_weights(tmp_path):
    folder, reference = checkpoint(tmp_path, "block", "deepseek_v3")
    with loaded(folder) as model:
        (found,) = (part.W_UV for part in model.model.layers[0].modules() if hasattr(part, "W_UV"))
    expected = reference.model.layers[0].self_attn.kv_b_proj.weight.view(4, 256, 512)[:, 128:]
    assert torch.equal(found.float().cpu(), expected.mT)


def test_batch_invariant_mode_keeps_a_tokens_bits(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    x = torch.randn(200, 256)
    with loaded(checkpoint(tmp_path, "block")[0]) as model:
        assert model.model.layers[1].mlp.gate.quant_method.batch_invariant
        among_all = feed_forwards(model, x)
        for tokens in 1, 5, 40:
            assert torch.equal(feed_forwards(model, x[:tokens]), among_all[:, :tokens])


def reload_weights(model, weights):
    """As the worker of each version does."""
    config = get_current_vllm_config()
    if find_spec(f"{reload.__name__}.inplace"):
        inplace = import_module(f"{reload.__name__}.inplace")
        inplace.reload_weights(config, model, weights, None, True)
    else:
        reload.initialize_layerwise_reload(model)
        model.load_weights(weights)
        reload.finalize_layerwise_reload(model, config.model_config)


@pytest.mark.parametrize("layout", ["block", "modelopt nvfp4", "int4 with zero points", "awq"])
def test_reloaded_weights_take_the_old_ones_place(layout, tmp_path):
    first, second = (checkpoint(tmp_path / name, layout)[0] for name in "ab")
    x = torch.randn(5, 256)
    with loaded(second) as model:
        expected = feed_forwards(model, x)
    with loaded(first) as model:
        addresses = {name: tensor.data_ptr() for name, tensor in model.named_parameters()}
        reload_weights(model, read(second).items())
        assert torch.equal(feed_forwards(model, x), expected)
        assert addresses == {name: tensor.data_ptr() for name, tensor in model.named_parameters()}


@pytest.mark.parametrize(
    ("layout", "arguments", "reason"),
    [
        ("tensor", {}, "experts (FP8 with a scale for each tensor)"),
        ("unequal nvfp4", {}, "experts (NVFP4 whose stacked projections differ"),
        ("block", {"moe_backend": "triton"}, "experts (--moe-backend is set)"),
        ("block", {"linear_backend": "triton"}, "7 x linear (--linear-backend is set)"),
        ("block", {"enable_lora": True}, "experts (LoRA is enabled)"),
        ("block", {"cpu_offload_gb": 1}, "every layer on vLLM: weights are offloaded"),
    ],
)
def test_the_log_says_what_stays_and_why(layout, arguments, reason, tmp_path, monkeypatch, said):
    # vLLM's own repacking needs its kernels.
    monkeypatch.setattr(base_loader, "process_weights_after_loading", lambda *_: None)
    with loaded(checkpoint(tmp_path, layout)[0], **arguments):
        (line,) = said
    assert reason in line.split("Left on vLLM")[-1]


def test_what_runs_where_is_part_of_the_key_of_compiled_graphs(tmp_path, said):
    with loaded(checkpoint(tmp_path, "block")[0]):
        assert envs.compile_factors()["VLLM_USE_FERROGEMM"].endswith(said[-1])


def test_a_block_that_prepares_its_own_experts_keeps_them(tmp_path, monkeypatch, said):
    monkeypatch.setattr(base_loader, "process_weights_after_loading", lambda *_: None)
    monkeypatch.setattr(Qwen3MoeSparseMoeBlock, "process_weights_after_loading", id, raising=False)
    with loaded(checkpoint(tmp_path, "block")[0]):
        assert "Left on vLLM: 1 x experts (Qwen3MoeSparseMoeBlock)" in said[-1]


def test_a_version_that_lacks_a_load_format_keeps_its_kernels(monkeypatch, said):
    monkeypatch.delitem(model_loader._LOAD_FORMAT_TO_MODEL_LOADER, "npcache")
    register()
    assert "keeps its own kernels: Load format `npcache`" in said[-1]


def test_a_version_that_does_not_fit_keeps_its_kernels(monkeypatch, said):
    monkeypatch.setattr(FusedMoEMethodBase, "apply", lambda self, layer, x, routing: None)
    monkeypatch.setattr(model_loader, "register_model_loader", pytest.fail)
    register()
    (line,) = said
    assert "keeps its own kernels: FusedMoEMethodBase.apply takes (layer, x, routing)" in line
