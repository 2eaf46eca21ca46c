"""The plugin in SGLang's real models, loaded by its real loader."""

import contextlib
import functools
import os
import subprocess
import sys
from collections import Counter

import pytest
import torch
from checkpoints import HIDDEN, LAYOUTS, assert_close, checkpoint
from sglang_rig import loaded, use_triton_runner_on_the_cpu

# isort: split
from sglang.srt.compilation.torch_compile_decoration import _to_torch
from sglang.srt.layers.moe import topk
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
from sglang.srt.layers.quantization import fp8
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.runner_backend_utils import tc_piecewise_cuda_graph as piecewise
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.runtime_context import override_platform

import ferrogemm
from ferrogemm import UnsupportedError, _native
from ferrogemm._engines.sglang import experts, loader, logger, register, routing
from folders import read

PARALLELISMS = {
    "one rank": {},
    "tensor": {"ranks": 2},
    "expert": {"ranks": 2, "ep_size": 2},
}


@pytest.fixture
def said(monkeypatch):
    """The plugin's lines in the log."""
    lines = []
    monkeypatch.setattr(logger, "handle", lambda record: lines.append(record.getMessage()))
    logger.setLevel("INFO")
    return lines


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """`checkpoint`, once for each layout and kind."""

    @functools.cache
    def make(layout, kind="deepseek_v3"):
        torch.manual_seed(0)
        # SGLang's Qwen3 has no dense layers.
        changes = {"mlp_only_layers": []} if kind == "qwen3_moe" else {}
        return checkpoint(tmp_path_factory.mktemp("model"), layout, kind, **changes)

    return make


def tokens(count=21, width=HIDDEN):
    return torch.randn(count, width).bfloat16()


def feed_forwards(model, x):
    x = x.to(model.lm_head.weight.dtype)
    return torch.stack([layer.mlp(x.clone()).float() for layer in model.model.layers])


@torch.no_grad()
def assert_ranks_add_up(folder, reference, format, ranks=1, **arguments):
    x, total = tokens(width=reference.config.hidden_size), 0
    for rank in range(ranks):
        with loaded(folder, rank, ranks, **arguments) as model:
            total += feed_forwards(model, x)
    for found, layer in zip(total, reference.model.layers):
        expected = layer.mlp(x[None].float())
        assert_close(found, (expected[0] if isinstance(expected, tuple) else expected)[0], format)


@pytest.mark.parametrize("layout", ["bf16", "block", "compressed block", "row"])
def test_the_ranks_of_each_layout_add_up_to_the_whole(layout, made, said):
    format = LAYOUTS[layout][1]
    for parallelism in PARALLELISMS.values():
        assert_ranks_add_up(*made(layout), format, **parallelism)
    (line,) = set(said)
    taken, left = line.split(" Left on SGLang: ")
    assert f"1 x experts ({format}), 1 x router (sigmoid)" in taken
    assert left == ("12 x linear (not quantized)." if layout == "bf16" else "none.")


@pytest.mark.parametrize("parallelism", ["tensor", "expert"])
def test_a_shared_expert_among_the_routed_ones_counts_once(parallelism, made, said):
    arguments = PARALLELISMS[parallelism] | {"enforce_shared_experts_fusion": True}
    assert_ranks_add_up(*made("block"), "block", **arguments)
    taken, left = said[-1].split(" Left on SGLang: ")
    assert "experts (block)" in taken
    assert left == "1 x router (it adds a slot for the shared expert)."


@pytest.mark.parametrize(("format", "method"), [("block", None), ("row", "w8a8_fp8")])
def test_qwens_ranks_add_up(format, method, made, said):
    gathered = {"ranks": 2, "attn_dp_size": 2, "dtype": "float16"}
    for parallelism in gathered, {"ranks": 4, "ep_size": 2}:
        assert_ranks_add_up(*made(format, "qwen3_moe"), format, quantization=method, **parallelism)
    (line,) = set(said)
    assert f"2 x experts ({format}), 2 x router (softmax), 4 x linear ({format})" in line


def test_gpt_oss_has_its_biases_once(made, said):
    folder, reference = made("mxfp4", "gpt_oss")
    # SGLang cannot load its BF16 experts under expert parallelism.
    for parallelism in "one rank", "tensor":
        assert_ranks_add_up(folder.with_name("wide"), reference, "", **PARALLELISMS[parallelism])
    assert all("2 x experts (bfloat16), 2 x router (softmax)." in line for line in said)


