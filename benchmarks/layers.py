"""`ferrogemm.linear`, with its quantizing of activations, against torch's BF16 linear.

The shapes are Llama-8B's, with Q, K and V joined and gate and up joined. The CPU gets tiny ones.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import ferrogemm
import timing
import workloads

LAYERS = {"qkv": (6144, 4096), "o": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}
TORCH = "torch"
# The FP8 product alone, on activations that are quantized already.
BARE = "gemm"
# The most that each may differ from torch's result, on Gaussian data.
TOLERANCES = {"fp8": 0.05, "mxfp8": 0.05, "mxfp4": 0.14, "nvfp4": 0.12}


def multiply(inputs: Sequence[Tensor]) -> Tensor:
    x, *weight = inputs
    if len(weight) == 1:
        return torch.nn.functional.linear(x, weight[0])
    if x.dtype == torch.float8_e4m3fn:
        scales, values, weight_scales = weight
        return ferrogemm.gemm((x, scales), (values.T, weight_scales.T))
    return ferrogemm.linear(x, weight)


def race(m: int, weights: dict[str, Sequence[Tensor]], device: str) -> dict[str, float]:
    n, k = weights[TORCH][0].shape
    x = torch.randn(m, k, dtype=torch.bfloat16, device=device)
    expected, bursts = multiply([x, *weights[TORCH]]).float(), {}
    contestants = {name: [x, *weight] for name, weight in weights.items()}
    if "fp8" in weights:
        values, scales = ferrogemm.quantize(x)
        contestants[BARE] = [values, workloads.column_major(scales), *weights["fp8"]]
    for name, inputs in contestants.items():
        error = ((multiply(inputs) - expected).norm() / expected.norm()).item()
        if not error <= TOLERANCES.get("fp8" if name == BARE else name, 0):
            raise SystemExit(f"{name} differs from torch by {error:.1%} at {m}x{n}x{k}")
        copies = timing.rotation(inputs, sum(tensor.nbytes for tensor in inputs), device)
        # About a millisecond, and whole rounds of the copies.
        rounds = 1 if device == "cpu" else max(1, round(1e12 / (max(m, 256) * n * k * len(copies))))
        bursts[name] = timing.Burst(multiply, copies, rounds * len(copies), device)
    return timing.take_turns(bursts)


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--m", nargs="+", type=int, help="tokens in a call; 16 and 4096 on a GPU")
    parser.add_argument("--precision", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
    arguments = parser.parse_args(words)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    shrink = 64 if device == "cpu" else 1
    print(f"{timing.prepare(device)}; microseconds, and speed as a multiple of torch's")

    weights: dict[str, dict[str, Any]] = {}
    for name, (n, k) in LAYERS.items():
        layer = ferrogemm.nn.Linear(k // shrink, n // shrink, False, device, torch.bfloat16)
        weights[name] = {TORCH: [layer.weight.detach().normal_()]}
        for precision in arguments.precision:
            layer.precision = precision
            weights[name][precision] = layer.frozen().quantized_weight
    for m in arguments.m or [16, 4096 // shrink]:
        results = []
        for name, contestants in weights.items():
            times = race(m, contestants, device)
            cells = (f"{who} {us:7.2f} {times[TORCH] / us:4.2f}x" for who, us in times.items())
            print(f"{m:>5} {name:<8}", *cells, sep="  ", flush=True)
            results.append(times)
        means = []
        for precision in arguments.precision:
            peer = "fp8" if "fp4" in precision and "fp8" in arguments.precision else TORCH
            ratio = statistics.geometric_mean(times[peer] / times[precision] for times in results)
            means.append(f"{precision} {ratio:.2f}x {peer}")
        if "fp8" in arguments.precision:
            costs = [times["fp8"] / times[BARE] for times in results]
            mean = statistics.geometric_mean(costs)
            means.append(
                f"fp8 takes {mean:.3f} of the bare {BARE}'s time, at most {max(costs):.3f}"
            )
        print(f"Geometric means at M={m}:", ", ".join(means))


if __name__ == "__main__":
    main()
