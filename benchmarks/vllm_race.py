"""Tokens a second of the installed vLLM with and without the plugin, and how far its logprobs move.

Each engine has a process. All start side by side on one card, and are then timed in turns.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import multiprocessing
import os
import random
import statistics
import sys
import time
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

PROMPT, STEPS, PROFILED_STEPS, SCORED, SCORED_PROMPTS = 64, 64, 8, 1024, 8
STOCK, OURS = "stock", "ferrogemm"
SWITCH = "VLLM_USE_FERROGEMM"
# A method of `Engine` that gives tokens a second, and its size.
Cases = list[tuple[str, int]]


class Engine:
    def __init__(self, model: str, arguments: dict[str, Any]) -> None:
        from vllm import LLM

        self.llm = LLM(model, **arguments)
        self.vocabulary = self.llm.llm_engine.model_config.get_vocab_size()

    def generate(self, batch: int, length: int, tokens: int, draw: int = 0, **more: int) -> Any:
        from vllm import SamplingParams

        seeded = random.Random(batch + draw)
        prompts = [
            {"prompt_token_ids": seeded.choices(range(self.vocabulary // 2), k=length)}
            for _ in range(batch)
        ]
        fixed = {"temperature": 0, "ignore_eos": True, "detokenize": False}
        return self.llm.generate(
            prompts, SamplingParams(max_tokens=tokens, **fixed, **more), use_tqdm=False
        )

    def seconds(self, batch: int, length: int, tokens: int) -> float:
        start = time.perf_counter()
        self.generate(batch, length, tokens)
        return time.perf_counter() - start

    def decode(self, batch: int) -> float:
        return (
            batch
            * STEPS
            / (self.seconds(batch, PROMPT, 2 + STEPS) - self.seconds(batch, PROMPT, 2))
        )

    def prefill(self, tokens: int) -> float:
        return tokens / self.seconds(1, tokens, 1)

    def logprobs(self, batches: list[int]) -> dict[str, list[list[tuple[int, float]]]]:
        """Sequences of tokens with their logprobs: prompts, and greedy continuations."""
        import torch

        def paired(tokens: list[int], choices: list[Any]) -> list[tuple[int, float]]:
            return [(token, among[token].logprob) for token, among in zip(tokens, choices)]

        scored = [
            self.generate(1, SCORED, 1, draw, prompt_logprobs=0)[0]
            for draw in range(SCORED_PROMPTS)
        ]
        torch.cuda.empty_cache()
        answers = (
            each.outputs[0]
            for batch in batches
            for each in self.generate(batch, PROMPT, 16, logprobs=0)
        )
        return {
            "prompt": [
                paired(each.prompt_token_ids[1:], each.prompt_logprobs[1:]) for each in scored
            ],
            "decoded": [paired(answer.token_ids, answer.logprobs) for answer in answers],
        }

    def kernels(self, batch: int, length: int, tokens: int) -> list[tuple[str, int, float]]:
        """The name, launches and microseconds of those that take longest."""
        from torch import profiler

        with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as profile:
            self.generate(batch, length, tokens)
        launches: Counter[str] = Counter()
        times: Counter[str] = Counter()
        for event in profile.key_averages():
            launches[event.key] += event.count
            times[event.key] += event.device_time_total
        return [(name, launches[name], total) for name, total in times.most_common(24) if total]


def _serve(
    connection: Connection, model: str, arguments: dict[str, Any], cases: Cases, log: Path
) -> None:
    with log.open("w") as file:
        for stream in sys.stdout, sys.stderr:
            os.dup2(file.fileno(), stream.fileno())
    os.environ.update(arguments.pop("env"))
    engine = Engine(model, arguments)
    for method, size in cases:
        getattr(engine, method)(size)
    engine.generate(1, PROMPT, 2, prompt_logprobs=0, logprobs=0)
    connection.send(True)
    while True:
        method, values = connection.recv()
        connection.send(getattr(engine, method)(*values))


class Contestant:
    def __init__(
        self, model: str, name: str, arguments: dict[str, Any], cases: Cases, logs: Path
    ) -> None:
        self.name, self.log = name, logs / f"{Path(model).name}.{name}.log"
        # In one process, every run forms the same batches.
        usual = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | ({SWITCH: "1"} if name == OURS else {})
        arguments = {**arguments, "env": usual | arguments.get("env", {})}
        self.connection, theirs = multiprocessing.Pipe()
        spawning = multiprocessing.get_context("spawn")
        self.process = spawning.Process(
            target=_serve, args=(theirs, model, arguments, cases, self.log)
        )
        self.process.start()
        theirs.close()

    def __call__(self, method: str, *values: object) -> Any:
        self.connection.send((method, values))
        return self.connection.recv()


def gap(ours: list[Any], theirs: list[Any]) -> str:
    """The mean and its standard error, until two sequences part. Wrong ones part at once."""
    gaps = []
    for first, second in zip(ours, theirs):
        for (token, logprob), (other_token, other_logprob) in zip(first, second):
            if token != other_token:
                break
            gaps.append(abs(logprob - other_logprob))
    if len(gaps) < 2:
        return "none in common"
    error, share = statistics.stdev(gaps) / math.sqrt(len(gaps)), len(gaps) / sum(map(len, ours))
    return f"{statistics.fmean(gaps):.4f} +- {error:.4f} over {share:.0%}"


def is_ready(contestant: Contestant) -> bool:
    try:
        return bool(contestant.connection.recv())
    except (EOFError, ConnectionError):
        print(f"{contestant.name} failed: see {contestant.log}")
        return False


def race(contestants: list[Contestant], cases: Cases, options: argparse.Namespace) -> None:
    speeds: dict[tuple[str, Any], list[float]] = {}
    for case in cases:
        for turn in range(options.rounds):
            for contestant in contestants[:: -1 if turn % 2 else 1]:
                speeds.setdefault((contestant.name, case), []).append(contestant(*case))
    medians = {key: statistics.median(values) for key, values in speeds.items()}
    logprobs = {each.name: each("logprobs", options.batches) for each in contestants}
    print(f"{'':12}" + "".join(f"{f'{kind} {size}':>18}" for kind, size in cases))
    for name in logprobs:
        cells = (
            f"{medians[name, case]:11,.0f} {medians[name, case] / medians[STOCK, case]:6.3f}"
            for case in cases
        )
        print(f"{name:12}{''.join(cells)}")
    print("Logprob gaps")
    for (first, ours), (second, theirs) in itertools.combinations(logprobs.items(), 2):
        gaps = (f"{part} {gap(ours[part], theirs[part])}" for part in ours)
        print(f"{first:12}{second:12}{', '.join(gaps)}", flush=True)


def list_kernels(contestant: Contestant, cases: Cases) -> None:
    for kind, size in cases:
        request = (size, 1, PROFILED_STEPS) if kind == "decode" else (1, size, 1)
        print(f"\n{contestant.name}, {kind} {size}: launches and microseconds a step")
        for name, launches, microseconds in contestant("kernels", *request):
            print(f"{launches / request[2]:7.1f} {microseconds / request[2]:9.1f}  {name[:110]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="+", help="folders or names, which must all fit the card twice"
    )
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 64])
    parser.add_argument("--prefill", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cache-mib", type=int, default=1400, help="each engine's KV cache")
    parser.add_argument(
        "--engine", type=json.loads, default={}, help="more arguments of LLM, as JSON"
    )
    parser.add_argument(
        "--also",
        type=json.loads,
        default={},
        help='more contestants, as {"NAME": {"moe_backend": "deep_gemm", "env": {}}}',
    )
    parser.add_argument("--kernels", action="store_true", help="list where each step's time goes")
    parser.add_argument("--logs", type=Path, default=Path("vllm-logs"))
    options = parser.parse_args()

    os.environ.pop(SWITCH, None)
    options.logs.mkdir(parents=True, exist_ok=True)
    longest = max(options.prefill, SCORED)
    usual = {
        **{"skip_tokenizer_init": True, "enable_prefix_caching": False},
        **{"max_model_len": longest + STEPS, "max_num_batched_tokens": longest},
        # The cache has a fixed size, so the share only has to be free.
        **{"kv_cache_memory_bytes": options.cache_mib << 20, "gpu_memory_utilization": 0.02},
        "max_num_seqs": max(options.batches),
        "compilation_config": {"cudagraph_capture_sizes": options.batches},
        **options.engine,
    }
    entries = {STOCK: {}, OURS: {}, **options.also}
    cases = [*(("decode", batch) for batch in options.batches), ("prefill", options.prefill)]
    try:
        started = {
            model: [
                Contestant(model, name, usual | own, cases, options.logs)
                for name, own in entries.items()
            ]
            for model in options.models
        }
        ready = {model: [*filter(is_ready, contestants)] for model, contestants in started.items()}
        for model, contestants in ready.items():
            if started[model][0] not in contestants:
                continue
            print(f"\n{model}: tokens a second, and the ratio to stock")
            race(contestants, cases, options)
        # A profiler may leave its process slower.
        for contestants in ready.values() if options.kernels else []:
            for contestant in contestants[:2]:
                list_kernels(contestant, cases)
    finally:
        for process in multiprocessing.active_children():
            process.kill()
    if any(len(contestants) < len(entries) for contestants in ready.values()):
        sys.exit(1)


if __name__ == "__main__":
    main()
