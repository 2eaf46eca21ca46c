"""`ferrogemm trace run`. Each worker imports torch, so one solution plays many parts."""

import json
import subprocess
import time
from pathlib import Path

import pytest
from flashinfer_bench.data import TraceSet

from trace_files import (
    COMMAND,
    add_definition,
    add_solution,
    add_workloads,
    statuses,
    trace,
    traces,
)

QUICK = ["--device", "cpu", "--trials", "1", "--iterations", "2"]

DOUBLE = """
def run(x):
    assert len(x) != 99, "too long"
    return x.mul_(2)
"""

MISHAPS = """
import os, time, torch
from .parts.factor import TWO

def run(x):
    rows = len(x)
    print("called with", rows)
    if rows == 2: return x[:1]
    if rows == 3: return x.double()
    if rows == 4: return x * 3
    if rows == 5: return x * torch.nan
    if rows == 6: return x, x
    if rows == 7: raise SystemExit("gave up")
    if rows == 8: os.abort()
    if rows == 9: time.sleep(600)
    return {"y": x * TWO}
"""


def doubling(folder, rows):
    signature = "x float32 M -> y float32 M"
    add_definition(folder, "double", "elementwise", signature, DOUBLE, ["len(x) == M", "M > 1"])
    add_workloads(folder, "double", [{"M": m} for m in rows])


def test_every_outcome_is_recorded_and_accepted_by_flashinfer_bench(tmp_path):
    doubling(tmp_path, [*range(1, 11), 99])
    parts = {"parts/factor.py": "TWO = 2"}
    add_solution(tmp_path, "double", "a", MISHAPS, parts, destination_passing_style=False)
    add_solution(tmp_path, "double", "b", "def run(x): pass")
    add_solution(tmp_path, "double", "c", "kernel", language="cuda")
    printed = trace("run", tmp_path, *QUICK, "--timeout", 4, status=1)
    assert statuses(tmp_path) == [
        "PASSED",
        "INCORRECT_SHAPE",
        "INCORRECT_DTYPE",
        *["INCORRECT_NUMERICAL"] * 2,
        "INCORRECT_SHAPE",
        *["RUNTIME_ERROR"] * 2,
        "TIMEOUT",
        "PASSED",
        *["COMPILE_ERROR"] * 11,
    ]
    logs = [record["evaluation"]["log"] for record in traces(tmp_path)]
    assert logs[1] == "called with 2\n`y` has the shape [1], not [2]"
    assert "gave up" in logs[6]
    assert "SIGABRT" in logs[7]
    assert "run must take 2 arguments" in logs[-1]
    assert "M=99: skipped: the reference failed: AssertionError: too long" in printed
    assert "cannot build cuda" in printed
    assert printed.count("warning") == printed.count(':1: warning: does not meet "M > 1"') == 1
    assert "2 passed, 19 failed, 12 skipped" in printed
    assert TraceSet.from_path(tmp_path).summary()["failed"] == 19
    assert "21 traces: 0 faults, 0 warnings" in trace("validate", tmp_path)


STALLS_ONCE = """
import os, pathlib, time

def run(x, y):
    mark = pathlib.Path({mark!r})
    if len(x) == 3 and not mark.exists():
        mark.with_suffix(".new").write_text(str(os.getpid()))
        mark.with_suffix(".new").rename(mark)
        time.sleep(600)
    y.copy_(x * 2)
"""


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(pid):
    try:
        return "(zombie)" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True


def test_an_interrupted_run_resumes_and_a_changed_solution_runs_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    mark = tmp_path / "stalled"
    doubling(tmp_path, [2, 3, 4])
    add_solution(tmp_path, "double", "a", STALLS_ONCE.format(mark=str(mark)))
    with subprocess.Popen([*COMMAND, "run", tmp_path, *QUICK]) as process:
        try:
            wait_until(mark.exists)
        finally:
            process.kill()
    wait_until(lambda: has_ended(mark.read_text()))
    (first,) = traces(tmp_path)
    path = tmp_path / "traces/elementwise/double.jsonl"
    half = json.dumps(first)[:40]
    path.write_text(path.read_text() + half)

    assert "3 passed, 0 failed, 0 skipped; 1 from earlier runs" in trace("run", tmp_path, *QUICK)
    assert traces(tmp_path)[0] == first
    assert [record["workload"]["axes"]["M"] for record in traces(tmp_path)] == [2, 3, 4]
    assert path.with_suffix(".cut").read_text() == half + "\n"

    add_solution(tmp_path, "double", "a", "def run(x, y): y[1:] = x[1:] * 2")
    trace("run", tmp_path, *QUICK, "--required-matched-ratio", 0.1, status=1)
    assert statuses(tmp_path) == ["PASSED"] * 3 + ["INCORRECT_NUMERICAL"] * 3
    assert trace("report", tmp_path).count("0 of 1") == 3


SAMPLER = """
def run(probs, top_k, top_p, power=1):
    ranked, order = probs.sort(descending=True)
    ranked[:, top_k:] = 0
    ranked /= ranked.sum(1, keepdim=True)
    ranked[ranked.cumsum(1) - ranked > top_p] = 0
    return order.gather(1, (ranked**power).multinomial(1))[:, 0]
"""

SAMPLERS = """
from .right import run as sample

def run(probs, top_k, top_p):
    changes = {61: (top_k, top_p, 8), 62: (top_k + 20, top_p), 63: (top_k, 1.0), 64: (3, top_p)}
    return sample(probs, *changes.get(len(probs), (top_k, top_p)))
"""


def test_samplers_are_judged_by_their_distribution(tmp_path):
    signature = "probs float32 B V, top_k int32, top_p float32 -> samples int64 B"
    add_definition(tmp_path, "sample", "sampling", signature, SAMPLER, V=100)
    limits = {"top_k": {"value": 20}, "top_p": {"value": 0.8}}
    add_workloads(tmp_path, "sample", [{"B": rows} for rows in range(60, 65)], limits)
    others = {"right.py": SAMPLER}
    add_solution(tmp_path, "sample", "a", SAMPLERS, others, destination_passing_style=False)
    printed = trace("run", tmp_path, *QUICK, status=1)
    assert statuses(tmp_path) == ["PASSED"] + ["INCORRECT_NUMERICAL"] * 4
    assert printed.count("rules out") == printed.count("distribution of `samples` is off") == 2


TRITON = """
import triton
import triton.language as tl

@triton.jit
def double(x, y, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < size) * 2, at < size)

def run(x, y):
    double[(triton.cdiv(len(x), 64),)](x, y, len(x), 64)
"""


@pytest.mark.gpu
def test_a_triton_solution(tmp_path):
    pytest.importorskip("triton")
    doubling(tmp_path, [1000])
    add_solution(tmp_path, "double", "a", TRITON, language="triton")
    trace("run", tmp_path)
    assert statuses(tmp_path) == ["PASSED"]