@pytest.mark.parametrize(
    ("layout", "arguments"),
    [
        ("block", {}),
        ("tensor", {}),
        ("row", {"quantization": "w8a8_fp8"}),
        ("bf16", {"quantization": "fp8"}),
    ],
)
def test_linear_layers_take_any_leading_axes(layout, arguments, made, monkeypatch, said):
    monkeypatch.setattr(
        fp8, "per_token_group_quant_fp8", lambda x, _: ferrogemm.quantize(x, "row")[:2]
    )
    monkeypatch.setattr(fp8.Fp8MoEMethod, "process_weights_after_loading", lambda *_: None)
    (folder, reference), x = made(layout, "qwen3_moe"), tokens(6).view(2, 3, -1)
    attention = reference.model.layers[0].self_attn
    expected = [getattr(attention, f"{name}_proj")(x.float()).detach() for name in "qkv"]
    with loaded(folder, 1, 2, **arguments) as model:
        found, _ = model.model.layers[0].self_attn.qkv_proj(x)
    assert_close(found, torch.cat([part.chunk(2, -1)[1] for part in expected], -1), "row")
    assert f"4 x linear ({'block' if layout == 'block' else 'row'})" in said[0]


def test_biases_may_require_gradients(made):
    x = tokens(3)
    with loaded(made("block")[0]) as model:
        block, dense = model.model.layers[1].mlp, model.model.layers[0].mlp.gate_up_proj
        expected = dense(x)[0] + 1, block.topk(x, x[:, :8]).topk_ids
        block.gate.e_score_correction_bias.requires_grad_()
        dense.bias = torch.nn.Parameter(torch.ones(dense.output_size, dtype=x.dtype))
        with torch.enable_grad():
            assert_close(dense(x)[0].detach(), expected[0], "")
            assert torch.equal(block.topk(x, x[:, :8]).topk_ids, expected[1])


def random_experts(**options):
    layer = FusedMoE(4, HIDDEN, 128, 0, top_k=2, params_dtype=torch.bfloat16, **options)
    for tensor in layer.parameters():
        tensor.normal_(std=1 / 8)
    return layer


GPT_OSS = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 2.0, "with_bias": True}


@pytest.mark.parametrize(
    "options",
    [
        {"routed_scaling_factor": 2.5},
        {"routed_scaling_factor": 2.5, "apply_router_weight_on_input": True, "inplace": False},
        {"activation": "gelu"},
        {"activation": "gelu_tanh"},
        {"activation": "relu2", "is_gated": False},
        {**GPT_OSS, "routed_scaling_factor": 2.0},
        {**GPT_OSS, "gate_up_interleaved": False},
    ],
    ids=str,
)
def test_experts_give_what_the_triton_runner_gives(options, made, monkeypatch):
    use_triton_runner_on_the_cpu(monkeypatch)
    x, ids = tokens(), torch.randint(4, (21, 2), dtype=torch.int32)
    choice = topk.StandardTopKOutput(torch.rand(21, 2), ids, None)
    with loaded(made("bf16")[0]):
        layer = random_experts(**options)
        expected = layer(x.clone(), choice).float()
        experts.take(layer)
        monkeypatch.undo()
        assert_close(layer(x, choice), expected, "")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"no_combine": True, "inplace": False}, "no_combine is set"),
        ({"swiglu_limit": 10}, "swiglu_limit is set"),
        ({"gemm1_clamp_limit": 7.0}, "the activation silu, or its constants"),
        ({**GPT_OSS, "gemm1_alpha": 1.5}, "the activation silu, or its constants"),
        ({"is_gated": False}, "the activation silu, or its constants"),
        ({"with_bias": True, "apply_router_weight_on_input": True}, "biases with routing weights"),
    ],
)
def test_other_experts_keep_their_kernel(options, reason, made):
    with loaded(made("bf16")[0]):
        layer = random_experts(**options)
        function = layer.runner.fused_func
        with pytest.raises(UnsupportedError, match=reason):
            experts.take(layer)
    assert layer.runner.fused_func is function


def test_experts_that_sglang_has_interleaved(made, monkeypatch):
    monkeypatch.setenv("SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED", "1")
    with loaded(made("bf16")[0]) as model:
        assert model.model.layers[1].mlp.experts.quant_method.w13_swiglu_interleaved
    assert_ranks_add_up(*made("bf16"), "")


