"""Small random models of transformers, and how far two of them differ."""

import torch
import transformers
from transformers import AutoModelForCausalLM

import ferrogemm as fg
from folders import convert, write
from oracle import exact

IDS = torch.arange(48).view(2, 24) * 7 % 96
# Activations in FP8 cost a few percent. A wrong scale or expert costs far more.
TOLERANCE = 0.1
EXPERTS = {
    "deepseek_v4": {
        **{"q_lora_rank": 128, "o_lora_rank": 64, "o_groups": 2, "index_n_heads": 2},
        **{"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
        "num_key_value_heads": 1,
    },
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granitemoe": {"num_local_experts": 4},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 128},
    "mixtral": {"num_local_experts": 3},
}


def tiny(kind="qwen3_moe", width=128, **fields):
    sizes = {"vocab_size": 96, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind == "gpt2":
        sizes.update(bos_token_id=0, eos_token_id=0)
    elif kind != "falcon":
        sizes.update(intermediate_size=width, num_key_value_heads=2, head_dim=64)
    if kind == "qwen3_moe":
        sizes.update(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=width)
    sizes.update(EXPERTS.get(kind, {}))
    # At this size each layer outweighs the embedding that bypasses it, and attention is not sharp.
    spread = 0.5 / fields.get("hidden_size", 128) ** 0.5
    config = transformers.AutoConfig.for_model(
        kind, **{**sizes, **fields}, initializer_range=spread
    )
    model = AutoModelForCausalLM.from_config(config).eval()
    for name, tensor in model.named_parameters():
        if name.endswith("_proj_bias"):
            tensor.data.normal_(std=0.2)
    return model


def load(folder, **options):
    model, notes = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(notes.values()), notes
    return model


def converted(model, path):
    """Our FP8 folder of the model, and a plain one with the numbers that it stands for."""
    model.save_pretrained(path / "wide", max_shard_size="600KB")
    assert convert(path / "wide", path / "fp8") == 0
    numbers = {
        name: weight if isinstance(weight, torch.Tensor) else exact(weight).float()
        for name, weight in fg.load_checkpoint(path / "fp8").items()
    }
    return path / "fp8", write(path / "plain", numbers, model.config.to_dict())


def difference(model, reference):
    """Over the median token, since a near tie in a router may send one to another expert.

    It is zero only if all logits are equal.
    """
    with torch.no_grad():
        found, expected = (exact(each(IDS.to(each.device)).logits) for each in (model, reference))
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    return errors.median().item() or errors.max().item()
