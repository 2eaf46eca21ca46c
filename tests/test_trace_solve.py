"""The solutions that `ferrogemm trace solve` writes, and files shared with flashinfer-bench."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from flashinfer_bench import data
from flashinfer_bench.bench.utils import gen_inputs
from flashinfer_bench.compile import BuilderRegistry

from trace_files import add_definition, add_solution, add_workloads, statuses, trace, traces

EXAMPLE = Path(__file__).parents[1] / "examples/trace"


def test_the_example(tmp_path, device):
    folder = shutil.copytree(
        EXAMPLE, tmp_path / "x", ignore=shutil.ignore_patterns("traces", "solutions")
    )
    for path in folder.glob("workloads/*/*"):
        path.write_text(path.read_text().splitlines()[0])
    assert "Solved 2 of 2" in trace("solve", folder)
    trace("pack", folder / "sources", "--into", folder)
    trace("run", folder, "--device", device, "--trials", 1, "--iterations", 1)
    assert "3 solutions and 3 traces: 0 faults, 0 warnings" in trace("validate", folder)
    theirs = data.TraceSet.from_path(folder)
    assert theirs.summary()["passed"] == 3
    (grouped,) = theirs.traces["grouped_gemm_fp8_block_scale_g8_n1536_k2048"]
    assert grouped.workload == theirs.workloads[grouped.definition][0].workload
    best = json.loads(trace("report", folder, "--json"))["results"][1]
    assert best["latency_ms"] == grouped.evaluation.performance.latency_ms > 0


def test_we_read_what_flashinfer_bench_writes(tmp_path):
    tensor = data.TensorSpec(shape=["M", "N"], dtype="float16", description="Größe")
    definition = data.Definition(
        name="d",
        op_type="any",
        axes={"M": data.AxisVar(), "N": data.AxisConst(value=2)},
        inputs={"x": tensor, "y": tensor, "z": data.TensorSpec(shape=None, dtype="float32")},
        outputs={"out": tensor},
        reference="def run(x, y, z): return x",
    )
    spec = data.BuildSpec(language="cpp", target_hardware=["H100"], entry_point="a/b.cc::f")
    sources = [data.SourceFile(path="a/b.cc", content="\0\r\n🦀")]
    solution = data.Solution(name="s", definition="d", author="a", spec=spec, sources=sources)
    data.save_json_file(definition, tmp_path / "definitions/any/d.json")
    data.save_json_file(solution, tmp_path / "solutions/a/any/d/s.json")
    theirs = data.TraceSet.from_path(tmp_path)
    blob = theirs.add_workload_blob_tensor("d", "u", {"key": torch.ones(3, 2).half()})
    inputs = {"x": data.RandomInput(), "y": data.SafetensorsInput(path=blob, tensor_key="key")}
    inputs["z"] = data.ScalarInput(value=1e-30)
    workload = data.Workload(axes={"M": 3}, inputs=inputs, uuid="u")
    theirs.add_workload_traces([data.Trace(definition="d", workload=workload)])
    errors = data.Correctness(
        max_relative_error=math.nan, max_absolute_error=math.inf, extra={"tvds": [0.5]}
    )
    sections = {
        "PASSED": {"correctness": errors, "performance": data.Performance(latency_ms=0.25)},
        "INCORRECT_NUMERICAL": {"correctness": errors},
    }
    for status in data.EvaluationStatus:
        common = {"environment": data.Environment(hardware="H100"), "timestamp": "now"}
        evaluation = data.Evaluation(status=status, **common, **sections.get(status.value, {}))
        record = {"workload": workload, "solution": status.value, "evaluation": evaluation}
        theirs.add_traces([data.Trace(definition="d", **record)])
    read = "Read 1 definition, 1 workload, 1 solution and 7 traces: 0 faults, 0 warnings\n"
    assert trace("validate", tmp_path) == read
    (row,) = json.loads(trace("report", tmp_path, "--json"))["results"]
    assert (row["solution"], row["latency_ms"], row["tried"]) == ("PASSED", 0.25, 7)


EXPERTS = """
def widen(values, scales, rows):
    return values.double() * scales.repeat_interleave(rows, -2).repeat_interleave(128, -1)

