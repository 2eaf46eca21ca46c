"""The benchmarks and examples, on the CPU. Their timings are not judged."""

import importlib
import json
import os
import random
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

from oracle import run_python

pytestmark = pytest.mark.scripts

TESTS = Path(__file__).parent
ROOT = TESTS.parent


def run_script(path, *arguments, **options):
    search_path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    return run_python(
        ROOT / path, *arguments, PYTHONPATH=search_path, CUDA_VISIBLE_DEVICES="", **options
    )


def dry_run(tmp_path, *arguments, **options):
    log = tmp_path / "race.jsonl"
    common = ["--dry-run", "--peer", "plain_peer", "--json", log]
    table = run_script("benchmarks/race.py", *common, *arguments, **options)
    return table, [json.loads(line) for line in log.read_text().splitlines()]


def test_race_covers_every_family(tmp_path):
    variants = ["--row-major-scales", "--batch-invariant", "--wrong-expected-m"]
    table, results = dry_run(tmp_path, *variants, "--random", 2)
    cases = map(json.loads, (ROOT / "benchmarks/cases.jsonl").read_text().splitlines())
    families = {case["family"] for case in cases} | {"random"}
    assert {result["family"] for result in results} == families
    for result in results:
        timed = result["microseconds"].keys()
        if result["op"] == "rows":
            assert timed == {"ferrogemm", "ferrogemm_batch_invariant", "cublas"}, result
        else:
            assert {"deep_gemm", "deep_gemm_pdl"} <= timed, result
        hints = {"ferrogemm_low_expected_m", "ferrogemm_high_expected_m"}
        assert hints & timed == (hints if result["op"] == "masked" else set())
        assert all(problem.endswith("is missing") for problem in result["problems"].values())
        assert (result["ratio"] is None) == bool(result["problems"])
    assert re.search(r"fp8 wgrad +\d\S* \(1 of 1 cases.*row-major.*invariant", table)
    assert re.search(r"wrong expected_m(.|\n)*skewed masked +hint/4 \d.*; hint\*4 \d", table)
    for label in ("after_other=1", "skew=0.9", "hot=1", "hot=1 bf16"):
        assert re.search(rf"k=256 {label} +\d", table)
    by_family = run_script("benchmarks/plot.py", tmp_path / "race.jsonl", tmp_path / "race.svg")
    labels = set(ElementTree.parse(tmp_path / "race.svg").getroot().itertext())
    assert "fp8 wgrad" in labels
    assert re.search(r"\| fp8 wgrad \| 1 \|", by_family)
    assert {"decode after other", "row scales", "skewed masked", "hot card"} <= labels


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.mark.parametrize("op", ["masked", "contiguous"])
def test_skewed_groups_may_be_empty(benchmark_module, op):
    cases, heat = benchmark_module("cases"), benchmark_module("heat")
    draw = random.Random(8032).lognormvariate
    counts = [int(8 * draw(-0.405, 0.9)) for _ in range(31)] + [8]
    assert cases.draw_sizes(8, 32, 0.9) == counts
    assert max(cases.draw_sizes(2000, 32, 0.9)) == 2048
    case = cases.Case("skewed", op, {"groups": 32, "m": 8, "n": 8, "k": 128}, skew=0.9)
    result = heat.run(case, heat.Options("cpu", "", ["ferrogemm"]), {}, lambda step: None)
    assert not result.problems
    assert counts.count(0) == 2
    assert result.bytes == (sum(counts) + 30 * 8) * 128 + sum(counts) * 8 * 2


def test_wrong_hints_reach_the_call(benchmark_module):
    workload = benchmark_module("workloads").Masked("meta", 2, 8, 8, 128, skew=0.9)
    api = SimpleNamespace(**{workload.function: lambda *arguments: arguments[-1]})
    factors = benchmark_module("heat").HINT_FACTORS.values()
    assert [workload.bind(api, factor)(workload.inputs) for factor in factors] == [2, 32]
    assert workload.out.shape == (2, 2048, 8)


def test_hot_turns_alternate(benchmark_module):
    assert "".join(benchmark_module("timing").turns("abc", alternate=True)) == "abccba" * 4


@pytest.mark.parametrize(("each", "calls"), [(400, 6), (10, 111), (0.01, 6)])
def test_short_graphs_grow_by_whole_trips(benchmark_module, each, calls):
    class Pretend(benchmark_module("timing").Burst):
        def _capture(self):
            return object()

        def microseconds_per_call(self):
            return each

    burst = Pretend(None, range(3), 6, "cuda")
    burst.lengthen(1000)
    assert burst.calls == calls


