"""`ferrogemm.attention` and its portable kernel against torch's flash and cuDNN back ends.

Each timing is a CUDA graph over one set of FP16 inputs. A ratio is the peer's time over ours.
"""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import ferrogemm
import timing
from ferrogemm import _native

Call = Callable[[Any], Tensor]

# A graph of about a millisecond at 500 TFLOPS, but no longer than this many calls.
GRAPH_FLOPS, MOST_CALLS = 5e11, 100
CHECKED_ROWS = 64
KERNELS = {"ours": ferrogemm.Settings(), "portable": ferrogemm.Settings(portable=True)}


class Shape(NamedTuple):
    batch: int
    heads: int
    length: int
    head_size: int
    is_causal: bool

    @property
    def label(self) -> str:
        return ", ".join(map(str, self[:4])) + ", causal" * self.is_causal

    @property
    def flops(self) -> int:
        products = self.batch * self.heads * self.length**2 * self.head_size
        return (2 if self.is_causal else 4) * products


SHAPES = [
    Shape(2, 8, 512, 64, False),
    Shape(8, 16, 512, 64, False),
    Shape(4, 32, 2048, 128, True),
    Shape(2, 16, 8192, 128, False),
    Shape(2, 16, 8192, 128, True),
    Shape(2, 16, 4096, 64, False),
    Shape(1, 32, 512, 128, True),
]


def ours(is_causal: bool, settings: ferrogemm.Settings) -> Call:
    return lambda x: ferrogemm.attention(x[0], x[1], x[2], is_causal=is_causal, settings=settings)


def contestants(is_causal: bool, device: str) -> dict[str, Call]:
    def torchs(backend: SDPBackend) -> Call:
        def call(x: Any) -> Tensor:
            with sdpa_kernel(backend):
                return scaled_dot_product_attention(x[0], x[1], x[2], is_causal=is_causal)

        return call

    cudnn = SDPBackend.MATH if device == "cpu" else SDPBackend.CUDNN_ATTENTION
    peers = {"flash": torchs(SDPBackend.FLASH_ATTENTION), "cudnn": torchs(cudnn)}
    return {name: ours(is_causal, settings) for name, settings in KERNELS.items()} | peers


def tilings(inputs: list[Tensor], is_causal: bool) -> Iterator[tuple[str, Call]]:
    """Each kernel's tilings for the head size, without those that this GPU refuses."""
    for name, settings in KERNELS.items():
        listed = _native.attention_tilings(settings.portable, inputs[0].shape[-1])
        for index, tiling in enumerate(listed):
            call = ours(is_causal, settings._forcing(tiling))
            try:
                call(inputs)
            except ferrogemm.InvalidArgumentError:
                continue
            yield f"{name} {index} ({tiling})", call


def is_right(out: Tensor, inputs: list[Tensor], is_causal: bool) -> bool:
    """Some rows of every head, against FP32."""
    query, key, value = inputs
    positions = torch.arange(key.shape[2], device=key.device)
    rows = positions[:: max(1, len(positions) // CHECKED_ROWS - 1)]
    scores = query[:, :, rows].float() @ key.float().mT / math.sqrt(key.shape[3])
    if is_causal:
        scores.masked_fill_(positions > rows[:, None], -math.inf)
    expected = scores.softmax(-1) @ value.float()
    return torch.allclose(out[:, :, rows].float(), expected, atol=1e-3, rtol=1e-3)


def contest(shape: Shape, device: str, with_tilings: bool) -> dict[str, float]:
    """Microseconds for each contestant. One that fails or is wrong is reported and left out."""
    inputs = [torch.randn(shape[:4], dtype=torch.float16, device=device) for _ in range(3)]
    calls = contestants(shape.is_causal, device)
    if with_tilings:
        calls.update(tilings(inputs, shape.is_causal))
    count = 1 if device == "cpu" else min(MOST_CALLS, math.ceil(GRAPH_FLOPS / shape.flops))
    bursts = {}
    for name, call in calls.items():
        try:
            call(inputs)
        except (RuntimeError, ferrogemm.Error) as error:
            print(f"{name} failed on {shape.label}: {error}")
            continue
        burst = timing.Burst(call, [inputs], count, device)
        burst.microseconds_per_call()
        if is_right(burst.last_result, inputs, shape.is_causal):
            bursts[name] = burst
        else:
            print(f"{name} is wrong on {shape.label}")
    return timing.take_turns(bursts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tilings", action="store_true", help="time every tiling too")
    parser.add_argument("--dry-run", action="store_true", help="tiny shapes on the CPU")
    arguments = parser.parse_args()
    shapes, device = SHAPES, "cuda"
    if arguments.dry_run:
        shapes, device = [Shape(1, 2, 40, 64, False), Shape(2, 1, 24, 128, True)], "cpu"
    names, ratios = ("ours", "portable", "flash", "cudnn"), ("/flash", "/cudnn", "port./flash")
    print(f"{timing.prepare(device)}, times in us\n{'Batch, heads, length, size':<28}", end="")
    print("".join(f"{title:>12}" for title in (*names, "TFLOPS", *ratios)))
    has_failed = False
    for shape in shapes:
        taken = contest(shape, device, arguments.tilings)
        own, portable, flash, cudnn = times = [taken.pop(name, math.nan) for name in names]
        figures = *times, shape.flops / own / 1e6, flash / own, cudnn / own, flash / portable
        print(f"{shape.label:<28}" + "".join(f"{figure:12.2f}" for figure in figures), flush=True)
        if taken:
            print("    " + ", ".join(f"{name}: {time:.1f}" for name, time in taken.items()))
        has_failed |= math.isnan(own + portable)
    sys.exit(int(has_failed))


if __name__ == "__main__":
    main()
