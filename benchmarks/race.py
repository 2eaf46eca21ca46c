"""Races ferrogemm against DeepGEMM and cuBLAS. See README.md for the method."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import torch

import cases
import heat
import report
import supervisor
from report import CUBLAS, OURS, OURS_INVARIANT, OURS_ROW_MAJOR, PEER, PEER_PDL


def add_common_arguments(parser: argparse.ArgumentParser, patience: float) -> None:
    add = parser.add_argument
    add("--json", default=os.devnull, metavar="FILE", help="write a line for each finished case")
    add("--no-peers", action="store_true", help="time ferrogemm alone")
    add("--peer", default="deep_gemm", metavar="MODULE", help="where DeepGEMM's calls are")
    add("--warm-peer", action="store_true", help="only fill both libraries' kernel caches")
    add("--jobs", type=int, default=12, help="processes for --warm-peer (default: 12)")
    add("--patience", type=float, default=patience, help="seconds until a step is a hang")
    add("--dry-run", action="store_true", help="tiny shapes on the CPU, to try the script")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--family", nargs="+", action="extend", default=[], help="starts of family names")
    add("--case", default="", metavar="REGEX", help="only labels that match, such as 'm=1 '")
    add("--random", type=int, default=0, metavar="COUNT", help="add random FP8 shapes")
    add("--seed", type=int, default=2026, help="for --random (default: 2026)")
    add("--batch-invariant", action="store_true", help="also time ferrogemm in that mode")
    add("--row-major-scales", action="store_true", help="also time ferrogemm with those")
    add(
        "--wrong-expected-m",
        action="store_true",
        help="also time ferrogemm's masked cases with that hint 4 times too small and too large",
    )
    add_common_arguments(parser, patience=30)
    return parser.parse_args()


def warm_one(case: cases.Case, options: heat.Options) -> str | None:
    problem = heat.warm(case, options)
    if problem is None and options.device != "cpu":
        torch.cuda.empty_cache()  # The processes share one GPU.
    return problem


def warm_peer(chosen: Sequence[cases.Case], options: heat.Options, jobs: int) -> bool:
    # Neighbouring cases tend to share a kernel, and would each compile it.
    order = [case for start in range(jobs) for case in chosen[start::jobs]]
    failures = 0
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        for case, problem in zip(
            order, pool.map(functools.partial(warm_one, options=options), order)
        ):
            if problem:
                failures += 1
                print(f"! {case.family} {case.label}: {problem[:200]}", flush=True)
    print(f"Warming ran {len(order) - failures} of {len(order)} cases.")
    return not failures


def race(chosen: Sequence[cases.Case], options: heat.Options, patience: float, path: str) -> bool:
    """Returns whether ferrogemm finished every case that it has a call for."""
    variants = [name for name in report.HEADINGS if name in options.contestants]
    results: list[report.Result] = []
    with open(path, "w") as log:
        for result in supervisor.results(chosen, options, patience):
            if not results or results[-1].family != result.family:
                print(report.heading(result.family, variants))
            print(report.row(result, variants), flush=True)
            record = {**dataclasses.asdict(result), "ratio": result.ratio()}
            print(json.dumps(record), file=log, flush=True)
            results.append(result)
    print(*report.summary(results), sep="\n")
    return all(
        OURS in result.microseconds or result.problems.get(OURS, "").endswith(report.MISSING)
        for result in results
    )


def main() -> int:
    arguments, began = parse_arguments(), time.perf_counter()
    chosen = cases.load(arguments.family, arguments.case)
    chosen += cases.random_fp8(arguments.random, arguments.seed)
    if not chosen:
        families = ", ".join(dict.fromkeys(case.family for case in cases.load()))
        sys.exit(f"No case matches. The families are: {families}.")
    if arguments.dry_run:
        chosen = cases.shrink(chosen)
    contestants = [OURS]
    contestants += [OURS_ROW_MAJOR] if arguments.row_major_scales else []
    contestants += [OURS_INVARIANT] if arguments.batch_invariant else []
    contestants += report.WRONG_HINTS if arguments.wrong_expected_m else []
    contestants += [] if arguments.no_peers else [PEER, PEER_PDL, CUBLAS]
    options = heat.Options("cpu" if arguments.dry_run else "cuda", arguments.peer, contestants)
    if arguments.warm_peer:
        complete = warm_peer(chosen, options, arguments.jobs)
    else:
        complete = race(chosen, options, arguments.patience, arguments.json)
    print(f"Took {time.perf_counter() - began:.0f} s.")
    return 0 if complete else 1


if __name__ == "__main__":
    sys.exit(main())
