"""Paged, latent and sparse attention, against float64 and torch's own attention."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves

import ferrogemm as fg
from attention_cases import LATENT, MIXED_QUERIES, Batch, Case, longest, stored
from attention_oracle import assert_accurate
from calls import calls
from ferrogemm import ArgumentTypeError, InvalidArgumentError, UnsupportedError, _native
from oracle import assert_same_bits

F16, F32 = torch.float16, torch.float32
gqa = partial(Case, "paged", heads=8, key_heads=2, sizes=(128, 128))
mla, sparse = partial(Case, "mla"), partial(Case, "sparse")

# Nearly each is a compile on a GPU, so the cases cover each choice and not each combination.
CASES = {
    "gqa decode": gqa(page=16),
    "gqa decode, pages of 1": gqa(page=1, layout="csr", heads=5, key_heads=1),
    "gqa decode, stacked": gqa(page=256, layout="HND stacked int64", sinks=F32),
    "gqa speculation": gqa(tokens=4, layout="stacked csr"),
    "gqa mixed": gqa(tokens=None),
    "gqa mixed, pages of 5": gqa(tokens=None, page=5, layout="HND csr int64"),
    "gqa mixed, not causal": gqa(tokens=None, options={"is_causal": False, "scale": 0.05}),
    "gqa fp8 decode": gqa(storage="fp8", layout="HND stacked"),
    "gqa fp8 mixed": gqa(storage="fp8", tokens=None, dtype=F16, page=16, layout="csr"),
    "gqa 64 decode": gqa(sizes=(64, 64), options={"window": 100}, sinks=torch.bfloat16),
    "gqa 64 mixed": gqa(sizes=(64, 64), tokens=None, dtype=F16, options={"window": 33}, sinks=F16),
    "gqa 96": gqa(sizes=(96, 96), tokens=3, dtype=F16, key_heads=8, storage="fp8"),
    "gqa 192": gqa(sizes=(192, 128), tokens=None, layout="HND"),
    "gqa 256": gqa(sizes=(256, 256), tokens=2, options={"soft_cap": 2.0, "window": 150}),
    "mla decode": mla(16),
    "mla decode, pages of 1": mla(16, page=1, layout="apart csr"),
    "mla 128 heads": mla(128, layout="head", sinks=F32),
    "mla mixed": mla(8, tokens=None, dtype=F16, page=16, layout="apart csr int64"),
    "mla fp8": mla(64, tokens=2, storage="fp8", options={"is_causal": False}),
    "mla 656 bytes": mla(32, storage="656", options={"window": 70, "soft_cap": 3.0}),
    "sparse": sparse(64, layout="counts"),
    "sparse apart": sparse(16, dtype=F16, layout="apart flat int64", options={"soft_cap": 3.0}),
    "sparse fp8": sparse(8, storage="fp8", page=5),
    "sparse 656 bytes": sparse(128, storage="656", layout="head", sinks=F32),
}
PORTABLE = ["gqa decode", "gqa fp8 mixed", "mla decode", "sparse 656 bytes"]
CASES |= {f"portable {name}": replace(CASES[name], portable=True) for name in PORTABLE}
EACH_FORM = ["gqa decode", "gqa mixed", "mla decode", "sparse", "portable gqa decode"]


def assert_same_results(found, expected):
    for pair in zip(found, expected):
        assert_same_bits(*pair)


def other_lengths(device):
    return 3, longest(device) - 70, 0, longest(device), 131, 17


@pytest.mark.parametrize("name", CASES)
def test_error_is_at_most_twice_torchs(device, name):
    if CASES[name].portable and device == "cpu":
        pytest.skip("the CPU has one back end")
    batch = Batch(CASES[name], device)
    batch.check(batch.run())


@pytest.mark.parametrize("name", ["gqa decode", "mla decode", "sparse"])
def test_results_in_base_2_go_into_the_callers_tensors(device, name):
    batch = Batch(CASES[name], device)
    out, lse = batch.run()
    given = torch.empty_like(out), lse.new_empty(lse.shape[::-1]).T
    batch.keywords |= {"out": given, "lse_base2": True}
    assert list(map(id, batch.run())) == list(map(id, given))
    assert_same_bits(given[0], out)
    torch.testing.assert_close(given[1], lse / math.log(2))


@pytest.mark.parametrize("name", ["gqa decode", "mla decode", "sparse"])
def test_a_batch_of_empty_sequences_gives_zeros(device, name):
    out, lse = Batch(CASES[name], device, (0,) * len(MIXED_QUERIES)).run()
    assert not out.any()
    assert lse.eq(-math.inf).all()


def test_the_indexer_chooses_the_keys_of_sparse_attention(device):
    _, (q, weights, keys, table, lengths) = calls(8, device)["indexer_topk"]
    lengths[0] = 9
    choose = partial(
        fg.indexer_topk, q, weights, fg.PagedKeys(keys, fg.PageTable(table, lengths)), 32
    )
    case = CASES["sparse 656 bytes"]
    cache, numbers = stored(torch.randn(*keys.shape[:2], 1, 576), case, None)
    query = torch.randn(len(weights), case.heads, 576).bfloat16()
    results = fg.sparse_attention(
        query.to(device), cache.to(device), choose(physical=True), scale=0.07, return_lse=True
    )
    sequences = []
    for row, positions in enumerate(choose().cpu().long()):
        own = numbers[table[row // q.shape[1]].cpu().long()].flatten(0, 1)
        chosen = own[positions[positions >= 0]]
        sequences.append((query[row, None], chosen, chosen[..., :LATENT]))
    assert {len(chosen) for _, chosen, _ in sequences} == {8, 9, 32}
    assert_accurate(results, sequences, 2e-2, scale=0.07)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*EACH_FORM, "mla decode, pages of 1"])
def test_a_graph_replays_with_new_lengths_and_tables(name):
    first, second = (Batch(CASES[name], "cuda", x) for x in (None, other_lengths("cuda")))
    first.run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = first.run()
    for old, new in zip(*(tree_leaves((x.arguments, x.keywords)) for x in (first, second))):
        if isinstance(old, torch.Tensor):
            old.copy_(new)
    graph.replay()
    second.check(results)
    assert_same_results(results, second.run())


@pytest.mark.gpu
@pytest.mark.parametrize("name", EACH_FORM)
def test_new_lengths_compile_nothing(name):
    Batch(CASES[name], "cuda").run()
    before, batch = _native.compile_count(), Batch(CASES[name], "cuda", other_lengths("cuda"))
    batch.run()
    index = batch.arguments[-1]
    is_table = isinstance(index, fg.PageTable)
    batch.arguments[-1] = fg.PageTable(index[0][:, :1], index[1]) if is_table else index[:, :40]
    batch.run()
    assert _native.compile_count() == before


@pytest.mark.gpu
@pytest.mark.parametrize("name", EACH_FORM)
def test_repeated_calls_give_equal_bits(name):
    batch = Batch(CASES[name], "cuda")
    first, *others = (batch.run() for _ in range(10))
    for results in others:
        assert_same_results(results, first)


@pytest.mark.gpu
@pytest.mark.parametrize("name", EACH_FORM)
def test_batch_invariant_results_ignore_the_other_sequences(name):
    batch = Batch(CASES[name], "cuda")
    together = batch.run(batch_invariant=True)
    batch.check(together)
    (query, *caches, index), keywords = batch.arguments, batch.keywords
    for sequence, count in enumerate(batch.counts):
        start, own = sum(batch.counts[:sequence]), slice(sequence, sequence + 1)
        rows = slice(start, start + count)
        is_table = isinstance(index, fg.PageTable)
        alone = fg.PageTable(index[0][own], index[1][own]) if is_table else index[own]
        batch.arguments, batch.keywords = [query[rows], *caches, alone], dict(keywords)
        if "counts" in keywords:
            batch.keywords["counts"] = keywords["counts"][own]
        if "query_offsets" in keywords:
            batch.keywords["query_offsets"] = keywords["query_offsets"].new_tensor([0, count])
        assert_same_results(batch.run(batch_invariant=True), (x[rows] for x in together))


@pytest.mark.gpu
@pytest.mark.parametrize("name", EACH_FORM)
def test_pages_past_four_gibibytes(name):
    batch = Batch(CASES[name], "cuda", unused_bytes=1 << 32)
    batch.check(batch.run())


def test_a_page_table_may_enter_a_compiled_function(device):
    if not hasattr(torch.compiler, "substitute_in_graph"):
        pytest.skip("needs torch 2.5")
    torch.compiler.reset()

    def decode(*arguments):
        return fg.paged_attention(*arguments)

    compiled = torch.compile(decode, backend="aot_eager", fullgraph=True)
    for name in ("gqa decode", "gqa decode, pages of 1"):
        arguments = Batch(CASES[name], device).arguments
        assert_same_bits(compiled(*arguments), decode(*arguments))


def assert_refusals(function, valid, refusals):
    function(**valid)
    for error, message, changes in refusals:
        with pytest.raises(error, match=f"^{message}"):
            function(**valid | changes)


def test_paged_refusals():
    query, keys, values, table = Batch(CASES["gqa decode"], "cpu").arguments
    pages, lengths, _ = table
    tables = [
        (ArgumentTypeError, "page_table: expected a PageTable", pages),
        (ArgumentTypeError, "page_table: expected a PageTable", (pages, lengths)),
        (ArgumentTypeError, "lengths: ", fg.PageTable(pages, None)),
        (InvalidArgumentError, "lengths: ", fg.PageTable(pages, lengths[1:])),
        (InvalidArgumentError, "block_table: ", fg.PageTable(pages.float(), lengths)),
        (InvalidArgumentError, "offsets: ", fg.PageTable.csr(lengths, pages[0])),
    ]
    assert_refusals(
        fg.paged_attention,
        {"query": query, "key_cache": keys, "value_cache": values, "page_table": table},
        [
            *((error, message, {"page_table": wrong}) for error, message, wrong in tables),
            (InvalidArgumentError, "layout: ", {"layout": "DHN"}),
            (InvalidArgumentError, "key_cache: .* heads", {"layout": "HND"}),
            (InvalidArgumentError, "value_cache: ", {"value_cache": values.half()}),
            (InvalidArgumentError, "key_scale: ", {"key_scale": math.inf}),
            (ArgumentTypeError, "value_scale: ", {"value_scale": torch.ones(())}),
            (InvalidArgumentError, "window: ", {"window": -1}),
            (UnsupportedError, ".*window", {"window": 4, "is_causal": False}),
            (InvalidArgumentError, "soft_cap: ", {"soft_cap": 0.0}),
            (InvalidArgumentError, "sinks: ", {"sinks": torch.zeros(3)}),
            (InvalidArgumentError, "out: .* overlaps query", {"out": query}),
            (InvalidArgumentError, "query: .* gradient", {"query": query.clone().requires_grad_()}),
        ],
    )


@pytest.mark.parametrize(("name", "index"), [("mla decode", "page_table"), ("sparse", "indices")])
def test_latent_refusals(name, index):
    query, cache, chosen = Batch(CASES[name], "cpu").arguments
    assert_refusals(
        getattr(fg, f"{CASES[name].form}_attention"),
        {"query": query, "cache": cache, index: chosen, "scale": 0.1},
        [
            (ArgumentTypeError, "scale: ", {"scale": None}),
            (ArgumentTypeError, f"{index}: ", {index: [1, 2, 3]}),
            (InvalidArgumentError, "query: ", {"query_rope": query[..., LATENT:]}),
            (InvalidArgumentError, "cache: ", {"cache": cache[..., :LATENT]}),
            (InvalidArgumentError, "cache_scale: ", {"cache_scale": math.nan}),
            (InvalidArgumentError, "out: ", {"out": torch.empty_like(query)}),
        ],
    )
