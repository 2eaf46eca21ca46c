"""`rms_norm` against a copy of the same bytes and torch's own, in BF16."""

from __future__ import annotations

from typing import Any, Callable

import torch

import ferrogemm
import timing

# Decoding, whose time is latency, and then matrices of several times the L2 cache.
SHAPES = [(1, 4096), (32, 4096), (1024, 128)] + [
    (2**27 // width, width) for width in (64, 128, 576, 1001, 2048, 4096, 5120, 7168, 16384, 32768)
]


def measure(rows: int, width: int, device: str) -> dict[str, float]:
    x, residual, out, total = torch.randn(4, rows, width, dtype=torch.bfloat16, device=device)
    weight = torch.randn(width, dtype=torch.bfloat16, device=device)
    calls: dict[str, Callable[[Any], Any]] = {
        "copy": lambda _: out.copy_(x),
        "torch": lambda _: torch.rms_norm(x, [width], weight, 1e-6),
        "ours": lambda _: ferrogemm.rms_norm(x, weight, 1e-6, out=out),
        "residual": lambda _: ferrogemm.rms_norm(
            x, weight, 1e-6, residual=residual, out=(out, total)
        ),
    }
    for call in calls.values():
        call(None)
    bursts = {name: timing.Burst(call, [None], 10, device) for name, call in calls.items()}
    return timing.take_turns(bursts)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(timing.prepare(device))
    for rows, width in SHAPES if device == "cuda" else SHAPES[:1]:
        taken = measure(rows, width, device)
        copy, ours, added = taken["copy"], taken["ours"], taken["residual"]
        print(
            f"{rows:>8}x{width:<6}{ours:7.1f} us {4 * rows * width / ours / 1e3:5.0f} GB/s",
            f"{copy / ours:5.0%} of the copy, {taken['torch'] / ours:.2f} of torch;",
            f"with a residual {added:7.1f} us {2 * copy / added:5.0%} of two copies",
            flush=True,
        )


if __name__ == "__main__":
    main()
