"""The table of models in docs/route.md, against the routers of transformers."""

import importlib

import pytest
import torch
from transformers import AutoConfig

import ferrogemm

TOKENS = 64


def router_of(kind, name, experts, top_k, **settings):
    """The model's own router, with a projection that hands its input on as the logits."""
    counts = dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], experts)
    config = AutoConfig.for_model(kind, **settings)
    for key, value in {**counts, "hidden_size": experts, "num_experts_per_tok": top_k}.items():
        setattr(config, key, value)
    folder = kind.removesuffix("_text")
    module = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
    router = getattr(module, name)(config).requires_grad_(False)
    getattr(router, "classifier", router).weight.copy_(torch.eye(experts))
    return router


def by_expert(ids, weights, experts):
    """The weights as [T, E], since routers differ in the order of their choices."""
    return torch.zeros(TOKENS, experts).scatter_add(1, ids.long().cpu(), weights.cpu())


def assert_same(routing, expected):
    torch.testing.assert_close(by_expert(*routing, expected.shape[1]), expected, rtol=1e-5, atol=0)


def limited(groups, kept, scale):
    """The same groups and scale as a model's settings, and as our arguments."""
    settings = {"n_group": groups, "topk_group": kept, "routed_scaling_factor": scale}
    return settings, {"groups": groups, "kept_groups": kept, "scale": scale}


def case(kind, name, experts, top_k, settings=None, options=None, **more):
    arguments = kind, name, experts, top_k, settings or {}, (options or {}) | more
    return pytest.param(*arguments, id=f"{kind}-{experts}")


V2_SETTINGS, V2_OPTIONS = limited(8, 3, 16.0)
V2_SETTINGS["topk_method"] = "group_limited_greedy"
MODELS = [
    case("mixtral", "MixtralTopKRouter", 8, 2),
    case("qwen3_moe", "Qwen3MoeTopKRouter", 128, 8, {"norm_topk_prob": True}),
    case("qwen2_moe", "Qwen2MoeTopKRouter", 60, 4, {"norm_topk_prob": False}, renormalize=False),
    case("gpt_oss", "GptOssTopKRouter", 128, 4),
    case("deepseek_v2", "DeepseekV2TopkRouter", 160, 6, V2_SETTINGS, V2_OPTIONS, renormalize=False),
    case("mistral4", "Mistral4TopkRouter", 128, 4, *limited(8, 2, 1.0), group_top_k=2),
    case("ernie4_5_moe", "Ernie4_5_MoeTopKRouter", 64, 6),
    case(
        "longcat_flash",
        "LongcatFlashTopkRouter",
        768,
        12,
        {"zero_expert_num": 0, "routed_scaling_factor": 6.0},
        renormalize=False,
        scale=6.0,
    ),
    case("deepseek_v3", "DeepseekV3TopkRouter", 256, 8, *limited(8, 4, 2.5), scores="sigmoid"),
    # Kimi K3's sizes.
    case("kimi_linear", "KimiLinearTopkRouter", 896, 16, *limited(1, 1, 1.0), scores="sigmoid"),
    case("nemotron_h", "NemotronHTopkRouter", 512, 22, *limited(1, 1, 5.0), scores="sigmoid"),
    case(
        "deepseek_v4",
        "DeepseekV4TopKRouter",
        384,
        6,
        {"routed_scaling_factor": 2.5},
        scores="sqrtsoftplus",
        scale=2.5,
    ),
]


@pytest.mark.parametrize(("kind", "name", "experts", "top_k", "settings", "options"), MODELS)
def test_routing_is_the_models_own(device, kind, name, experts, top_k, settings, options):
    router = router_of(kind, name, experts, top_k, **settings)
    bias = getattr(getattr(router, "moe_statics", router), "e_score_correction_bias", None)
    if bias is not None:
        spread = 0.1 if "scores" in options else 1 / experts
        bias = bias.normal_(std=spread).flatten().to(device)
    logits = torch.randn(TOKENS, experts)
    *_, weights, ids = router(logits)
    routing = ferrogemm.route(logits.to(device), top_k, bias=bias, **options)
    assert_same(routing, by_expert(ids, weights, experts))


@pytest.mark.parametrize("spread", [1, 20])
def test_llama_4(device, spread):
    logits = spread * torch.randn(TOKENS, 128)
    expected, _ = router_of("llama4_text", "Llama4Router", 128, 1)(logits)
    routing = ferrogemm.route(logits.to(device), 1, "sigmoid_after_top_k", renormalize=False)
    assert_same(routing, expected)


def test_the_hash_layers_of_deepseek_v4(device):
    settings = {"vocab_size": 100, "routed_scaling_factor": 1.5}
    router = router_of("deepseek_v4", "DeepseekV4HashRouter", 256, 6, **settings)
    table = router.tid2eid.random_(256)
    logits, tokens = 10 * torch.randn(TOKENS, 256), torch.randint(100, (TOKENS,))
    _, weights, ids = router(logits, tokens)
    chosen = table[tokens].to(device)
    routing = ferrogemm.route(logits.to(device), 6, "sqrtsoftplus", chosen=chosen, scale=1.5)
    assert routing.ids.tolist() == ids.tolist()
    torch.testing.assert_close(routing.weights.cpu(), weights, rtol=1e-5, atol=0)
