"""What `fast_accumulation` gains and loses, for FP8 with a scale for each token and channel."""

from __future__ import annotations

import functools

import torch

import ferrogemm
import timing
import workloads

DEPTHS = (512, 4096, 14336)
CHECKED_ROWS = 256


def multiply(x: workloads.Inputs, out: torch.Tensor, settings: ferrogemm.Settings) -> None:
    ferrogemm.gemm((x[0], x[1]), (x[2].T, x[3]), out=out, settings=settings)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    size, depths = (4096, DEPTHS) if device == "cuda" else (16, DEPTHS[:1])
    print(f"{timing.prepare(device)}; microseconds, and the relative L2 error of an FP32 result")
    for k in depths:
        work = workloads.RowScales(device, size, size, k)
        a, a_scales, b, b_scales = (x.double() for x in work.inputs)
        expected = (a * a_scales)[:CHECKED_ROWS] @ (b.T * b_scales)
        copies = timing.rotation(work.inputs, work.input_bytes, device)
        out, errors, bursts = torch.empty(size, size, device=device), {}, {}
        for name in ("promoted", "fast"):
            settings = ferrogemm.Settings(fast_accumulation=name == "fast")
            multiply(work.inputs, out, settings)
            errors[name] = (out[:CHECKED_ROWS] - expected).norm() / expected.norm()
            call = functools.partial(multiply, out=out.bfloat16(), settings=settings)
            call(work.inputs)
            bursts[name] = timing.Burst(call, copies, len(copies), device)
            bursts[name].lengthen(timing.BURST_MICROSECONDS)
        times = timing.take_turns(bursts)
        cells = (f"{name} {times[name]:7.1f} {error:.1e}" for name, error in errors.items())
        print(f"{size}x{size}x{k:<6}", *cells, sep="  ", flush=True)


if __name__ == "__main__":
    main()
