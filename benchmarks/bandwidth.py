"""The memory-bound kernels against a plain copy, counting bytes read and written."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

import ferrogemm
import timing
from report import describe


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # Even the FP8 matrix is several times the L2 cache.
    rows, cols = (256, 256) if device == "cpu" else (24576, 7168)
    print(f"{timing.prepare(device)}, {rows}x{cols}")
    x = torch.randn(rows, cols, dtype=torch.bfloat16, device=device)
    y = torch.empty_like(x)

    def microseconds(call: Callable[[], Any]) -> float:
        call()
        burst = timing.Burst(lambda _: call(), [None], 5, device)
        return timing.take_turns({"": burst})[""]

    def quantizing(block: Any, source: Tensor = x) -> float:
        out = ferrogemm.quantize(source, block)
        return microseconds(lambda: ferrogemm.quantize(source, block, out=out))

    def dequantizing(block: Any) -> float:
        pair = ferrogemm.quantize(x, block)
        return microseconds(lambda: ferrogemm.dequantize(pair, out=y))

    def transposing() -> float:
        """The pass has no call of its own: it is what an NN product costs beyond an NT one."""
        a, (values, scales) = ferrogemm.quantize(x[:16]), ferrogemm.quantize(x, "block").T

        def product(b: Tensor) -> float:
            return microseconds(lambda: ferrogemm.gemm(a, (b, scales)))

        return product(values.contiguous()) - product(values)

    copy = microseconds(lambda: y.copy_(x))
    # Bytes moved for each element, and the timing.
    kernels: dict[str, tuple[float, Callable[[], float]]] = {
        "copy": (4, lambda: copy),
        "quantize token": (3, lambda: quantizing("token")),
        "quantize channel": (3, lambda: quantizing("channel")),
        "quantize block": (3, lambda: quantizing("block")),
        "quantize row": (3, lambda: quantizing("row")),
        "quantize mxfp8": (3 + 1 / 32, lambda: quantizing("mxfp8")),
        "... of x.T": (3 + 1 / 32, lambda: quantizing("mxfp8", x.T)),
        "... in e5m2": (3 + 1 / 32, lambda: quantizing("mxfp8_e5m2")),
        "quantize mxfp4": (2.5 + 1 / 32, lambda: quantizing("mxfp4")),
        # Finding the scale of the whole tensor reads it once more.
        "quantize nvfp4": (4.5 + 1 / 16, lambda: quantizing("nvfp4")),
        "dequantize": (3, lambda: dequantizing("block")),
        "dequantize mxfp8": (3 + 1 / 32, lambda: dequantizing("mxfp8")),
        "dequantize mxfp4": (2.5 + 1 / 32, lambda: dequantizing("mxfp4")),
        "transposing pass": (2, transposing),
    }
    for name, (element_bytes, timer) in kernels.items():
        try:
            taken = timer()
        except ferrogemm.Error as error:
            print(f"{name:<17}{describe(error)[:200]}")
            continue
        speed, share = element_bytes * x.numel() / taken / 1e3, element_bytes / taken / (4 / copy)
        print(f"{name:<17}{taken:8.1f} us {speed:6.0f} GB/s {share:5.0%} of the copy", flush=True)


if __name__ == "__main__":
    main()
