"""RoPE, appends and the embedding look-up, against a copy that moves as many bytes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Callable

import torch
from torch import Tensor

import ferrogemm
import timing

# Decoding, whose time is latency, and then several times the L2 cache.
TOKENS = [1, 64, 16384]
PAGE = 64
# Its name, the call, and the bytes that it reads and writes.
Case = tuple[str, Callable[[Any], Any], int]


def cases(tokens: int, device: str) -> Iterator[Case]:
    def new(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device).to(dtype)

    pages, at = -(-tokens // PAGE), torch.arange(tokens, device=device)
    qkv, table, weight = new(tokens, 48, 128), new(tokens, 128, dtype=torch.float32), new(128)
    q, k, v = qkv.split([32, 8, 8], 1)
    plain, fp8 = (
        new(2, pages, PAGE, 8, 128, dtype=dtype).unbind(0)
        for dtype in (q.dtype, torch.float8_e4m3fn)
    )
    norms: dict[str, Any] = {"query_weight": weight, "key_weight": weight, "eps": 1e-6}

    def fused(cache: tuple[Tensor, ...], **options: Any) -> Callable[[Any], Any]:
        return lambda _: ferrogemm.rope_append_kv(q, k, v, table, at, cache, at, out=q, **options)

    turned = 2 * (q.nbytes + k.nbytes) + table.nbytes
    yield "rope", lambda _: ferrogemm.rope(q, k, table, at, out=(q, k)), turned
    yield "rope and append", fused(plain), turned + 2 * v.nbytes
    yield "with norms", fused(plain, **norms), turned + 2 * v.nbytes
    yield "with norms, to FP8", fused(fp8, **norms), turned + v.nbytes
    yield "append", lambda _: ferrogemm.append_kv(k, v, plain, at), 4 * v.nbytes

    heads, (latent, rope) = new(tokens, 16, 192), new(tokens, 576).split([512, 64], -1)
    inputs = heads, rope, latent, table[:, :64], at, new(pages, PAGE, 656, dtype=torch.uint8), at
    style: dict[str, Any] = {"interleaved": True, "rotate_last": True, "layout": "MLA"}
    moved = 2 * heads.nbytes + tokens * (2 * 576 + 4 * 64 + 656)
    yield (
        "MLA, to 656 bytes",
        lambda _: ferrogemm.rope_append_kv(*inputs, **style, out=heads),
        moved,
    )

    rows, out, chosen = new(tokens, 4096), new(tokens, 4096), torch.randperm(tokens, device=device)
    yield "embedding", lambda _: ferrogemm.embedding(chosen, rows, out=out), 2 * out.nbytes


def measure(call: Callable[[Any], Any], moved: int, device: str) -> dict[str, float]:
    source, target = torch.zeros(2, moved // 2, dtype=torch.uint8, device=device)
    calls = {"copy": lambda _: target.copy_(source), "ours": call}
    for each in calls.values():
        each(None)
    return timing.take_turns(
        {name: timing.Burst(each, [None], 20, device) for name, each in calls.items()}
    )


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(timing.prepare(device))
    for tokens in TOKENS if device == "cuda" else TOKENS[:1]:
        for name, call, moved in cases(tokens, device):
            taken = measure(call, moved, device)
            ours, copy = taken["ours"], taken["copy"]
            print(
                f"{name:<20}{tokens:>6} tokens{ours:8.2f} us {moved / ours / 1e3:5.0f} GB/s",
                f"{copy / ours:5.0%} of the copy",
                flush=True,
            )


if __name__ == "__main__":
    main()
