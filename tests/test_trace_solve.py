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


NORM = """
def run(*inputs):
    EPS = 5e-1  # Large, so that another one shows.
    x = sum(x.double() for x in inputs[:-1])
    return (x / (x.square().mean(1, True) + EPS).sqrt() * inputs[-1]).bfloat16()
"""
ROPE = """
def run(q, k, table, positions):
    turn = torch.complex(*table[positions, None].chunk(2, -1))
    turned = [torch.view_as_real(torch.complex(*x[..., :32].chunk(2, -1)) * turn) for x in (q, k)]
    return tuple(torch.cat([y.mT.flatten(2), x[..., 32:]], 2) for x, y in zip((q, k), turned))
"""
TRTLLM = """
def layer(shares, on_input, x, first, up_scales, gate_scales, second, scales):
    shares = shares.double().T[..., None]
    up, gate = (x.double() * (shares if on_input else 1) @ first.double().mT).chunk(2, -1)
    up, gate = up * up_scales[:, None, None], gate * gate_scales[:, None, None]
    each = (up * gate * gate.sigmoid()) @ second.double().mT * scales[:, None, None]
    return (each * (1 if on_input else shares)).sum(0).bfloat16()

def plain(x, first, second):
    ones = first.new_ones(len(first))
    return x, first, ones, ones, second, ones

def softmax(logits):
    return logits.masked_fill(logits < logits.topk(2).values[:, 1:], -torch.inf).softmax(1)

def sigmoid(logits):
    return logits.sigmoid() * (logits == logits.amax(1, True))

def unpacked(words):
    weights = (words << 16).view(torch.float32)
    return weights.new_zeros(len(words), 8).scatter(1, words.long() >> 16, weights)
"""
PLAIN_LAYER = "x bfloat16 T H, w1 float32 L J H, w2 float32 L H I"
SCALED_LAYER = """x float8_e4m3fn T H, w1 float8_e4m3fn L J H, su float32 L, sg float32 L,
    w2 float8_e4m3fn L H I, s2 float32 L"""
DELTA_NET = """
def scan(q, k, v, state, a_log, a, dt_bias, b):
    decays = (-a_log.exp() * torch.nn.functional.softplus(a + dt_bias)).exp()
    q, k = (x.repeat_interleave(2, 1) for x in (q, k))
    out = []
    for q, k, v, decay, beta in zip(q, k, v, decays, b.sigmoid()):
        state = decay[:, None, None] * state
        state = state + (beta[:, None] * (v - (state * k[:, None]).sum(2)))[..., None] * k[:, None]
        out.append((state * q[:, None]).sum(2) / 8)
    return torch.stack(out), state

def decode(q, k, v, states, a_log, a, dt_bias, b, scale):
    each = [scan(*x[:4], a_log, x[4], dt_bias, x[5]) for x in zip(q, k, v, states, a, b)]
    return tuple(map(torch.stack, zip(*each)))

def mtp(q, k, v, pool, slots, *rest):
    return decode(q, k, v, pool[slots], *rest[:-1])[0], pool

def prefill(q, k, v, states, a_log, a, dt_bias, b, offsets, scale):
    out, state = scan(q, k, v, states[1], a_log, a, dt_bias, b)
    return out, torch.stack([torch.zeros_like(state), state])
"""


def trtllm_kind(inputs, arguments, given=(), **sizes):
    reference = f"{TRTLLM}\ndef run(first, *rest): return layer({arguments})"
    return "moe", f"{inputs} -> out bfloat16 T H", reference, SIZES | sizes, dict(given), 0.05


def delta_net_kind(function, rows, start, rest, given, **sizes):
    """`rows` are the leading axes."""
    heads = f"q float32 {rows} G D, k float32 {rows} G D, v float32 {rows} H D"
    gates = f"A float32 H, a float32 {rows} H, dt float32 H, b float32 {rows} H"
    outputs = f"out float32 {rows} H D, new_{start.split(',')[0]}"
    return (
        "gdn",
        f"{heads}, {start}, {gates}, {rest} -> {outputs}",
        f"{DELTA_NET}\ndef run(*inputs): return {function}(*inputs)",
        {"G": 1, "H": 2, "D": 64} | sizes,
        {1: lambda key: key / 8} | given,
        1e-2,
    )


