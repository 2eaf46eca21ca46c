"""Races `ferrogemm.moe` against DeepGEMM's two GEMMs. See README.md for the method."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import importlib
import json
import multiprocessing
import statistics
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, Callable

import torch

import ferrogemm
import supervisor
import timing
from cases import Case
from heat import Options, Step
from moe_layers import LAYOUTS, Batch, Model, Unfused, unfused
from race import add_common_arguments
from report import OURS, Result, cell, describe, problems
from workloads import worst_error

MODELS = {
    "DeepSeek-V3": Model(32, 256, 8, 7168, 2048),
    "Qwen3-30B-A3B": Model(128, 128, 8, 2048, 768),
}
TOKENS = (1, 16, 128, 1024, 8192)
SKEW = 0.9
TINY_MODELS, TINY_TOKENS = {"tiny": Model(2, 8, 2, 256, 128)}, (1, 40)
# The unfused layer rounds gates and ups to BF16, so that some activations round the other way.
TOLERANCE = 0.05

FUSED, UNFUSED, COPY, ALONE = "fused", "unfused", "copy", " alone"
PEERS = [layout + pdl for layout in LAYOUTS for pdl in ("", " pdl")]
STEPS = ("sort", "gather", "activate", "combine")
Contestant = tuple[Callable[[Any], Any], Sequence[Any]]


@dataclasses.dataclass
class LayerResult(Result):
    moved_bytes: dict[str, float] = dataclasses.field(default_factory=dict)


class Heat:
    """The batches of one case, which calls take in turn so that no expert stays in L2."""

    def __init__(self, case: Case, options: Options) -> None:
        self.model, self.options = {**MODELS, **TINY_MODELS}[case.family], options
        tokens, device = case.sizes["tokens"], options.device
        generator = torch.Generator(device).manual_seed(tokens)
        count = 8 if tokens <= 16 and device != "cpu" else 2
        self.batches = [
            Batch(self.model, tokens, generator, device, case.skew) for _ in range(count)
        ]
        self.calls = count * (4 if tokens == 1 else 1)
        self.is_largest = tokens in (TOKENS[-1], TINY_TOKENS[-1])
        self.in_layout = functools.cache(functools.partial(unfused, self.batches))

    def contestant(self, name: str) -> Contestant:
        if name in (OURS, FUSED, UNFUSED):
            total, settings = self.model.experts, None
            if name != OURS:
                settings = ferrogemm.Settings()._forcing("fused" if name == FUSED else "unfused")

            def whole(batch: Batch) -> object:
                return ferrogemm.moe(
                    *batch.layer, total_experts=total, out=batch.out, settings=settings
                )

            return whole, self.batches
        if name == COPY:
            size = 1 << (16 if self.options.device == "cpu" else 28)
            source = torch.randn(size // 4, device=self.options.device)
            return lambda target: target.copy_(source), [torch.empty_like(source)]
        if name in STEPS:
            return lambda layer: layer.step(name), self.filled_buffers
        api = importlib.import_module(self.options.peer)
        if " pdl" in name or hasattr(api, "set_pdl"):
            api.set_pdl(" pdl" in name)
        return lambda layer: layer.run(api, ALONE not in name), self.in_layout(name.split()[0])

    @functools.cached_property
    def filled_buffers(self) -> list[Unfused]:
        """Separate for each batch, so that a step finds nothing in L2."""
        layers = [unfused([batch], "contiguous")[0] for batch in self.batches]
        for layer in layers:
            layer.step("sort")
            layer.projected.normal_()
            layer.results.normal_()
        return layers


def run(
    case: Case, options: Options, banned: Mapping[str, str], announce: Callable[[Step], None]
) -> Result:
    heat, bursts = Heat(case, options), {}
    last, is_brief = heat.batches[-1], options.device != "cpu"
    expected = list(last.expected())
    result = LayerResult(case.family, case.label, problems=dict(banned))
    for name in [*options.contestants, *((*STEPS, COPY) if heat.is_largest else ())]:
        if name.removesuffix(ALONE) in result.problems or name in banned:
            continue
        announce(Step(name))
        try:
            call, copies = heat.contestant(name)
            for copy in copies:
                call(copy)
        except Exception as error:
            result.problems[name] = describe(error)
        announce(Step(name, is_brief))
        timing.synchronize(options.device)
        if name in result.problems:
            continue
        announce(Step(name))
        burst = timing.Burst(
            call, copies, heat.calls if name in options.contestants else 8, options.device
        )
        burst.lengthen(timing.BURST_MICROSECONDS)
        if name in options.contestants and ALONE not in name:
            last.out.fill_(torch.nan)
            burst.microseconds_per_call()
            off_by = worst_error(last.out, expected) if last.out.isfinite().all() else torch.nan
            if not off_by <= TOLERANCE:
                result.problems[name] = f"wrong result, off by {off_by:.1e}"
                continue
            result.errors[name] = off_by
        bursts[name] = burst
        if name == COPY:
            result.moved_bytes[COPY] = 2 * copies[0].nbytes
    result.microseconds = timing.take_turns(bursts, lambda name: announce(Step(name, is_brief)))
    sizes = [batch.step_bytes() for batch in heat.batches]
    result.moved_bytes.update({step: statistics.mean(s[step] for s in sizes) for step in sizes[0]})
    return result


def warm(task: tuple[Case, str], options: Options) -> str | None:
    """Has a contestant compile its kernels. Returns what went wrong, if anything."""
    case, name = task
    try:
        call, copies = Heat(case, options).contestant(name)
        for copy in copies:
            call(copy)
        timing.synchronize(options.device)
    except Exception as error:
        return f"! {name} on {case.family} {case.label}: {describe(error)[:200]}"
    finally:
        torch.cuda.empty_cache()  # The processes share one GPU.
    return None


def warm_all(cases: Sequence[Case], options: Options, jobs: int) -> bool:
    names = [name for name in (*LAYOUTS, FUSED, UNFUSED) if name in options.contestants]
    tasks = [(case, name) for name in names for case in cases]
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        failures = list(filter(None, pool.map(functools.partial(warm, options=options), tasks)))
    print(*failures, f"Ran {len(tasks) - len(failures)} of {len(tasks)} contestants.", sep="\n")
    return not failures


def ratios(result: Result) -> list[float | None]:
    """The best time of the peer's layer, and of its GEMMs alone, over ours."""
    ours = result.best(OURS)
    theirs = result.best(*PEERS), result.best(*(name + ALONE for name in PEERS))
    return [time / ours if time and ours else None for time in theirs]


