"""`ferrogemm.attention` against float64 and torch's own attention."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import ferrogemm
from attention_oracle import assert_accurate
from ferrogemm import ArgumentTypeError, InvalidArgumentError, UnsupportedError, attention


@pytest.fixture(params=[False, True], ids=["tuned", "portable"])
def settings(request, device):
    if request.param and device == "cpu":
        pytest.skip("the CPU has one back end")
    return ferrogemm.Settings(portable=request.param)


def gaussian(*shape, device, dtype=torch.float16):
    return torch.randn(shape).to(device, dtype)


def exact(query, key, value, diagonal=None, scale=None):
    """The output and the log-sum-exp in float64. Query i sees the keys up to i + `diagonal`."""
    group = query.shape[-3] // key.shape[-3]
    key, value = (x.double().repeat_interleave(group, -3) for x in (key, value))
    scores = query.double() @ key.mT * (scale or query.shape[-1] ** -0.5)
    if diagonal is not None:
        hidden = torch.ones_like(scores, dtype=torch.bool).triu(diagonal + 1)
        scores = scores.masked_fill(hidden, -math.inf)
    return scores.softmax(-1).nan_to_num() @ value, scores.logsumexp(-1)


def assert_close(actual, expected):
    torch.testing.assert_close(actual.double(), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("dtype", "head_size"), [(torch.float16, 64), (torch.bfloat16, 128)])
def test_error_is_at_most_twice_torchs(device, settings, dtype, head_size, is_causal):
    queries, keys = (150, 290) if device == "cpu" else (1100, 1500)
    query = gaussian(2, queries, 4, head_size, device=device, dtype=dtype).transpose(1, 2)
    key, value = gaussian(2, 2, 2, keys, head_size, device=device, dtype=dtype)
    arguments = query, key, value, None, 0.0, is_causal
    ours = attention(*arguments, enable_gqa=True, settings=settings)
    theirs = scaled_dot_product_attention(*arguments, enable_gqa=True)
    expected, _ = exact(query, key, value, 0 if is_causal else None)
    assert (ours.shape, ours.dtype) == (query.shape, dtype)
    for order in (2, math.inf):
        error, limit = (torch.linalg.vector_norm(x - expected, order) for x in (ours, theirs))
        assert error <= 2 * limit
    if dtype == torch.float16:
        assert_close(ours, expected)


@pytest.mark.parametrize(
    ("dtype", "sizes", "options"),
    [
        (torch.float16, (64, 64), {"window": 50, "sinks": torch.linspace(-2, 6, 4)}),
        (torch.bfloat16, (96, 96), {"is_causal": False}),
        (torch.bfloat16, (192, 128), {}),
        (torch.bfloat16, (256, 256), {"soft_cap": 2.0}),
    ],
)
def test_head_sizes_and_options(device, dtype, sizes, options):
    queries, keys = (70, 150) if device == "cpu" else (300, 700)
    shapes = (queries, 4, sizes[0]), (keys, 2, sizes[0]), (keys, 2, sizes[1])
    tensors = [gaussian(2, *shape, device="cpu", dtype=dtype) for shape in shapes]
    moved = {name: x.to(device) if name == "sinks" else x for name, x in options.items()}
    results = attention(
        *(x.to(device).transpose(1, 2) for x in tensors),
        **{"is_causal": True} | moved,
        enable_gqa=True,
        alignment="bottom_right",
        return_lse=True,
    )
    assert_accurate([x.transpose(1, 2) for x in results], zip(*tensors), **options)


def test_one_query_on_many_keys(device):
    keys = 900 if device == "cpu" else 32768
    tensors = [gaussian(n, 2, 128, device="cpu", dtype=torch.bfloat16) for n in (1, keys, keys)]
    results = attention(*(x.to(device).transpose(0, 1) for x in tensors), return_lse=True)
    assert_accurate([x.transpose(0, 1) for x in results], [tensors])


def test_ragged_sequences_of_one_fused_projection(device, settings):
    lengths = [(3, 140), (0, 2), (130, 130), (9, 4)]
    starts = torch.tensor([(0, 0), *lengths]).cumsum(0)
    query, key, value = gaussian(starts[-1, 1], 8, 64, device=device).split([4, 2, 2], 1)
    query, offsets = query[: starts[-1, 0]], starts.to(device)
    out, lse = attention(
        *(query, key, value),
        is_causal=True,
        scale=0.1,
        enable_gqa=True,
        alignment="bottom_right",
        query_offsets=offsets[:, 0],
        key_offsets=offsets[:, 1].int(),
        return_lse=True,
        lse_base2=True,
        settings=settings,
    )
    for (row, first), (rows, keys) in zip(starts.tolist(), lengths):
        own, seen = slice(row, row + rows), slice(first, first + keys)
        parts = (x.transpose(0, 1) for x in (query[own], key[seen], value[seen]))
        expected, logarithm = exact(*parts, keys - rows, 0.1)
        assert_close(out[own].transpose(0, 1), expected)
        assert_close(lse[own].T, logarithm / math.log(2))


def test_broadcast_and_missing_axes(device, settings):
    query, key = gaussian(3, 2, 20, 64, device=device), gaussian(1, 1, 30, 64, device=device)
    value = gaussian(64, device=device).expand(1, 1, 30, 64)
    for keys, values in ((key, key), (key.expand(3, 2, 30, 64),) * 2, (key, value)):
        assert_close(
            attention(query, keys, values, settings=settings), exact(query, keys, values)[0]
        )
    settings = ferrogemm.Settings(portable=settings.portable, batch_invariant=True)
    whole = attention(query, key, key, settings=settings)
    assert torch.equal(attention(query[1], key[0], key[0], settings=settings), whole[1])
    assert torch.equal(attention(query[1, 1], key[0, 0], key[0, 0], settings=settings), whole[1, 1])


def test_results_go_into_the_callers_tensors(device):
    x = gaussian(2, 2, 9, 64, device=device)
    out, lse = torch.empty_like(x), torch.empty(2, 9, 2, device=device).mT
    results = attention(x, x, x, return_lse=True, out=(out, lse))
    assert results[0] is out
    assert results[1] is lse
    for actual, expected in zip(results, exact(x, x, x)):
        assert_close(actual, expected)
    assert torch.equal(attention(x, x, x, out=torch.empty_like(x)), out)


@pytest.mark.gpu
@pytest.mark.parametrize("portable", [False, True])
def test_a_graph_replays_with_new_lengths(portable):
    x = gaussian(700, 2, 128, device="cuda")
    offsets, settings = torch.tensor([0, 1, 700]).cuda(), ferrogemm.Settings(portable=portable)
    options = {"query_offsets": offsets, "key_offsets": offsets, "settings": settings}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attention(x, x, x, is_causal=True, **options)
    offsets[1] = 450
    graph.replay()
    assert torch.equal(out, attention(x, x, x, is_causal=True, **options))


@pytest.mark.gpu
@pytest.mark.parametrize("portable", [False, True])
def test_rows_past_four_gibibytes(portable):
    x, settings = gaussian(2, 130, 64, device="cuda"), ferrogemm.Settings(portable=portable)
    memory = x.new_empty(130, 1 << 24)
    far, out = (
        memory[:, start : start + 128].view(130, 2, 64).transpose(0, 1) for start in (0, 128)
    )
    attention(far.copy_(x), far, far, out=out, settings=settings)
    assert torch.equal(out, attention(x, x, x, settings=settings))


def test_refusals():
    x, offsets = gaussian(1, 4, 5, 64, device="cpu"), torch.tensor([0, 4])
    for error, message, changes in [
        (UnsupportedError, "attn_mask: ", {"attn_mask": torch.ones(5, 5, dtype=torch.bool)}),
        (UnsupportedError, "dropout_p: ", {"dropout_p": 0.1}),
        (UnsupportedError, ".* head sizes", dict.fromkeys(("query", "key", "value"), x[..., :8])),
        (InvalidArgumentError, "query: .* no gradient", {"query": x.clone().requires_grad_()}),
        (InvalidArgumentError, "query: expected type", {"query": x.float()}),
        (
            InvalidArgumentError,
            "query: expected shape",
            {"query": x[0, 0, 0, 0], "return_lse": True},
        ),
        (InvalidArgumentError, "key: .* enable_gqa", {"key": x[:, :2], "value": x[:, :2]}),
        (InvalidArgumentError, "alignment: ", {"alignment": "upper_left"}),
        (InvalidArgumentError, "scale: ", {"scale": 1e300}),
        (UnsupportedError, ".*window", {"window": 2}),
        (InvalidArgumentError, "window: ", {"window": 0, "is_causal": True}),
        (InvalidArgumentError, "key_offsets: ", {"query_offsets": offsets}),
        (InvalidArgumentError, "query_offsets: ", {"key_offsets": offsets}),
        (InvalidArgumentError, "out: .* overlaps query", {"out": x}),
        (ArgumentTypeError, "out: expected a pair", {"out": x.clone(), "return_lse": True}),
        (ArgumentTypeError, "is_causal: ", {"is_causal": "yes"}),
        (ArgumentTypeError, "scale: ", {"scale": torch.tensor(0.5)}),
    ]:
        with pytest.raises(error, match=f"^{message}"):
            attention(**{"query": x, "key": x, "value": x, **changes})
