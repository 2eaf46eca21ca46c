"""Products of MX, NVFP4 and INT4 operands against block FP8, on Llama-8B's layers or experts."""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import ferrogemm
import timing

LAYERS = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
# DeepSeek-V3's gates and ups.
EXPERT = (4096, 7168)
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


def even_routing(rows: int, experts: int, device: str) -> Tensor:
    """The offsets of groups, when each row picks one at random."""
    sizes = torch.randint(experts, (rows,)).bincount(minlength=experts)
    return torch.nn.functional.pad(sizes.cumsum(0), (1, 0)).to(device, torch.int32)


def burst(
    x: Tensor, w: Tensor, offsets: Tensor | None, formats: tuple[Any, Any], device: str
) -> timing.Burst:
    a: Any = ferrogemm.quantize(x, formats[0]) if formats[0] else x
    b = ferrogemm.quantize(w, formats[1])
    multiply: Any = ferrogemm.gemm
    checked, last = slice(-CHECKED_ROWS, None), b
    if offsets is not None:
        multiply = functools.partial(ferrogemm.grouped_gemm, offsets=offsets)
        group = int(offsets.diff().argmax())
        checked = slice(*offsets[group : group + 2].tolist())
        last = ferrogemm.quantize(w[group], formats[1])
    out = multiply(a, b.T)
    rows = ferrogemm.dequantize(a, out_dtype=torch.float32) if formats[0] else x.float()
    # A product rounds INT4 weights to their scales' type.
    kept = b.scales.dtype if isinstance(b, ferrogemm.QuantizedInt4) else torch.float32
    expected = rows[checked] @ ferrogemm.dequantize(last, out_dtype=kept).float().T
    error = (out[checked] - expected).norm() / expected.norm()
    if not error < 3e-3:
        raise SystemExit(f"{formats} at {list(out.shape)}: a relative error of {error:.1e}")

    tensors = [part for part in b if isinstance(part, Tensor)]
    weight_bytes = sum(part.numel() * part.element_size() for part in tensors)
    rotation = timing.rotation(tensors, weight_bytes, device)
    copies: list[Any] = [type(b)(*parts, *b[len(parts) :]).T for parts in rotation]
    rough_microseconds = 3 + weight_bytes / 2.5e6 + len(x) * w.shape[-2:].numel() / 3e8
    rounds = max(1, round(BURST_MICROSECONDS / rough_microseconds / len(copies)))
    calls = 1 if device == "cpu" else rounds * len(copies)
    return timing.Burst(lambda weights: multiply(a, weights, out=out), copies, calls, device)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--m", type=int, nargs="+", default=[1, 16, 64, 256, 4096], help="tokens")
    parser.add_argument("--experts", type=int, help="groups, with that many tokens on average")
    options = parser.parse_args(arguments)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    shrink = 32 if device == "cpu" else 1
    print(f"{timing.prepare(device)}: microseconds, and the speed against fp8")
    print(f"{'M x N x K':<18}" + "".join(f"{name:>16}" for name in CONTESTANTS))
    for m in options.m:
        ratios: dict[str, list[float]] = {name: [] for name in CONTESTANTS}
        stack = [options.experts] if options.experts else []
        rows = m * (options.experts or 1)
        offsets = even_routing(rows, options.experts, device) if stack else None
        for n, k in [EXPERT] if stack else LAYERS:
            x = torch.randn(rows, k // shrink, dtype=torch.bfloat16, device=device)
            w = (
                torch.randn(*stack, n // shrink, k // shrink, dtype=torch.bfloat16, device=device)
                / 50
            )
            bursts = {
                name: burst(x, w, offsets, formats, device) for name, formats in CONTESTANTS.items()
            }
            times = timing.take_turns(bursts)
            for name, taken in times.items():
                ratios[name].append(times["fp8"] / taken)
            cells = (f"{times[name]:10.1f} {ratios[name][-1]:5.2f}" for name in CONTESTANTS)
            print(f"{f'{m}x{w.shape[-2]}x{w.shape[-1]}':<18}" + "".join(cells), flush=True)
        means = (f"{statistics.geometric_mean(values):16.2f}" for values in ratios.values())
        print(f"{'geometric mean':<18}" + "".join(means), flush=True)


if __name__ == "__main__":
    main()