GROUPS = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(
    ("options", "has_bias"),
    [
        *(({"scoring_func": "sigmoid"}, has_bias) for has_bias in (False, True)),
        *((GROUPS, has_bias) for has_bias in (False, True)),
        ({**GROUPS, "scoring_func": "sigmoid"}, False),
        ({**GROUPS, "num_expert_group": 1, "topk_group": 1}, True),
        ({}, False),
    ],
    ids=str,
)
def test_routers_choose_as_sglangs_own_do_in_torch(options, has_bias, renormalize, made):
    def table(choice):
        return torch.zeros(21, 16).scatter(1, choice.topk_ids.long(), choice.topk_weights)

    x, logits, bias = tokens(), torch.randn(21, 16), torch.randn(16) / 4 if has_bias else None
    options = {**options, "correction_bias": bias, "routed_scaling_factor": 2.5}
    with loaded(made("bf16")[0]):
        layer = FusedMoE(16, 8, 8, 0, top_k=3)
        router = topk.TopK(3, layer_id=0, renormalize=renormalize, **options)
        router.bind_runner_backend(layer.runner_backend)
        expected = table(router.forward_native(x, logits))
        routing.take(router, layer)
        torch.testing.assert_close(table(router(x, logits)), expected)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"custom_routing_function": print}, "custom_routing_function is set"),
        ({"apply_routed_scaling_factor_on_output": True}, "factor_on_output is set"),
        ({"correction_bias": torch.zeros(4)}, "softmax with a bias"),
        ({"scoring_func": "sqrtsoftplus"}, "sqrtsoftplus"),
    ],
)
def test_other_routers_are_untouched(options, reason, made):
    with loaded(made("bf16")[0]):
        router = topk.TopK(2, layer_id=0, **options)
        before = dict(vars(router.topk_config))
        with pytest.raises(UnsupportedError, match=reason):
            routing.take(router, random_experts())
    assert vars(router.topk_config) == before


@pytest.mark.parametrize("parallelism", ["one rank", "expert"])
def test_padding_fetches_no_expert_and_an_idle_rank_has_no_tokens(parallelism, made):
    x = tokens(8)
    with loaded(made("block", "qwen3_moe")[0], **PARALLELISMS[parallelism]) as model:
        block = model.model.layers[1].mlp
        expected = block(x)
        x[5:] = torch.nan
        with forward_context(ForwardContext(None, lambda: torch.tensor(5))):
            found = block(x)
        assert feed_forwards(model, x[:0]).shape == (2, 0, HIDDEN)
    assert torch.equal(found[:5], expected[:5])
    assert not found[5:].any()


def test_inputs_that_the_model_has_quantized_go_to_sglangs_kernels(made, monkeypatch):
    x, given = tokens(4), []
    values, scales = ferrogemm.quantize(x, "token")[:2]
    monkeypatch.setattr(fused_moe, "fused_experts", lambda a1_q, **_: given.append(a1_q) or x)
    with loaded(made("block")[0]) as model:
        dense, sparse = (layer.mlp for layer in model.model.layers)
        method = dense.gate_up_proj.quant_method
        method.w8a8_block_fp8_linear = lambda input, **_: given.append(input)
        dense.gate_up_proj((values, scales))
        sparse.experts(x, sparse.topk(x, torch.randn(4, 8)), pre_quant_input=(values, scales))
    assert [tensor is values for tensor in given] == [True, True]


@pytest.mark.parametrize("layout", ["block", "row"])
def test_tensors_are_as_without_the_plugin_so_mla_absorbs_the_same(layout, made, monkeypatch):
    def tensors():
        with loaded(made(layout)[0]) as model:
            attention = model.model.layers[0].self_attn
            found = {"w_kc": attention.w_kc, "w_vc": attention.w_vc, **model.state_dict()}
        return {
            name: (x.dtype, x.shape, x.stride(), x.float().nan_to_num().sum().item())
            for name, x in found.items()
        }

    with_the_plugin = tensors()
    monkeypatch.setattr(loader, "_obstacle", lambda: "it is off")
    assert tensors() == with_the_plugin


def test_deterministic_mode_keeps_a_tokens_bits(made, monkeypatch):
    x, modes, call = tokens(200), set(), _native.moe

    def noted(*arguments, settings, **options):
        modes.add(settings.batch_invariant)
        return call(*arguments, settings=settings, **options)

    monkeypatch.setattr(_native, "moe", noted)
    with loaded(made("block")[0], enable_deterministic_inference=True) as model:
        assert model.model.layers[0].mlp.down_proj.quant_method.apply.__self__.batch_invariant
        among_all = feed_forwards(model, x)
        for count in 1, 5, 40:
            assert torch.equal(feed_forwards(model, x[:count]), among_all[:, :count])
    assert modes == {True}


