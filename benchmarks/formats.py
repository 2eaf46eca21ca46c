"""Products of MX, NVFP4 and INT4 operands against block FP8, on Llama-8B's layers."""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import ferrogemm
import timing

LAYERS = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
# The formats of the activations and of the weights. The first is what the others are set against.
CONTESTANTS = {
    "fp8": ("token", "block"),
    "bf16 x mxfp4": (None, "mxfp4"),
    "bf16 x nvfp4": (None, "nvfp4"),
    "bf16 x int4": (None, "int4"),
    "fp8 x mxfp4": ("token", "mxfp4"),
    "mxfp8": ("mxfp8", "mxfp8"),
}
CHECKED_ROWS = 16
BURST_MICROSECONDS = 1000


def burst(x: Tensor, w: Tensor, formats: tuple[Any, Any], device: str) -> timing.Burst:
    a: Any = ferrogemm.quantize(x, formats[0]) if formats[0] else x
    b = ferrogemm.quantize(w, formats[1])
    out = ferrogemm.gemm(a, b.T)
    rows = ferrogemm.dequantize(a, out_dtype=torch.float32) if formats[0] else x.float()
    # A product rounds INT4 weights to their scales' type.
    kept = b.scales.dtype if isinstance(b, ferrogemm.QuantizedInt4) else torch.float32
    expected = rows[-CHECKED_ROWS:] @ ferrogemm.dequantize(b, out_dtype=kept).float().T
    error = (out[-CHECKED_ROWS:] - expected).norm() / expected.norm()
    if not error < 3e-3:
        raise SystemExit(f"{formats} at {list(out.shape)}: a relative error of {error:.1e}")

    tensors = [part for part in b if isinstance(part, Tensor)]
    weight_bytes = sum(part.numel() * part.element_size() for part in tensors)
    rotation = timing.rotation(tensors, weight_bytes, device)
    copies: list[Any] = [type(b)(*parts, *b[len(parts) :]).T for parts in rotation]
    rough_microseconds = 3 + weight_bytes / 2.5e6 + len(x) * w.numel() / 3e8
    rounds = max(1, round(BURST_MICROSECONDS / rough_microseconds / len(copies)))
    calls = 1 if device == "cpu" else rounds * len(copies)
    return timing.Burst(lambda weights: ferrogemm.gemm(a, weights, out=out), copies, calls, device)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--m", type=int, nargs="+", default=[1, 16, 64, 256, 4096], help="tokens")
    options = parser.parse_args(arguments)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    shrink = 32 if device == "cpu" else 1
    print(f"{timing.prepare(device)}: microseconds, and the speed against fp8")
    print(f"{'M x N x K':<18}" + "".join(f"{name:>16}" for name in CONTESTANTS))
    for m in options.m:
        ratios: dict[str, list[float]] = {name: [] for name in CONTESTANTS}
        for n, k in LAYERS:
            x = torch.randn(m, k // shrink, dtype=torch.bfloat16, device=device)
            w = torch.randn(n // shrink, k // shrink, dtype=torch.bfloat16, device=device) / 50
            bursts = {name: burst(x, w, formats, device) for name, formats in CONTESTANTS.items()}
            times = timing.take_turns(bursts)
            for name, taken in times.items():
                ratios[name].append(times["fp8"] / taken)
            cells = (f"{times[name]:10.1f} {ratios[name][-1]:5.2f}" for name in CONTESTANTS)
            print(f"{f'{m}x{len(w)}x{w.shape[1]}':<18}" + "".join(cells), flush=True)
        means = (f"{statistics.geometric_mean(values):16.2f}" for values in ratios.values())
        print(f"{'geometric mean':<18}" + "".join(means), flush=True)


if __name__ == "__main__":
    main()
