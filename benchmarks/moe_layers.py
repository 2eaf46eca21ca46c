"""Data for the MoE benchmark, the right answer, and a layer around another library's GEMMs."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch import Tensor

from ferrogemm import _native
from report import MISSING
from workloads import BLOCK, Expected, dequantized

E4M3 = torch.float8_e4m3fn
Pair = tuple[Tensor, Tensor]
CHECKED_TOKENS = 12
# DeepGEMM's layouts, and the rows that each aligns groups to.
LAYOUTS = {"contiguous": 128, "contiguous64": 64, "masked": 128}


@dataclass(frozen=True)
class Model:
    """The first `local` of the `experts` are on this device."""

    local: int
    experts: int
    top_k: int
    hidden: int
    intermediate: int


@functools.lru_cache(maxsize=1)
def expert_weights(model: Model, device: str) -> tuple[Pair, Pair]:
    """Weights that keep the size of what passes through them."""

    def draw(rows: int, cols: int) -> Pair:
        values = torch.randn(model.local, rows, cols, dtype=torch.bfloat16, device=device)
        scales = torch.rand(model.local, rows // BLOCK, cols // BLOCK, device=device) + 0.5
        return values.mul_(128).clamp_(-448, 448).to(E4M3), scales / (128 * cols**0.5)

    return draw(2 * model.intermediate, model.hidden), draw(model.hidden, model.intermediate)


def requantized(vector: Tensor) -> Tensor:
    blocks = vector.float().view(-1, BLOCK)
    scales = blocks.abs().amax(dim=1, keepdim=True) / 448
    return ((blocks / scales).to(E4M3).float() * scales).flatten()


def route(model: Model, tokens: int, generator: torch.Generator, skew: float) -> Pair:
    """Each token's weights and experts. The experts' popularity is log-normal with sigma `skew`."""
    draws = torch.rand(tokens, model.experts, generator=generator, device=generator.device)
    if skew:
        popularity = draws.new_empty(model.experts).log_normal_(0, skew, generator=generator)
        # The largest of these are a sample without replacement, in proportion to popularity.
        draws = draws ** (popularity.mean() / popularity)
    weights, ids = draws.topk(model.top_k)
    return weights, ids


class Batch:
    """Tokens that are routed at random, at least one of them to a local expert."""

    def __init__(
        self, model: Model, tokens: int, generator: torch.Generator, device: str, skew: float = 0
    ) -> None:
        while True:
            weights, ids = route(model, tokens, generator, skew)
            self.counts = ids.flatten().bincount(minlength=model.experts)[: model.local].tolist()
            if any(self.counts):
                break
        x = torch.randn(tokens, model.hidden, dtype=torch.bfloat16, device=device)
        self.model, self.out = model, torch.empty_like(x)
        self.layer = (x, ids.int(), weights / model.top_k, *expert_weights(model, device))
        self.busy_tokens = (ids < model.local).any(dim=1).nonzero().flatten().tolist()

    def expected(self) -> Iterator[Expected]:
        x, ids, weights, gate_up, down = self.layer
        for token in self.busy_tokens[:: math.ceil(len(self.busy_tokens) / CHECKED_TOKENS)]:
            vector, total = requantized(x[token]), x.new_zeros(x.shape[1], dtype=torch.float32)
            for expert, weight in zip(ids[token].tolist(), weights[token].tolist()):
                if expert < self.model.local:
                    first, second = (dequantized(w[expert], s[expert]) for w, s in (gate_up, down))
                    gate, up = (first @ vector).chunk(2)
                    total += weight * (second @ requantized(gate * gate.sigmoid() * up))
            yield token, total

    def step_bytes(self) -> dict[str, float]:
        """What each step has to read and write."""
        rows, hidden, fp8 = sum(self.counts), self.model.hidden, 1 + 4 / BLOCK
        return {
            "gather": (2 * len(self.busy_tokens) + fp8 * rows) * hidden,
            "activate": (4 + fp8) * rows * self.model.intermediate,
            "combine": 2 * (rows + len(self.out)) * hidden,
        }


class Unfused:
    """The buffers of one batch in one of DeepGEMM's layouts, and the calls on them.

    The peer gets buffers of just the size that the routing needs, and its labels or counts, for
    free. `memory` gives the flat storage for each buffer.
    """

    def __init__(self, batch: Batch, layout: str, memory: Callable[[int, int], Tensor]) -> None:
        model, device, counts = batch.model, batch.out.device, batch.counts
        self.batch, self.is_masked, self.alignment = batch, layout == "masked", LAYOUTS[layout]
        if self.is_masked:
            self.alignment = max(self.alignment, 1 << (max(counts) - 1).bit_length())
            entries, rows = counts, [model.local, self.alignment]
        else:
            entries = []
            for expert, count in enumerate(counts):
                entries += [expert] * count + [-1] * (-count % self.alignment)
            rows = [len(entries)]
        self.groups = torch.tensor(entries, dtype=torch.int32, device=device)

        def buffer(index: int, dtype: torch.dtype, *shape: int) -> Tensor:
            return memory(index, math.prod(shape) * dtype.itemsize).view(dtype).view(shape)

        def quantized(index: int, cols: int) -> Pair:
            scales = buffer(index + 1, torch.float32, *rows[:-1], cols // BLOCK, rows[-1]).mT
            return buffer(index, E4M3, *rows, cols), scales

        self.gathered, self.activated = quantized(2, model.hidden), quantized(5, model.intermediate)
        self.projected = buffer(4, torch.bfloat16, *rows, 2 * model.intermediate)
        self.results = buffer(7, torch.bfloat16, *rows, model.hidden)
        self.buffers = (
            buffer(0, torch.int32, len(batch.out), model.top_k),
            buffer(1, torch.int32, model.local + 1),
            *self.gathered,
            self.projected,
            *self.activated,
            self.results,
        )

    def step(self, name: str) -> None:
        _native.moe_step(name, self.batch.layer, self.buffers, self.alignment, self.batch.out)

    def _product(self, api: Any, a: Pair, b: Pair, out: Tensor) -> None:
        if self.is_masked:
            mean = math.ceil(sum(self.batch.counts) / self.batch.model.local)
            api.fp8_m_grouped_gemm_nt_masked(a, b, out, self.groups, mean)
            return
        if hasattr(api, "set_mk_alignment_for_contiguous_layout"):
            api.set_mk_alignment_for_contiguous_layout(self.alignment)
        elif self.alignment != BLOCK:
            raise NotImplementedError(f"set_mk_alignment_for_contiguous_layout {MISSING}")
        api.m_grouped_fp8_gemm_nt_contiguous(a, b, out, self.groups)

    def run(self, api: Any, with_steps: bool) -> None:
        *_, gate_up, down = self.batch.layer
        step = self.step if with_steps else lambda name: None
        step("sort and gather")
        self._product(api, self.gathered, gate_up, self.projected)
        step("activate")
        self._product(api, self.activated, down, self.results)
        step("combine")


def unfused(batches: Sequence[Batch], layout: str) -> list[Unfused]:
    """The batches share their buffers, as successive calls of a real layer would."""
    device, sizes = batches[0].out.device, [0] * 8

    def measure(index: int, size: int) -> Tensor:
        sizes[index] = max(sizes[index], size)
        return torch.empty(size, dtype=torch.uint8, device="meta")

    for batch in batches:
        Unfused(batch, layout, measure)
    storage = [torch.zeros(size, dtype=torch.uint8, device=device) for size in sizes]
    return [Unfused(batch, layout, lambda index, size: storage[index][:size]) for batch in batches]