def layer(shares, x, x_scales, first, first_scales, second, second_scales):
    up, gate = (widen(x, x_scales.T, 1) @ widen(first, first_scales, 128).mT).chunk(2, -1)
    each = (up * gate * gate.sigmoid()) @ widen(second, second_scales, 128).mT
    return torch.einsum("te,eth->th", shares.double(), each).bfloat16()

def best(scores, count):
    return scores >= scores.topk(count).values[..., -1:]
"""
SOFTMAX_MOE = """
def run(logits, *rest):
    return layer(logits.masked_fill(~best(logits, 2), -torch.inf).softmax(1), *rest)
"""
DEEPSEEK_MOE = """
def run(logits, bias, *rest):
    *rest, start, factor = rest
    groups = (logits.sigmoid() + bias).unflatten(1, (4, -1))
    groups[~best(groups.topk(2).values.sum(2), 2)] = -torch.inf
    shares = logits.sigmoid() * best(groups.flatten(1), 3)
    return layer((factor * shares / shares.sum(1, keepdim=True))[:, start : start + 8], *rest)
"""
ATTENTION = """
def attend(q, k, v, q_starts, k_starts, scale):
    outputs, sums = [], []
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    k, v = (x.double().split(k_starts.diff().tolist()) for x in (k, v))
    for q, k, v in zip(q.double().split(q_starts.diff().tolist()), k, v):
        scores = torch.einsum("qhd,khd->hqk", q, k) * scale
        scores += torch.full_like(scores, -torch.inf).triu(len(k) - len(q) + 1)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(2), v))
        sums.append(scores.exp().sum(2).log2().T)
    return torch.cat(outputs).bfloat16(), torch.cat(sums).float()
"""
CACHES = """
def gather(k, v, starts, pages, last=None):
    rows = []
    for index, own in enumerate(pages.split(starts.diff().tolist())):
        slots = (own[:, None] * k.shape[1] + torch.arange(k.shape[1]).to(own)).flatten()
        rows.append(slots if last is None else slots[: len(slots) - k.shape[1] + last[index]])
    return select(k, v, rows)

def select(k, v, rows):
    starts = torch.tensor([0, *map(len, rows)]).cumsum(0)
    return *(x.flatten(0, 1)[torch.cat(rows)] for x in (k, v)), starts

def prefill(q, k, v, q_starts, *rest):
    k, v, k_starts = gather(k, v, *rest[:-1])
    return attend(q, k, v, q_starts, k_starts, rest[-1])

def decode(q, k, v, *rest):
    return prefill(q, k, v, torch.arange(len(q) + 1), *rest)

def sparse(q, k, v, indices, scale):
    k, v, k_starts = select(k, v, [row[row >= 0] for row in indices])
    return attend(q, k, v, torch.arange(len(q) + 1), k_starts, scale)

def joined(q, q_rope, cache, rope):
    return torch.cat([q, q_rope], 2), torch.cat([cache, rope], 2)[:, :, None], cache[:, :, None]
