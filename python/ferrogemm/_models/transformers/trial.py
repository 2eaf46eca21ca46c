"""Tries an untested release of transformers on a tiny model, so that it cannot fail silently."""

from __future__ import annotations

import tempfile

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from ..optimize import optimize_model


@torch.no_grad()
def run() -> None:
    sizes = dict.fromkeys(["hidden_size", "moe_intermediate_size", "head_dim", "vocab_size"], 32)
    counts = dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 1)
    config = Qwen3MoeConfig(**sizes, **counts, num_experts=2, num_experts_per_tok=2)
    with torch.random.fork_rng([]), torch.device("cpu"), tempfile.TemporaryDirectory() as folder:
        model, tokens = Qwen3MoeForCausalLM(config).eval(), torch.arange(8)[None]
        plain = model(tokens).logits
        optimize_model(model, "fp8")
        model.save_pretrained(folder)
        expected = model(tokens).logits
        found = Qwen3MoeForCausalLM.from_pretrained(folder)(tokens).logits
    if not torch.equal(found, expected) or (found - plain).norm() > 0.1 * plain.norm():
        raise RuntimeError("a saved and loaded model gives other logits")
