"""Trains a small transformer in BF16 with torch, then in low precision from the same start.

Each token is a fixed function of the one two places back, plus one of three offsets at random, so
the best possible loss is ln 3 = 1.099. The embeddings and the head are frozen, which leaves all of
the learning to the layers that are swapped.
"""

from __future__ import annotations

import argparse

import torch
from torch import Tensor
from torch.nn import Embedding, LayerNorm, Linear, Module, Sequential
from torch.nn.functional import cross_entropy, gelu, scaled_dot_product_attention

import ferrogemm

VOCABULARY, LENGTH, OFFSETS, HEAD_SIZE = 64, 16, 3, 32
STEPS = 200


class Block(Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = LayerNorm(width), LayerNorm(width)
        self.qkv, self.mix = Linear(width, 3 * width), Linear(width, width)
        self.up, self.down = Linear(width, 2 * width), Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(2, (3, -1, HEAD_SIZE))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        heads = scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(heads.transpose(1, 2).flatten(2))
        return torch.add(x, self.down(gelu(self.up(self.mlp_norm(x)))))


class Transformer(Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.tokens = Embedding(VOCABULARY, width).requires_grad_(False)
        self.places = Embedding(LENGTH, width).requires_grad_(False)
        self.blocks = Sequential(*[Block(width) for _ in range(depth)], LayerNorm(width))
        self.head = Linear(width, VOCABULARY).requires_grad_(False)
        self.head.weight.mul_(2)

    def forward(self, ids: Tensor) -> Tensor:
        logits: Tensor = self.head(self.blocks(self.tokens(ids) + self.places.weight))
        return logits


def sequences(*shape: int) -> Tensor:
    successor = torch.randperm(VOCABULARY)
    ids = torch.randint(VOCABULARY, (*shape, LENGTH + 1))
    for place in range(2, LENGTH + 1):
        offsets = torch.randint(OFFSETS, shape)
        ids[..., place] = (successor[ids[..., place - 2]] + offsets) % VOCABULARY
    return ids


def train(
    precision: str | None, device: str, *, width: int = 256, depth: int = 2, batch: int = 64
) -> tuple[float, float]:
    """The first loss, and the mean of the last ten. Without a precision, torch multiplies."""
    torch.manual_seed(0)
    model, batches = Transformer(width, depth).to(device), sequences(STEPS, batch).to(device)
    if precision:
        ferrogemm.optimize_model(model, {"precision": precision, "training": True})
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5 / width)
    losses = []
    for step, ids in enumerate(batches):
        optimizer.param_groups[0]["lr"] = 0.5 / width * min((step + 1) / 10, 1 - step / STEPS)
        # Many CPUs have no fast BF16.
        with torch.autocast("cuda", torch.bfloat16, enabled=device != "cpu"):
            logits = model(ids[:, :-1])
        loss = cross_entropy(logits[:, 1:].flatten(0, 1).float(), ids[:, 2:].flatten())
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(loss.detach())
    return losses[0].item(), torch.stack(losses[-10:]).mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", nargs="+", default=["fp8", "mxfp8"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    first, baseline = train(None, arguments.device)
    print(f"torch  {first:.4f} -> {baseline:.4f} after {STEPS} steps on {arguments.device}")
    for precision in arguments.precision:
        first, last = train(precision, arguments.device)
        print(f"{precision:<6} {first:.4f} -> {last:.4f}, {last / baseline - 1:+.2%} from torch")


if __name__ == "__main__":
    main()