"""
GQA = "q bfloat16 T H D, k bfloat16 P S G D, v bfloat16 P S G D"
MLA = "q bfloat16 T H V, qr bfloat16 T H R, c bfloat16 P S V, cr bfloat16 P S R"
CSR = "ks int32 B, pages int32 N"
PAGES = [5, 0, 3, 6, 1] * 8


def attention_kind(op_type, inputs, function, given, **sizes):
    """`given` are the tensors of indices, which stand between the floats and the scale."""
    floats = inputs.count("bfloat16")
    arguments = "*joined(*inputs[:4]), *inputs[4:]" if floats == 4 else "*inputs"
    return (
        op_type,
        f"{inputs}, s float32 -> out bfloat16 T H V, lse float32 T H",
        f"{ATTENTION}{CACHES}\ndef run(*inputs): return {function}({arguments})",
        {"H": 4, "G": 2, "D": 128, "V": 512 if floats == 4 else 128, "R": 64, "P": 7, "N": 40}
        | sizes,
        dict(enumerate([*given, 0.1], floats)),
        5e-3,
    )


LAYER = """x float8_e4m3fn T H, xs float32 h T, w1 float8_e4m3fn L J H, s1 float32 L j h,
    w2 float8_e4m3fn L H I, s2 float32 L h i"""
SIZES = {"E": 16, "L": 8, "H": 256, "h": 2, "I": 128, "i": 1, "J": 256, "j": 2}
# The operation's type, signature, reference, constant axes, given inputs and relative error.
KINDS = {
    "gemm_nt": (
        "gemm",
        "A float16 T K, B float16 N K -> C float16 T N",
        "def run(A, B): return A.double() @ B.double().T",
        {"N": 64, "K": 64},
        {},
        1e-3,
    ),
    "gemm_nn": (
        "gemm",
        "A bfloat16 T K, B bfloat16 K N -> C float32 T N",
        "def run(A, B): return A.double() @ B.double()",
        {"N": 64, "K": 64},
        {},
        1e-4,
    ),
    "moe_fp8_block_scale_renorm_topk2": (
        "moe",
        f"logits float32 T L, {LAYER} -> out bfloat16 T H",
        EXPERTS + SOFTMAX_MOE,
        SIZES,
        {},
        0.05,
    ),
    "moe_fp8_block_scale_ds_routing_topk3_ng4_kg2": (
        "moe",
        f"logits float32 T E, b bfloat16 E, {LAYER}, start int32, f float32 -> out bfloat16 T H",
        EXPERTS + DEEPSEEK_MOE,
        SIZES,
        {8: 4, 9: 2.5},
        0.05,
    ),
    **{
        f"{op_type}_prefill_causal": attention_kind(
            op_type,
            "q bfloat16 T H D, k bfloat16 K G D, v bfloat16 K G V, qs int32 B, ks int32 B",
            "attend",
            [[0, 7, 33], [0, 20, 50]],
            **{"K": 50, "B": 3, "D": size},
        )
        for op_type, size in (("gqa_ragged", 128), ("mla_ragged", 192))
    },
    "gqa_paged_decode_ps1": attention_kind(
        "gqa_paged", f"{GQA}, {CSR}", "decode", [[*range(33), 40], PAGES], S=1, B=34
    ),
    # As in some public definitions, there is one last length too many.
    "gqa_paged_prefill_causal_ps16": attention_kind(
        "gqa_paged",
        f"{GQA}, qs int32 B, {CSR}, last int32 B",
        "prefill",
        [[0, 7, 33], [0, 2, 40], PAGES, [3, 16, 9]],
        **{"S": 16, "B": 3},
    ),
    "mla_paged_decode_ps16": attention_kind(
        "mla_paged",
        f"{MLA}, {CSR}, last int32 T",
        "decode",
        [[*range(33), 40], PAGES, [3, 16, 9] * 11],
        **{"S": 16, "B": 34},
    ),
    "mla_paged_prefill_causal_ps1": attention_kind(
        "mla_paged",
        f"{MLA}, qs int32 B, {CSR}",
        "prefill",
        [[0, 7, 33], [0, 9, 40], PAGES],
        S=1,
        B=3,
    ),
    "dsa_sparse_attention": attention_kind(
        "dsa_paged", f"{MLA}, i int32 T K", "sparse", [[[99, -1, t] for t in range(33)]], S=16, K=3
    ),
}


@pytest.mark.parametrize("name", KINDS)
def test_flashinfer_bench_builds_our_solutions_and_they_are_right(
    name, tmp_path, device, monkeypatch
):
    monkeypatch.setenv("FIB_CACHE_PATH", str(tmp_path / "cache"))
    op_type, signature, reference, constants, given, tolerance = KINDS[name]
    add_definition(tmp_path, name, op_type, signature, reference, **constants)
    assert "Solved 1 of 1" in trace("solve", tmp_path)
    theirs, builder = data.TraceSet.from_path(tmp_path), BuilderRegistry.get_instance()
    definition, (solution,) = theirs.definitions[name], theirs.solutions[name]
    inputs = gen_inputs(definition, data.Workload(axes={"T": 33}, inputs={}, uuid="u"), device)
    for index, value in given.items():
        is_list = isinstance(value, list)
        inputs[index] = torch.tensor(value, dtype=torch.int32, device=device) if is_list else value
    found = builder.build(definition, solution).call_value_returning(*inputs)
    expected = builder.build_reference(definition)(*inputs)
    for x, y in zip(found, expected) if isinstance(found, tuple) else [(found, expected)]:
        assert (x.double() - y.double()).norm() < tolerance * y.double().norm()


def test_attention_that_no_recipe_fits_is_left_unsolved(tmp_path):
    unfit = [
        ("gqa_paged_decode_ps1", "gqa_paged_prefill_ps1", {}, "the only paged attention is"),
        ("gqa_paged_decode_ps1", "gqa_paged_decode_ps4", {"S": 4}, "lengths of last pages"),
        ("gqa_paged_prefill_causal_ps16", None, {"S": 2, "G": 4}, "the page size of the name"),
        ("mla_ragged_prefill_causal", None, {"V": 192}, "128 with keys of 192"),
        ("mla_paged_decode_ps16", None, {"R": 32}, "`R` is 32"),
        ("dsa_sparse_attention", "dsa_other", {}, "the only sparse kinds"),
    ]
    for kind, name, changes, _ in unfit:
        op_type, signature, reference, constants, *_ = KINDS[kind]
        add_definition(tmp_path, name or kind, op_type, signature, reference, **constants | changes)
    printed = trace("solve", tmp_path)
    assert "Solved 0 of 6" in printed
    assert [reason for *_, reason in unfit if reason not in printed] == []


INDEXER = """
def run(q, cache, weights, lengths, table):
    keys, scales = cache.flatten(1).split([16 * 32, 16 * 4], 1)
    keys = keys.reshape(-1, 32).view(q.dtype).float() * scales.reshape(-1, 4).view(torch.float32)
    result = torch.full([len(q), 8], -1, dtype=torch.int32, device=q.device)
    for row, pages in enumerate(table):
        tokens = (pages[:, None] * 16 + torch.arange(16).to(pages)).flatten()[: lengths[row]]
        scores = weights[row] @ (q[row].float() @ keys[tokens].T).relu()
        best = tokens[scores.argsort(descending=True)[:8]]
        result[row, : len(best)] = best
    return result
