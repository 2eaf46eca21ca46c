"""A FlashInfer-Trace folder that release 0.1.0 filled is still valid, and its solutions run."""

import json
import shutil

import pytest

from .command import ferrogemm
from .stored import FILES

STORED = FILES / "trace"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED, tmp_path / "trace")


def verdicts(folder):
    """A trace counts in a later run only if its fingerprint is the same."""
    (path,) = folder.glob("traces/*/*.jsonl")
    traces = [json.loads(line) for line in path.read_text().splitlines()]
    keys = ("status", "ferrogemm_fingerprint")
    return sorted(
        (trace["solution"], trace["workload"]["uuid"], *(trace["evaluation"][key] for key in keys))
        for trace in traces
    )


def test_it_validates(folder):
    summary = "1 definition, 2 workloads, 2 solutions and 4 traces: 0 faults, 0 warnings"
    assert summary in ferrogemm("trace", "validate", folder)


def test_it_gives_the_same_report(folder):
    stored = json.loads((FILES / "trace_report.json").read_text())["results"]
    results = json.loads(ferrogemm("trace", "report", folder, "--json"))["results"]
    assert [{key: row[key] for key in stored[0]} for row in results] == stored


def test_its_solutions_still_pass_with_the_same_fingerprints(folder):
    shutil.rmtree(folder / "traces")
    ferrogemm("trace", "run", folder, "--device", "cpu", "--iterations", 1)
    assert verdicts(folder) == verdicts(STORED)


def test_its_sources_pack_to_the_same_solution(folder, tmp_path):
    ferrogemm("trace", "pack", folder / "sources", "--output", tmp_path)
    (path,) = folder.glob("solutions/example/*/*/*.json")
    stored, packed = (json.loads(file.read_text()) for file in (path, tmp_path / path.name))
    assert {key: packed[key] for key in stored} == stored
