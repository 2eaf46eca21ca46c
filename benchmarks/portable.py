"""The portable kernels against cuBLAS in BF16, and against the GPU's own kernels."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor

import ferrogemm
import timing

# M, N and K, and whether the weights' K is contiguous.
CASES = [
    (4096, 4096, 4096, True),
    (8192, 8192, 8192, True),
    (4096, 7168, 2048, True),
    (4096, 4096, 4096, False),
    (1024, 4096, 7168, True),
    (128, 7168, 7168, True),
    (16, 7168, 7168, True),
    (16, 2112, 7168, True),
]
PORTABLE = ferrogemm.Settings(portable=True)
CONTESTANTS: dict[str, Callable[[Sequence[Tensor]], Any]] = {
    "cuBLAS": lambda x: torch.mm(x[0], x[1]),
    "BF16": lambda x: ferrogemm.gemm(x[0], x[1], settings=PORTABLE),
    "own BF16": lambda x: ferrogemm.gemm(x[0], x[1]),
    "FP8": lambda x: ferrogemm.gemm((x[2], x[3]), (x[4], x[5]), settings=PORTABLE),
    "own FP8": lambda x: ferrogemm.gemm((x[2], x[3]), (x[4], x[5])),
}


def race(m: int, n: int, k: int, is_k_major: bool, device: str) -> dict[str, float]:
    a = torch.randn(m, k, dtype=torch.bfloat16, device=device)
    weights = torch.randn(n, k, dtype=torch.bfloat16, device=device)
    b = weights.T if is_k_major else weights.T.contiguous()
    inputs = [a, b, *ferrogemm.quantize(a), *ferrogemm.quantize(weights, "block").T]
    expected = a[-64:].float() @ b.float()
    for name, call in CONTESTANTS.items():
        error = (call(inputs)[-64:] - expected).norm() / expected.norm()
        if not error < (0.06 if "FP8" in name else 0.004):
            raise SystemExit(f"{name} is wrong at {m}x{n}x{k}: relative error {error:.1e}")

    copies = timing.rotation(inputs, (m + n) * k, device)
    calls = max(len(copies), min(4 * 4096**3 // (m * n * k), 32))
    bursts = {name: timing.Burst(call, copies, calls, device) for name, call in CONTESTANTS.items()}
    return timing.take_turns(bursts)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"{timing.prepare(device)}; microseconds")
    print(f"{'':<20}{''.join(f'{name:>10}' for name in CONTESTANTS)}   BF16 TFLOPS, of cuBLAS")
    for *sizes, is_k_major in CASES:
        m, n, k = (max(size // 128, 1) if device == "cpu" else size for size in sizes)
        times = race(m, n, k, is_k_major, device)
        label = f"{m}x{n}x{k} {'NT' if is_k_major else 'NN'}"
        row = "".join(f"{taken:10.1f}" for taken in times.values())
        tflops, share = 2e-6 * m * n * k / times["BF16"], times["cuBLAS"] / times["BF16"]
        print(f"{label:<20}{row}{tflops:14.0f}{share:12.2f}", flush=True)


if __name__ == "__main__":
    main()
