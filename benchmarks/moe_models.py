"""The routed experts of models with four-bit weights, against the same layers in block FP8."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

import ferrogemm
import timing

# The formats of the weights, and of the activations or None for BF16.
Formats = tuple[Any, Any]
# Tokens, their experts and their routing weights.
Batch = tuple[Tensor, Tensor, Tensor]

FP8: Formats = ("block", "token")
MXFP4: list[Formats] = [("mxfp4", None), ("mxfp4", "token")]
CHECKED_TOKENS = 4
# Results and activations are rounded to BF16. In FP8 a few activations round the other way.
TOLERANCE = {None: 0.01, "token": 0.02}


@dataclass(frozen=True)
class Model:
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    formats: Sequence[Formats]
    options: Mapping[str, Any] = field(default_factory=dict)
    has_biases: bool = False


GPT_OSS = {"activation": "swiglu_oai", "clamp": 7.0, "interleaved": True}
MODELS = {
    "gpt-oss-120b": Model(128, 4, 2880, 2880, MXFP4, GPT_OSS, has_biases=True),
    "DeepSeek-V4-Flash": Model(256, 6, 4096, 2048, MXFP4, {"clamp": 10.0}),
    "Kimi-K2.5": Model(384, 8, 7168, 2048, [("int4_g32", None)]),
}


def restored(operand: Any) -> Tensor:
    return ferrogemm.dequantize(operand, out_dtype=torch.float32).double()


@dataclass(frozen=True)
class Layer:
    gate_up: Any
    down: Any
    activation_format: Any
    options: Mapping[str, Any]

    def __call__(self, batch: Batch, **more: Any) -> Tensor:
        options = {**self.options, **more, "activation_format": self.activation_format}
        return ferrogemm.moe(*batch, self.gate_up, self.down, **options)

    def _project(self, name: str, expert: int, row: Tensor) -> Tensor:
        if self.activation_format:
            row = restored(ferrogemm.quantize(row.float()[None], self.activation_format))[0]
        stack, bias = getattr(self, name), self.options.get(f"{name}_bias")
        parts = tuple(part[expert] if isinstance(part, Tensor) else part for part in stack)
        product = restored(parts) @ row
        return product if bias is None else product + bias[expert]

    def expected(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """One token's result in float64."""
        total, limit = torch.zeros_like(x.double()), self.options.get("clamp", torch.inf)
        slope, offset = {"swiglu": (1, 0), "swiglu_oai": (1.702, 1)}[
            self.options.get("activation", "swiglu")
        ]
        for expert, weight in zip(ids.tolist(), weights.tolist()):
            both = self._project("gate_up", expert, x.double())
            gate, up = both.view(-1, 2).T if self.options.get("interleaved") else both.view(2, -1)
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
            activated = gate * (slope * gate).sigmoid() * (up + offset)
            total += weight * self._project("down", expert, activated)
        return total

    def error(self, batch: Batch) -> float:
        tokens = torch.linspace(0, len(batch[0]) - 1, CHECKED_TOKENS).long().unique().tolist()
        expected = torch.stack([self.expected(*(part[t] for part in batch)) for t in tokens])
        return float((self(batch)[tokens] - expected).norm() / expected.norm())


def make_layers(model: Model, device: str) -> dict[str, Layer]:
    """The same weights in each format, with block FP8 first."""
    normal = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    all_formats, options, stacks = [FP8, *model.formats], dict(model.options), []
    names = dict.fromkeys(weights for weights, _ in all_formats)
    for name, rows, cols in [
        ("gate_up", 2 * model.intermediate, model.hidden),
        ("down", model.hidden, model.intermediate),
    ]:
        stack = normal(model.experts, rows, cols).mul_(2 / cols**0.5)
        stacks.append(
            {format: ferrogemm.repack(ferrogemm.quantize(stack, format)) for format in names}
        )
        del stack
        if model.has_biases:
            options[f"{name}_bias"] = normal(model.experts, rows)
    return {
        f"{rows or 'bf16'} x {weights}": Layer(
            stacks[0][weights], stacks[1][weights], rows, options
        )
        for weights, rows in all_formats
    }


def make_batches(model: Model, tokens: int, device: str) -> list[Batch]:
    """Enough routings that no expert stays in L2 from one call to the next."""
    x = torch.randn(tokens, model.hidden, dtype=torch.bfloat16, device=device)
    count = 8 if tokens * model.top_k < model.experts else 1
    draws = [torch.rand(tokens, model.experts, device=device) for _ in range(count)]
    return [(x, ids, weights) for weights, ids in (draw.topk(model.top_k) for draw in draws)]


def load_kernels(layers: Sequence[Layer], batches: Sequence[Batch]) -> None:
    """One after the other, compiling would take longer than all the rest."""
    settings = ferrogemm.Settings(compile_only=True)
    calls = [functools.partial(layer, batch) for layer in layers for batch in batches]
    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(lambda call: call(settings=settings), calls))


def measure(name: str, model: Model, sizes: Sequence[int], device: str) -> None:
    layers = make_layers(model, device)
    routings = {tokens: make_batches(model, tokens, device) for tokens in sizes}
    load_kernels(list(layers.values()), [batches[0] for batches in routings.values()])
    print(f"{name:<18}" + "".join(f"{label:>25}" for label in layers))
    for tokens, batches in routings.items():
        bursts, errors, out = {}, {}, torch.empty_like(batches[0][0])
        for label, layer in layers.items():
            errors[label] = layer.error(batches[0])
            if not errors[label] < TOLERANCE[layer.activation_format]:
                raise SystemExit(f"{label}, {tokens} tokens: an error of {errors[label]:.1e}")
            call = functools.partial(layer, out=out)
            bursts[label] = timing.Burst(call, batches, len(batches), device)
            bursts[label].lengthen(timing.BURST_MICROSECONDS)
        times = timing.take_turns(bursts)
        in_fp8 = next(iter(times.values()))
        cells = (f"{t:11.1f} {in_fp8 / t:5.2f} {errors[label]:.1e}" for label, t in times.items())
        print(f"{f'tokens={tokens}':<18}" + "".join(cells), flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 128, 1024, 8192])
    parser.add_argument("--dry-run", action="store_true", help="small layers on the CPU")
    options = parser.parse_args(arguments)
    if not (options.dry_run or torch.cuda.is_available()):
        parser.error("there is no GPU; try --dry-run")
    device, sizes = "cpu" if options.dry_run else "cuda", options.tokens
    print(f"{timing.prepare(device)}: microseconds, speed against block FP8, and relative error")
    for name in options.model:
        model = MODELS[name]
        if options.dry_run:
            model = replace(model, experts=model.top_k + 1, hidden=192, intermediate=128)
            sizes = sorted({min(tokens, 16) for tokens in sizes})
        measure(name, model, sizes, device)


if __name__ == "__main__":
    main()
