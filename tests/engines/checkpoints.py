"""Small random checkpoints in each layout that engines load, with their exact models."""

from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import four_bit
from folders import FP8, in_dialect, read, write

# Activations in FP8 cost a few percent. A wrong scale, shard or expert costs far more.
TOLERANCES = {"block": 0.07, "row": 0.07}
HIDDEN = 256
_SIZES = {
    "vocab_size": 128,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "intermediate_size": 512,
}
_SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 256, "tie_word_embeddings": False}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}
# The first layer of each but gpt-oss is dense.
MODELS = {
    "qwen3_moe": {
        **_EXPERTS,
        **{"num_experts": 4, "mlp_only_layers": [0], "norm_topk_prob": True},
        **{"num_key_value_heads": 2, "head_dim": 128},
    },
    "deepseek_v3": {
        **_EXPERTS,
        **{"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1},
        **{"q_lora_rank": 128, "num_key_value_heads": 4},
        **{"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
    },
    "gpt_oss": {
        **{"num_local_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 2},
        **{"intermediate_size": 160, "hidden_size": 320},
    },
}
_KEPT = ["lm_head", "model.layers.1.mlp.gate"]


def _compressed(format, activations=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    scheme = {"quant_method": "compressed-tensors", "format": format, "ignore": _KEPT}
    return {**scheme, "config_groups": {"group_0": group}}


def _fp8(dialect, scale_name, weight):
    stored, numbers = in_dialect(dialect, {"weight": weight}, bool)
    values = stored.pop("weight")
    return {"weight": values, scale_name: stored.popitem()[1]}, numbers["weight"]


def _random(make, weight, **options):
    return make(weight.shape, **options)


def _nvfp4(weight, divides=False, is_shared=True):
    parts, numbers = four_bit.nvfp4(weight.shape)
    factor = torch.tensor(2.0**-14) if is_shared else parts["weight_scale_2"]
    numbers *= factor / parts["weight_scale_2"]
    if divides:
        parts = {"weight_packed": parts["weight"], "weight_scale": parts["weight_scale"]}
        return {**parts, "weight_global_scale": 1 / factor[None]}, numbers
    return {**parts, "weight_scale_2": factor, "input_scale": torch.tensor(1.0)}, numbers


def _gptq(weight):
    parts, numbers = four_bit.compressed_int4(weight.shape, 64)
    order = torch.arange(weight.shape[1], dtype=torch.int32) // 64
    sevens = four_bit.words(torch.full(parts["weight_scale"].T.shape, 7))
    stored = {"qweight": parts["weight_packed"].T, "scales": parts["weight_scale"].T}
    return {**stored, "qzeros": sevens, "g_idx": order}, numbers


_E4M3 = {"type": "float", "num_bits": 8}
_E2M1 = {"type": "float", "num_bits": 4}
_INT4 = {"type": "int", "num_bits": 4, "strategy": "group"}
_MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": _KEPT}
_MXFP4 = {"values": "weight_packed", "scales": "weight_scale", "value_type": torch.uint8}

# The scheme, ferrogemm's name for the format, and what turns a weight into its tensors.
LAYOUTS = {
    "bf16": (None, "bfloat16", lambda weight: ({"weight": weight}, weight)),
    "block": (
        {**FP8, "modules_to_not_convert": _KEPT},
        "block",
        partial(_fp8, "standard", "weight_scale_inv"),
    ),
    "compressed block": (
        _compressed(
            "float-quantized",
            {**_E4M3, "strategy": "group", "group_size": 128, "dynamic": True},
            **{**_E4M3, "strategy": "block", "block_structure": [128, 128]},
        ),
        "block",
        partial(_fp8, "standard", "weight_scale"),
    ),
    "row": (
        _compressed(
            "float-quantized",
            {**_E4M3, "strategy": "token", "dynamic": True},
            **{**_E4M3, "strategy": "channel"},
        ),
        "row",
        partial(_fp8, "row", "weight_scale"),
    ),
    "mxfp4": (
        _compressed("mxfp4-pack-quantized", **_E2M1, strategy="group", group_size=32),
        "mxfp4",
        partial(_random, four_bit.mxfp4, **_MXFP4),
    ),
    "compressed nvfp4": (
        _compressed("nvfp4-pack-quantized", **_E2M1, strategy="tensor_group", group_size=16),
        "nvfp4",
        partial(_nvfp4, divides=True),
    ),
    "modelopt nvfp4": (_MODELOPT, "nvfp4", _nvfp4),
    "int4": (
        _compressed("pack-quantized", **_INT4, group_size=32),
        "int4_g32",
        partial(_random, four_bit.compressed_int4, group=32),
    ),
    "int4 with zero points": (
        _compressed("pack-quantized", **_INT4, group_size=128, symmetric=False),
        "int4_zp",
        partial(_random, four_bit.compressed_int4, group=128, has_zero_points=True),
    ),
    "gptq": (
        {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": False, "sym": True},
        "int4_g64",
        _gptq,
    ),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True},
        "int4_g64_f16_zp",
        partial(_random, four_bit.awq, group=64),
    ),
}
# Those that stay on the engine.
OTHER_LAYOUTS = {
    "tensor": (
        {"quant_method": "fp8", "activation_scheme": "dynamic", "modules_to_not_convert": _KEPT},
        None,
        partial(_fp8, "tensor", "weight_scale"),
    ),
    "unequal nvfp4": (_MODELOPT, None, partial(_nvfp4, is_shared=False)),
}


def checkpoint(path, layout, kind="qwen3_moe", **changes):
    """A folder, and transformers' model in FP32 with the numbers that its tensors stand for."""
    sizes = _SIZES | MODELS[kind] | changes
    config = AutoConfig.for_model(kind, **sizes, initializer_range=HIDDEN**-0.5)
    model = AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        if name.endswith(("bias", "norm.weight")):
            tensor += torch.randn_like(tensor) / 5
    model.bfloat16().save_pretrained(path / "wide")
    numbers = read(path / "wide")
    scheme, stored = (_gpt_oss if kind == "gpt_oss" else partial(_quantized, layout))(numbers)
    fields = AutoConfig.from_pretrained(path / "wide").to_dict()
    write(path / "wide", numbers, fields)
    fields |= {"dtype": "float16" if layout == "awq" else "bfloat16"}
    write(path / "stored", stored, fields | ({"quantization_config": scheme} if scheme else {}))
    return path / "stored", AutoModelForCausalLM.from_pretrained(path / "wide", dtype=torch.float32)


def assert_close(found, expected, format, layers=1):
    """Over most tokens, since a near tie in a router may send one to another expert."""
    errors = (found.float().cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.quantile(0.8) < layers * TOLERANCES.get(format, 0.015)


def _quantized(layout, numbers):
    scheme, _, make = (LAYOUTS | OTHER_LAYOUTS)[layout]
    stored = dict(numbers)
    for name in [name for name in numbers if "_proj" in name]:
        parts, numbers[name] = make(stored.pop(name))
        module = name.removesuffix("weight")
        stored |= {module + part: tensor.contiguous() for part, tensor in parts.items()}
    if layout in ("gptq", "awq"):
        scheme = {**scheme, "modules_to_not_convert": _KEPT}
    return scheme, stored


def _gpt_oss(numbers):
    stored = dict(numbers)
    for name in [name for name in numbers if name.endswith(("experts.gate_up_proj", "down_proj"))]:
        parts, exact = four_bit.gpt_oss(stored.pop(name).mT.shape)
        # Large enough to meet the clamp.
        parts["weight_scales"] += 3
        numbers[name] = exact.mT.contiguous() * 8
        stored |= {name + part.removeprefix("weight"): tensor for part, tensor in parts.items()}
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    return {"quant_method": "mxfp4", "modules_to_not_convert": kept}, stored