def test_skewed_routing_is_uneven_and_seeded(benchmark_module):
    layers = benchmark_module("moe_layers")

    def loads(skew):
        model, generator = layers.Model(128, 128, 8, 128, 128), torch.Generator().manual_seed(0)
        return layers.route(model, 2048, generator, skew)[1].flatten().bincount().float()

    assert loads(0).log().std() < 0.2
    assert 0.7 < loads(0.9).log().std() < 1.1
    assert loads(0.9).equal(loads(0.9))


@pytest.mark.parametrize(
    ("fault", "problem"), [("crash", "status 7"), ("hang", "no answer"), ("wrong", "wrong result")]
)
def test_race_outlives_a_bad_contestant(tmp_path, fault, problem):
    choice = ["--family", "bf16 prefill", "qwen3 prefill", "--patience", 4]
    table, (spoilt, later) = dry_run(tmp_path, *choice, PLAIN_PEER_FAULT=fault)
    assert problem in spoilt["problems"]["deep_gemm"]
    assert problem in table
    assert spoilt["microseconds"].keys() == {"ferrogemm", "cublas"}
    assert not later["problems"]


def test_warming_the_peer():
    arguments = ["--dry-run", "--peer", "plain_peer", "--warm-peer", "--jobs", 2]
    assert re.search(r"ran (\d+) of \1 cases", run_script("benchmarks/race.py", *arguments))


def test_moe_race(tmp_path):
    log, common = tmp_path / "moe.jsonl", ["benchmarks/moe.py", "--dry-run", "--peer"]
    table = run_script(*common, "plain_peer", "--json", log)
    for result in map(json.loads, log.read_text().splitlines()):
        assert {"ferrogemm", "contiguous", "masked pdl"} <= result["errors"].keys(), result
        assert result["problems"].keys() == {"contiguous64", "contiguous64 pdl"}
    assert re.search(r"combine \S+ us \(\d+%\)(.|\n)*GEMMs alone .*2 of 2 cases", table)
    warming = run_script(*common, "ferrogemm.deep_gemm", "--warm-peer", "--jobs", 2)
    assert re.search(r"Ran (\d+) of \1", warming)


def test_two_ranks_match_one_process():
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    report = run_script("examples/expert_parallel.py", "--ranks", 2, GLOO_SOCKET_IFNAME=loopback)
    differences = dict(re.findall(r"rank (\d), .* one process by (\S+)", report))
    assert differences.keys() == {"0", "1"}
    assert all(float(difference) < 1e-6 for difference in differences.values())


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("benchmarks/latency.py", r"gemm with out, warm +[\d.]+ us"),
        ("benchmarks/bandwidth.py", r"transposing pass .* of the copy"),
        ("benchmarks/norm.py", r"of the copy, .* of torch"),
        ("benchmarks/decode_step.py --batches 2 --keys 16", r"tokens a second, .* GB at"),
        ("benchmarks/rope.py", r"embedding .* of the copy"),
        ("benchmarks/portable.py", r"of cuBLAS(\n\S+ N[NT]( +[\d.]+){7}){8}"),
        ("benchmarks/cpu.py --size 64", r"ferrogemm FP8 .* of torch"),
        (
            "benchmarks/warm_up.py --n 8 --k 128 --max-m 4 --calls 8",
            r"Ready after(.|\n)*After 8 calls",
        ),
        ("benchmarks/moe.py --dry-run --no-peers --skewed --tokens 9", r"tokens=9 skew=0.9 +\d"),
        ("benchmarks/moe_models.py --dry-run --tokens 2", r"V4-Flash.*\ntokens=2( +[\d.e-]+){9}"),
        ("benchmarks/accumulation.py", r"fast +[\d.]+ [\d.]+e-0[67]"),
        ("benchmarks/topk.py --dry-run --peer plain_peer", r"Geometric mean [\d.]+"),
        ("benchmarks/cached_attention.py --dry-run", r"one query: [\d.]+, at least"),
        ("benchmarks/attention.py --dry-run --tilings", r"128, causal( +[\d.]+){8}\n +ours 0"),
        ("benchmarks/sampling.py --dry-run", r"bf16 greedy: [\d.]+, at least"),
        ("benchmarks/delta_net.py --dry-run", r"of the copy(\n.* prefill .* us, .*){2}"),
        ("benchmarks/layers.py", r"M=16: fp8 [\d.]+x torch.*mxfp4 [\d.]+x fp8"),
        ("benchmarks/llama.py", r"prefill 32 .*nvfp4 +\d+"),
        ("examples/linear.py", r"by [2-4]\.\d%"),
        ("examples/deep_gemm_calls.py", r"by [2-4]\.\d%"),
    ],
)
def test_other_scripts(command, expected):
    assert re.search(expected, run_script(*command.split()))