def row(result: Result, width: int) -> str:
    times = [result.best(name) for name in (OURS, FUSED, UNFUSED)]
    times += [result.best(*(name + suffix for name in PEERS)) for suffix in ("", ALONE)]
    cells = [
        *(cell(time, 8, 1) for time in times),
        *(cell(ratio, 6, 2) for ratio in ratios(result)),
    ]
    layout = min(PEERS, key=lambda name: result.microseconds.get(name, float("inf")))
    notes = f"{layout if layout in result.microseconds else '-'}{' !' if result.problems else ''}"
    return f"{result.family:<14}{result.case:<{width}}{''.join(cells)}  {notes}"


def summary(results: Sequence[Result]) -> Iterator[str]:
    yield from problems(results)
    for result in results:
        times = result.microseconds
        if isinstance(result, LayerResult) and COPY in times:
            speeds = {
                name: size / times[name]
                for name, size in result.moved_bytes.items()
                if name in times
            }
            parts = [
                f"{step} {times[step]:.1f} us"
                + (f" ({speeds[step] / speeds[COPY]:.0%})" if step in speeds else "")
                for step in STEPS
                if step in times
            ]
            parts.append(f"a copy {speeds[COPY] / 1e3:.0f} GB/s")
            yield f"{result.family} {result.case}: {', '.join(parts)}"
    devices = ", ".join(sorted({result.device for result in results} - {""}))
    yield f"The peer's time over ours on {devices or 'no device'}, geometric mean:"
    for label, column in zip(("whole layer", "GEMMs alone"), zip(*map(ratios, results))):
        if found := list(filter(None, column)):
            spread = f"{len(found)} of {len(results)} cases, worst {min(found):.2f}"
            yield f"  {label}  {statistics.geometric_mean(found):.3f} ({spread})"


def race(cases: Sequence[Case], options: Options, patience: float, path: str) -> bool:
    width = max(12, *(len(case.label) for case in cases))
    print(
        f"{'us':<{14 + width}}     moe   fused unfused    peer   GEMMs  peer GEMMs  peer's layout"
    )
    results = []
    with open(path, "w") as log:
        for result in supervisor.results(cases, options, patience, run):
            print(row(result, width), flush=True)
            print(json.dumps(dataclasses.asdict(result)), file=log, flush=True)
            results.append(result)
    print(*summary(results), sep="\n")
    return all(OURS in result.microseconds for result in results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", help=f"batch sizes (default: {TOKENS})")
    parser.add_argument(
        "--skewed", action="store_true", help=f"log-normal expert popularity, with sigma {SKEW}"
    )
    add_common_arguments(parser, patience=60)
    arguments, began = parser.parse_args(), time.perf_counter()

    models, tokens = (TINY_MODELS, TINY_TOKENS) if arguments.dry_run else (MODELS, TOKENS)
    cases = [
        Case(model, "moe", {"tokens": count}, skew=SKEW if arguments.skewed else 0)
        for model in models
        for count in arguments.tokens or tokens
    ]
    peers = [] if arguments.no_peers else [name + end for name in PEERS for end in ("", ALONE)]
    device = "cpu" if arguments.dry_run else "cuda"
    options = Options(device, arguments.peer, [OURS, FUSED, UNFUSED, *peers])
    if arguments.warm_peer:
        complete = warm_all(cases, options, arguments.jobs)
    else:
        complete = race(cases, options, arguments.patience, arguments.json)
    print(f"Took {time.perf_counter() - began:.0f} s.")
    return 0 if complete else 1


if __name__ == "__main__":
    sys.exit(main())
