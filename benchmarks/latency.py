"""Host time: first calls with empty caches, and warm calls. Without a GPU it uses the CPU."""

from __future__ import annotations

import argparse
import functools
import importlib
import os
import statistics
import tempfile
import time
from typing import Any, Callable

import torch

import ferrogemm
import timing
import workloads
from report import describe

# Few enough to fit in the launch queue, so that the host never waits for the GPU.
CALLS = 200


def first_call(call: Callable[[], Any], device: str) -> str:
    timing.synchronize(device)
    began = time.perf_counter()
    call()
    timing.synchronize(device)
    return f"{time.perf_counter() - began:.3f} s"


def warm_call(call: Callable[[], Any], device: str) -> str:
    call()
    samples = []
    for _ in range(15):
        timing.synchronize(device)
        began = time.perf_counter()
        for _ in range(CALLS):
            call()
        samples.append((time.perf_counter() - began) * 1e6 / CALLS)
    return f"{statistics.median(samples):.1f} us"


def measure(device: str, peer: str) -> None:
    def show(label: str, timer: Callable[..., str], call: Callable[[], Any]) -> None:
        try:
            outcome = timer(call, device)
        except Exception as error:
            outcome = describe(error)[:200]
        print(f"{label:<58}{outcome}", flush=True)

    def product(api: Any, work: workloads.Workload) -> Callable[[], Any]:
        call, a, b, d = api.fp8_gemm_nt, tuple(work.inputs[:2]), tuple(work.inputs[2:]), work.out
        return lambda: call(a, b, d)

    on_gpu = device != "cpu"
    shapes = [(4096, 4096, 7168), (16, 2112, 7168)] if on_gpu else [(16, 128, 256)]
    cold = {shape: workloads.Fp8(device, *shape) for shape in shapes}
    experts = (32, 192, 4096, 7168) if on_gpu else (2, 8, 128, 256)
    grouped = [kind(device, *experts) for kind in (workloads.Contiguous, workloads.Masked)]
    small = workloads.Fp8(device, *((128, 1024, 512) if on_gpu else (4, 8, 128)))
    for module in ("ferrogemm.deep_gemm", peer):
        try:
            api = importlib.import_module(module)
        except Exception as error:
            print(f"{module}: {describe(error)[:200]}")
            continue
        for shape, work in cold.items():
            show(f"{module}, first call on {shape}", first_call, product(api, work))
        for each in grouped:
            label = f"{module}, first {type(each).__name__.lower()} call"
            show(label, first_call, functools.partial(each.bind(api), each.inputs))
        show(f"{module}, warm", warm_call, product(api, small))

    a, b = ferrogemm.Quantized(*small.inputs[:2]), ferrogemm.Quantized(*small.inputs[2:]).T
    x, out = small.gaussian(*a.values.shape), small.out
    show(
        "ferrogemm.linear, first call on a token", first_call, lambda: ferrogemm.linear(x[:1], b.T)
    )
    show("ferrogemm.gemm with out, warm", warm_call, lambda: ferrogemm.gemm(a, b, out=out))
    show("ferrogemm.gemm, warm", warm_call, lambda: ferrogemm.gemm(a, b))
    show("ferrogemm.quantize with out, warm", warm_call, lambda: ferrogemm.quantize(x, out=a))
    if cublas := small.cublas:
        show("torch._scaled_mm, warm", warm_call, lambda: cublas(small.inputs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", default="deep_gemm", metavar="MODULE")
    peer = parser.parse_args().peer
    with tempfile.TemporaryDirectory() as empty:
        # The last is the cache that NVRTC shares with the driver.
        for variable in ("FERROGEMM_CACHE_DIR", "DG_JIT_CACHE_DIR", "CUDA_CACHE_PATH"):
            os.environ[variable] = os.path.join(empty, variable)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        print(timing.prepare(device))
        measure(device, peer)


if __name__ == "__main__":
    main()
