"""The CPU back end against torch's FP32 matmul."""

from __future__ import annotations

import argparse

import torch

import ferrogemm
import timing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024, help="M, N and K (default: 1024)")
    size = parser.parse_args().size
    a, b, out = torch.randn(size, size), torch.randn(size, size), torch.empty(size, size)
    bf16 = a.bfloat16(), b.bfloat16().T
    fp8 = ferrogemm.quantize(a), ferrogemm.quantize(b, "block").T
    calls = {
        "torch FP32": lambda _: torch.mm(a, b.T, out=out),
        "ferrogemm BF16": lambda _: ferrogemm.gemm(*bf16, out=out),
        "ferrogemm FP8": lambda _: ferrogemm.gemm(*fp8, out=out),
    }
    # No turns here: each library's idle threads spin for a while, and would slow the other's.
    times = {
        name: timing.take_turns({name: timing.Burst(call, [None], 10, "cpu")})[name]
        for name, call in calls.items()
    }
    print(f"{size}^3, with {torch.get_num_threads()} threads in torch")
    for name, taken in times.items():
        speed, share = 2 * size**3 / taken / 1e3, times["torch FP32"] / taken
        print(f"{name:<15}{taken / 1e3:8.2f} ms {speed:7.1f} GFLOPS {share:5.0%} of torch")


if __name__ == "__main__":
    main()
