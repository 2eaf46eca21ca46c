"""How soon one weight shape is ready for every M, and whether memory then stays flat."""

from __future__ import annotations

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time

import torch

from ferrogemm import _native, deep_gemm

MIB = 1 << 20


def memory(device: str) -> str:
    with open("/proc/self/statm") as file:
        resident = int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    text = f"host {resident / MIB:.1f} MiB"
    if device == "cuda":
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()
        text += f", device {(total - free) / MIB:.1f} MiB"
    return text


def measure(options: argparse.Namespace) -> None:
    n, k, most = options.n, options.k, options.max_m
    command = [sys.executable, "-m", "ferrogemm", "precompile", f"{n}x{k}", "--max-m", str(most)]
    start = time.perf_counter()
    subprocess.run(command, check=True)
    print(f"Ready after {time.perf_counter() - start:.1f} s on {os.cpu_count()} cores")

    device = "cuda" if torch.cuda.is_available() else "cpu"

    def operand(rows: int, rows_per_scale: int) -> tuple[torch.Tensor, torch.Tensor]:
        values = torch.zeros(rows, k, dtype=torch.uint8, device=device).view(torch.float8_e4m3fn)
        return values, torch.ones(-(-rows // rows_per_scale), -(-k // 128), device=device)

    (values, scales), weights = operand(most, 1), operand(n, 128)
    d = torch.empty(most, n, dtype=torch.bfloat16, device=device)

    def call(m: int) -> None:
        deep_gemm.fp8_gemm_nt((values[:m], scales[:m]), weights, d[:m])

    for m in range(1, most + 1):
        call(m)
    print(f"Sweeping M to {most} on {device} compiled {_native.compile_count()}: {memory(device)}")

    # Mostly small, as in serving, which also keeps the run short.
    rows = random.Random(0)
    for part in range(1, 5):
        for _ in range(options.calls // 4):
            call(round(most ** (rows.random() ** 4)))
        print(f"After {part * (options.calls // 4)} calls: {memory(device)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n", type=int, default=7168)
    parser.add_argument("--k", type=int, default=2048)
    parser.add_argument("--max-m", type=int, default=16384)
    parser.add_argument("--calls", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(FERROGEMM_CACHE_DIR=folder, CUDA_CACHE_DISABLE="1")
        measure(options)


if __name__ == "__main__":
    main()