def sampling_kind(limits, given):
    signature = f"probs float32 T V, {limits} -> samples int64 T"
    return "sampling", signature, "def run(p, *_): return p.argmax(1)", {"V": 99}, given, 1e-9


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
    "trtllm_fp4_block_scale_moe_topk2": trtllm_kind(
        f"logits float32 T L, {PLAIN_LAYER}", "softmax(first), False, *plain(*rest)"
    ),
    "trtllm_fp4_block_scale_routed_moe_topk1": trtllm_kind(
        f"words int32 T K, {PLAIN_LAYER}",
        "unpacked(first), True, *plain(*rest)",
        {0: [[token % 8 << 16 | 0x3F00 + token] for token in range(33)]},
        K=1,
    ),
    "trtllm_fp8_per_tensor_scale_moe_topk1": trtllm_kind(
        f"logits float32 T L, {SCALED_LAYER}, bias bfloat16 L", "sigmoid(first), True, *rest[:-1]"
    ),
    **{
        name: ("rmsnorm", f"{rows}, w bfloat16 H -> out bfloat16 T H", NORM, {"H": 64}, {}, 5e-3)
        for name, rows in [
            ("rmsnorm", "x bfloat16 T H"),
            ("fused_add_rmsnorm", "x bfloat16 T H, residual bfloat16 T H"),
        ]
    },
    "rope_with_cos_sin_cache_neox_style": (
        "rope",
        """q float32 T H D, k float32 T G D, table float32 T R, at int32 T
            -> q2 float32 T H D, k2 float32 T G D""",
        ROPE,
        {"H": 3, "G": 1, "D": 64, "R": 32},
        {3: [*range(32, -1, -1)]},
        1e-6,
    ),
    "top_k_sampling_from_probs": sampling_kind("top_k int32 T", {1: [1] * 33}),
    "top_p_sampling_from_probs": sampling_kind("top_p float32 T", {1: torch.zeros_like}),
    "gdn_decode_k_last": delta_net_kind(
        "decode", "T S", "state float32 T H D D", "scale float32", {8: 0.0}, S=1
    ),
    "gdn_mtp_k_last": delta_net_kind(
        "mtp",
        "T S",
        "pool float32 P H D D, slots int32 T",
        "scale float32, steps float32 P S H D D",
        {4: [*range(34, 1, -1)], 9: 0.125},
        **{"S": 3, "P": 35},
    ),
    "gdn_prefill_k_last": delta_net_kind(
        "prefill",
        "T",
        "state float32 B H D D",
        "offsets int32 O, scale float32",
        {8: [0, 0, 33], 9: 0.125},
        **{"B": 2, "O": 3},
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
        if isinstance(value, list):
            value = torch.tensor(value, dtype=torch.int32, device=device)
        inputs[index] = value(inputs[index]) if callable(value) else value
    found = builder.build(definition, solution).call_value_returning(*inputs)
    expected = builder.build_reference(definition)(*inputs)
    for x, y in zip(found, expected) if isinstance(found, tuple) else [(found, expected)]:
        assert (x.double() - y.double()).norm() < tolerance * y.double().norm()


def test_what_no_recipe_fits_is_left_unsolved(tmp_path):
    unfit = [
        ("gqa_paged_decode_ps1", "gqa_paged_prefill_ps1", {}, "the only paged attention is"),
        ("gqa_paged_decode_ps1", "gqa_paged_decode_ps4", {"S": 4}, "lengths of last pages"),
        ("gqa_paged_prefill_causal_ps16", None, {"S": 2, "G": 4}, "the page size of the name"),
        ("mla_ragged_prefill_causal", None, {"V": 192}, "keys of 192 with values of 192"),
        ("mla_paged_decode_ps16", None, {"R": 32}, "`R` is 32"),
        ("dsa_sparse_attention", "dsa_other", {}, "the only sparse kinds"),
        ("rmsnorm", "gemma_rmsnorm", {}, "the only norms"),
        ("rope_with_cos_sin_cache_neox_style", "rope_gptj", {}, "the only RoPE"),
        ("top_k_sampling_from_probs", "min_p_sampling_from_probs", {}, "the only samplers"),
        ("gdn_decode_k_last", "gdn_decode_v_last", {}, "the only gated delta nets"),
    ]
    for kind, name, changes, _ in unfit:
        op_type, signature, reference, constants, *_ = KINDS[kind]
        add_definition(tmp_path, name or kind, op_type, signature, reference, **constants | changes)
    printed = trace("solve", tmp_path)
    assert "Solved 0 of 10" in printed
    assert [reason for *_, reason in unfit if reason not in printed] == []


@pytest.mark.parametrize("line", ["", "EPS = 1e-6; EPS *= 2", "EPS = nan", "EPS = 0\n    eps = 1"])
def test_an_unclear_epsilon_is_not_guessed(tmp_path, line):
    op_type, signature, _, constants, *_ = KINDS["rmsnorm"]
    reference = f"def run(x, w):\n    {line}\n    return x"
    add_definition(tmp_path, "rmsnorm", op_type, signature, reference, **constants)
    assert "one line such as EPS" in trace("solve", tmp_path)


def test_our_sampler_passes_with_random_limits(tmp_path, device):
    """As some public references do, this one has its parameters in another order."""
    name = "top_k_top_p_sampling_from_probs"
    signature = "probs float32 B V, top_k int32 B, top_p float32 B -> samples int64 B"
    reference = "def run(top_p, top_k, probs): return probs.argmax(1)"
    add_definition(tmp_path, name, "sampling", signature, reference, V=600)
    add_workloads(tmp_path, name, [{"B": 64}])
    trace("solve", tmp_path)
    trace("run", tmp_path, "--device", device, "--iterations", 1)
    assert statuses(tmp_path) == ["PASSED"]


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