@pytest.mark.parametrize("layout", ["bf16", "block"])
def test_updated_weights_take_the_old_ones_place(layout, made, tmp_path):
    torch.manual_seed(1)
    (second, _), x = checkpoint(tmp_path, layout, "deepseek_v3"), tokens(5)
    with loaded(second) as model:
        expected = feed_forwards(model, x)
    with loaded(made(layout)[0]) as model:
        assert not torch.equal(feed_forwards(model, x), expected)
        weights = read(second).items()
        DefaultModelLoader.load_weights_and_postprocess(model, weights, torch.device("cpu"))
        assert torch.equal(feed_forwards(model, x), expected)


@pytest.mark.parametrize(("layout", "is_piecewise"), [("block", False), ("row", True)])
def test_layers_compile_into_one_graph(layout, is_piecewise, made):
    operators = Counter()

    def backend(graph, _):
        operators.update(str(node.target) for node in graph.graph.nodes)
        return graph.forward

    x = tokens(9)
    with loaded(made(layout)[0]) as model, contextlib.ExitStack() as scopes:
        expected = feed_forwards(model, x)
        _to_torch(model, reverse=False, num_tokens=len(x))
        if is_piecewise:
            layers = [None, model.model.layers[1].mlp.experts]
            scopes.enter_context(piecewise.enable_tc_piecewise_cuda_graph())
            scopes.enter_context(
                piecewise.set_tc_piecewise_forward_context(None, [], None, layers, [])
            )
        scopes.enter_context(torch.compiler.set_stance("default"))
        compiled = torch.compile(feed_forwards, backend=backend, fullgraph=True, dynamic=True)
        for count in 9, 4:
            assert torch.equal(compiled(model, x[:count].clone()), expected[:, :count])
    # In a piecewise graph, the experts are inside an operator of SGLang's.
    assert operators["ferrogemm.produce"] == (1 if is_piecewise else 2)
    assert operators["ferrogemm.sublayer.default"] == 4


@pytest.mark.parametrize(
    ("layout", "arguments", "reason"),
    [
        ("tensor", {}, "experts (FP8 with a scale for each tensor)"),
        ("block", {"ranks": 4}, "experts (FP8 in other blocks than whole ones of 128x128)"),
        ("block", {"moe_runner_backend": "triton"}, "experts (--moe-runner-backend is set)"),
        ("block", {"fp8_gemm_runner_backend": "triton"}, "x linear (--fp8-gemm-backend is set)"),
        ("block", {"ranks": 2, "ep_size": 2, "enable_eplb": True}, "experts move between ranks"),
        (
            "block",
            {"ranks": 2, "moe_a2a_backend": "deepep", "deepep_mode": "normal"},
            "tokens move between ranks",
        ),
        (
            "block",
            {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["all"]},
            "LoRA",
        ),
        ("block", {"cpu_offload_gb": 1}, "every layer on SGLang: weights are offloaded"),
        ("block", {"enable_symm_mem": True}, "results go to symmetric memory"),
        ("bf16", {"rl_on_policy_target": "fsdp"}, "results must match a trainer's bits"),
    ],
)
def test_the_log_says_what_stays_and_why(layout, arguments, reason, made, monkeypatch, said):
    # SGLang's own requantizing needs its kernels.
    monkeypatch.setattr(fp8.Fp8MoEMethod, "process_weights_after_loading", lambda *_: None)
    with loaded(made(layout, "qwen3_moe")[0], **arguments):
        (line,) = said
    assert reason in line.split("Left on SGLang")[-1]


def test_other_cards_keep_their_kernels(made, said):
    with override_platform(is_sm90=False), loaded(made("block")[0]):
        (line,) = said
    assert "every layer on SGLang: it is faster only on Hopper" in line


def test_a_version_that_does_not_fit_keeps_its_kernels(monkeypatch, said):
    monkeypatch.setattr(fp8.Fp8LinearMethod, "apply", lambda self, layer, x, bias, out: None)
    monkeypatch.setattr(HookRegistry, "register", pytest.fail)
    register()
    (line,) = said
    assert "keeps its own kernels: Fp8LinearMethod.apply takes (layer, x, bias, out)" in line


def test_without_the_switch_nothing_of_sglang_is_imported():
    program = "import sys, ferrogemm._engines.sglang as it; it.register(); print(*sys.modules)"
    environment = {**os.environ, "SGLANG_USE_FERROGEMM": "0"}
    modules = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert "ferrogemm._engines.sglang" in modules.split()
    assert "sglang" not in modules.split()
