"""A whole decoding step of examples/generate.py, against the time that its bytes take.

The model is Llama-8B with random weights: block FP8 in its layers, and BF16 in its head. A step is
one CUDA graph, from the token to the next one. The CPU gets a tiny model.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import ferrogemm
import timing

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from generate import PAGE, Model

LLAMA_8B = {
    **{"model_type": "llama", "num_hidden_layers": 32, "vocab_size": 128256, "rms_norm_eps": 1e-5},
    **{"hidden_size": 4096, "intermediate_size": 14336},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128},
}
TINY = {**LLAMA_8B, "num_hidden_layers": 1, "vocab_size": 96}
TINY |= {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 8}
# What an H100's memory delivers.
TERABYTES_A_SECOND = 2.95


def random_tensors(config: Mapping[str, Any], device: str) -> dict[str, Any]:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries, keys = (
        config[f"num_{of}_heads"] * config["head_dim"] for of in ("attention", "key_value")
    )

    def normal(rows: int, cols: int) -> torch.Tensor:
        return torch.empty(rows, cols, dtype=torch.bfloat16, device=device).normal_(std=cols**-0.5)

    def ones() -> torch.Tensor:
        return torch.ones(hidden, dtype=torch.bfloat16, device=device)

    shapes = {
        **{"self_attn.q": (queries, hidden), "self_attn.o": (hidden, queries)},
        **{"self_attn.k": (keys, hidden), "self_attn.v": (keys, hidden)},
        **{"mlp.gate": (inner, hidden), "mlp.up": (inner, hidden), "mlp.down": (hidden, inner)},
    }
    modules: dict[str, Any] = {"model.norm": ones()}
    for name in "model.embed_tokens", "lm_head":
        modules[name] = normal(config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        for name in "input", "post_attention":
            modules[f"model.layers.{index}.{name}_layernorm"] = ones()
        for name, shape in shapes.items():
            modules[f"model.layers.{index}.{name}_proj"] = ferrogemm.quantize(
                normal(*shape), "block"
            )
    return {f"{name}.weight": weight for name, weight in modules.items()}


def weight_bytes(tensors: Mapping[str, Any]) -> int:
    """Those that every step reads."""
    weights = (weight for name, weight in tensors.items() if "embed" not in name)
    return sum(part.nbytes for it in weights for part in (it if isinstance(it, tuple) else [it]))


def step_of(model: Model, batch: int, keys: int) -> Callable[[Any], Any]:
    """Each sequence has room for twice its keys, in shuffled pages."""
    integers = {"dtype": torch.int32, "device": model.device}
    pages = torch.randperm(batch * 2 * keys // PAGE, **integers).view(batch, -1)
    positions = torch.full((batch,), keys - 1, **integers)
    slots = pages[:, (keys - 1) // PAGE] * PAGE + (keys - 1) % PAGE
    table, tokens = ferrogemm.PageTable(pages, positions + 1), torch.zeros(batch, 1, **integers)

    def step(_: Any) -> torch.Tensor:
        logits = model(tokens, positions, slots, table)
        ferrogemm.sample(logits, temperature=0.0, out=tokens[:, 0])
        return logits

    return step


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 64])
    parser.add_argument("--keys", type=int, default=512, help=f"a multiple of {PAGE}")
    options = parser.parse_args(words)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(timing.prepare(device))
    config = LLAMA_8B if device == "cuda" else TINY
    tensors = random_tensors(config, device)
    model = Model(config, tensors, pages=max(options.batches) * 2 * options.keys // PAGE)
    model.cache.normal_()
    for batch in options.batches:
        step = step_of(model, batch, options.keys)
        if not step(None).isfinite().all():
            raise SystemExit("the logits are not finite")
        taken = timing.take_turns({"step": timing.Burst(step, [None], 1, device)})["step"]
        read = weight_bytes(tensors) + batch * options.keys * model.cache[:, :, 0, 0].nbytes
        share = read / TERABYTES_A_SECOND / 1e6 / taken
        print(
            f"batch {batch:<4}{taken:8.0f} us {batch * 1e6 / taken:7.0f} tokens a second,",
            f"{read / 1e9:.2f} GB at {share:.1%} of {TERABYTES_A_SECOND} TB/s",
            flush=True,
        )


if __name__ == "__main__":
    main()
