"""Tokens a second of a random-weight Llama-8B, in torch's BF16 and after `optimize_model`.

The model is plain torch, and each step is one CUDA graph, so the host's time is not in it. Only
the layers' products differ between contestants. The CPU gets a tiny model.
"""

from __future__ import annotations

import argparse
import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Embedding, Linear, Module, ModuleList
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

import ferrogemm
import timing

PRECISIONS = ["fp8", "mxfp8", "mxfp4", "nvfp4"]


class Sizes(NamedTuple):
    hidden: int = 4096
    intermediate: int = 14336
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128256


class Block(Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        hidden, intermediate, self.heads, self.kv_heads, _ = sizes
        width = hidden // self.heads * (self.heads + 2 * self.kv_heads)
        self.qkv, self.o = Linear(hidden, width, False), Linear(hidden, hidden, False)
        self.gate_up = Linear(hidden, 2 * intermediate, False)
        self.down = Linear(intermediate, hidden, False)

    def forward(self, x: Tensor, cache: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """The new tokens take the last places of `cache`: [2, batch, KV heads, places, size]."""
        tokens, size = x.shape[1], cache.shape[-1]
        qkv = self.qkv(rms_norm(x, x.shape[-1:])).unflatten(2, (-1, size)).transpose(1, 2)
        qk, v = qkv.split([self.heads + self.kv_heads, self.kv_heads], 1)
        qk = torch.addcmul(qk * cos, qk.roll(size // 2, -1), sin)
        q, cache[0, :, :, -tokens:] = qk.split([self.heads, self.kv_heads], 1)
        cache[1, :, :, -tokens:] = v
        mixed = scaled_dot_product_attention(
            q, cache[0], cache[1], is_causal=tokens > 1, enable_gqa=True
        )
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(rms_norm(x, x.shape[-1:])).chunk(2, -1)
        return torch.add(x, self.down(silu(gate) * up))


class Llama(Module):
    def __init__(self, sizes: Sizes, layers: int) -> None:
        super().__init__()
        self.embed_tokens = Embedding.from_pretrained(torch.empty(sizes.vocabulary, sizes.hidden))
        self.layers = ModuleList(Block(sizes) for _ in range(layers))
        self.lm_head = Linear(sizes.hidden, sizes.vocabulary, False)

    def forward(self, ids: Tensor, caches: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = self.embed_tokens(ids)
        for layer, cache in zip(self.layers, caches):
            x = layer(x, cache, cos, sin)
        logits: Tensor = self.lm_head(rms_norm(x[:, -1], x.shape[-1:]))
        return logits


def step_inputs(
    sizes: Sizes, layers: int, batch: int, tokens: int, context: int, device: str
) -> tuple[Tensor, ...]:
    size = sizes.hidden // sizes.heads
    shape = layers, 2, batch, sizes.kv_heads, context, size
    caches = torch.randn(shape, dtype=torch.bfloat16, device=device)
    angles = torch.arange(context - tokens, context)[:, None] * 5e5 ** -(
        torch.arange(0, size, 2) / size
    )
    cos, sin = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)
    ids = torch.randint(sizes.vocabulary, (batch, tokens), device=device)
    return ids, caches, cos.to(caches), sin.to(caches)


@torch.no_grad()
def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--layers", type=int, help="32 on a GPU")
    arguments = parser.parse_args(words)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes, layers, context, prompt = Sizes(), arguments.layers or 32, 512, 2048
    if device == "cpu":
        sizes, layers, context, prompt = Sizes(64, 128, 4, 2, 96), arguments.layers or 1, 8, 32

    name = timing.prepare(device)
    with torch.device("meta"):
        models = {"torch": Llama(sizes, layers).bfloat16()}
    for weight in models["torch"].to_empty(device=device).parameters():
        weight.normal_(std=0.02)
    print(f"{name}, {layers} layers; tokens a second, and as a multiple of torch's")
    for precision in arguments.precision:
        shared = {id(weight): weight for weight in models["torch"].parameters()}
        models[precision] = copy.deepcopy(models["torch"], shared)
        print(f"{precision:<6}", repr(ferrogemm.optimize_model(models[precision], precision)))

    steps = {"decode 1": (1, 1, context), "decode 16": (16, 1, context)}
    for step, (batch, tokens, places) in {
        **steps,
        f"prefill {prompt}": (1, prompt, prompt),
    }.items():
        inputs, bursts = step_inputs(sizes, layers, batch, tokens, places, device), {}
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            for who, model in models.items():
                if not model(*inputs).isfinite().all():
                    raise SystemExit(f"{who} gave logits that are not finite")
                bursts[who] = timing.Burst(lambda model, i=inputs: model(*i), [model], 1, device)  # type: ignore[misc]
            times = timing.take_turns(bursts)
        cells = (
            f"{who} {batch * tokens * 1e6 / us:6.0f} {times['torch'] / us:4.2f}x"
            for who, us in times.items()
        )
        print(f"{step:<12}", *cells, sep="  ", flush=True)


if __name__ == "__main__":
    main()
