"""`rms_norm` in BF16 against a copy of the same bytes and torch's own, or against FlashInfer."""

from __future__ import annotations

import argparse
import statistics
from typing import Any, Callable

import torch

import ferrogemm
import timing

# Decoding, whose time is latency, and then matrices of several times the L2 cache.
SHAPES = [(1, 4096), (32, 4096), (1024, 128)] + [
    (2**27 // width, width) for width in (64, 128, 576, 1001, 2048, 4096, 5120, 7168, 16384, 32768)
]
RACED_SHAPES = [(1, 7168), (64, 4096), (64, 7168), (1024, 4096), (16384, 4096), (16384, 7168)]


def race(rows: int, width: int) -> dict[str, float]:
    """With a residual, in place, on inputs that come from memory."""
    import flashinfer

    x, residual = torch.randn(2, rows, width, dtype=torch.bfloat16, device="cuda")
    weight = torch.randn(width, dtype=torch.bfloat16, device="cuda")
    calls: dict[str, Callable[[Any], Any]] = {
        "ours": lambda it: ferrogemm.rms_norm(it[0], weight, 1e-6, residual=it[1], out=tuple(it)),
        "flashinfer": lambda it: flashinfer.norm.fused_add_rmsnorm(*it, weight, 1e-6),
    }
    expected = torch.rms_norm(x.float() + residual.float(), [width], weight.float(), 1e-6)
    copies, bursts = timing.rotation([x.clone(), residual.clone()], 2 * x.nbytes, "cuda"), {}
    for name, call in calls.items():
        call(pair := [x.clone(), residual.clone()])
        if not (pair[0] - expected).norm() < 0.01 * expected.norm():
            raise SystemExit(f"{name} is wrong")
        bursts[name] = timing.Burst(call, copies, len(copies), "cuda")
        bursts[name].lengthen(timing.BURST_MICROSECONDS)
    return timing.take_turns(bursts)


def race_all() -> None:
    ratios = []
    for rows, width in RACED_SHAPES:
        ours, theirs = race(rows, width).values()
        ratios.append(theirs / ours)
        print(f"{rows:>8}x{width:<6}{ours:7.2f} us, FlashInfer {theirs:7.2f} us {ratios[-1]:5.2f}")
    print(f"mean {statistics.geometric_mean(ratios):.3f}, at least {min(ratios):.3f}")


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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flashinfer", action="store_true", help="race it, on a GPU")
    is_race = parser.parse_args().flashinfer
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(timing.prepare(device))
    if is_race:
        return race_all()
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