"""
WRONG_INDEXERS = """
import torch
from .right import run as right

def run(q, cache, weights, lengths, table, out):
    out.copy_(right(q, cache, -weights if len(q) == 20 else weights, lengths, table))
    row = lengths.argmax()
    out[row, 1] = {21: out[row, 0], 22: 10**6, 23: -1}.get(len(q), out[row, 1])
"""


def test_indexers_are_judged_by_sorted_scores(tmp_path, device):
    name = "dsa_topk_indexer_small"
    signature = """q float8_e4m3fn B H D, cache int8 P S O W, weights float32 B H,
        lengths int32 B, table int32 B L -> best int32 B K"""
    sizes = {"H": 4, "D": 32, "P": 9, "S": 16, "O": 1, "W": 36, "L": 3, "K": 8}
    add_definition(tmp_path, name, "dsa_paged", signature, INDEXER, **sizes)
    add_workloads(tmp_path, name, [{"B": rows} for rows in range(20, 24)])
    add_solution(tmp_path, name, "wrong", WRONG_INDEXERS, {"right.py": "import torch" + INDEXER})
    trace("solve", tmp_path)
    trace("run", tmp_path, "--device", device, "--iterations", 1, status=1)
    assert statuses(tmp_path) == ["PASSED"] * 4 + ["INCORRECT_NUMERICAL"] * 4
    reasons = ["out of tolerance", "twice", "outside sequence", "other padding"]
    for record, reason in zip(traces(tmp_path)[4:], reasons):
        assert reason in record["evaluation"]["log"]
