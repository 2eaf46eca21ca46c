"""A sound call that has no kernel is never called invalid, so that a caller can fall back."""

import pytest
import torch

import ferrogemm as fg
from ferrogemm import deep_gemm as dg
from oracle import E4M3


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape).to(dtype)


def floats(*shape):
    return torch.ones(shape)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def coded(name, *shape):
    return fg.quantize(ones(*shape), name)


def moe(name="block", tokens=None, top_k=2, down=None):
    def weights(name, *shape):
        return coded(name, *shape) if isinstance(name, str) else ones(*shape, dtype=name)

    ids, tokens = torch.zeros(3, top_k, dtype=torch.int32), tokens or ones(3, 128)
    experts = weights(name, 2, 128, 128), weights(down or name, 2, 128, 64)
    return fg.moe(tokens, ids, floats(3, top_k), *experts)


def indexer(call=fg.indexer_logits, heads=8, size=64, **changes):
    parts = {
        "q": ones(1, heads, size, dtype=E4M3),
        "weights": floats(1, heads),
        "values": ones(4, size, dtype=E4M3),
        "scales": floats(4),
    } | changes
    keys = fg.RangedKeys(parts["values"], parts["scales"], ints(0), ints(4))
    return call(parts["q"], parts["weights"], keys)


def top_k_in_int64(*inputs):
    return fg.indexer_topk(*inputs, 2, out=torch.zeros(1, 2, dtype=torch.int64))


def k_grouped(a, b):
    return fg.k_grouped_gemm(a, b.T, sizes=ints(128))


def summed_along_both_axes():
    values = ones(2, 256, 256, dtype=E4M3)
    return fg.einsum("mkh,nkh->mn", (values, floats(2, 2, 256)), (values, floats(2, 256, 2)))


X, X8, HEADS = ones(4, 128), coded("token", 4, 128), ones(2, 2, 4, 64)

# The argument that the message names, and the call.
CALLS = [
    *[("gate_up", lambda name=name: moe(name)) for name in ("mxfp4", "nvfp4", "mxfp8")],
    *[("gate_up", lambda name=name: moe(name)) for name in (torch.bfloat16, torch.float32)],
    ("down", lambda: moe(down="mxfp4")),
    ("tokens", lambda: moe(tokens=coded("mxfp8", 3, 128))),
    ("tokens", lambda: moe(tokens=coded("nvfp4", 3, 128))),
    ("ids", lambda: moe(top_k=33)),
    ("a", lambda: fg.gemm(X.float(), X.float().T)),
    ("b", lambda: fg.gemm(X8, X.T)),
    ("b's scales", lambda: fg.gemm(X8, (X8.values.T, X8.scales.T.bfloat16()))),
    ("a", lambda: fg.gemm((*coded("channel", 4, 128), fg.Format("channel")), X8.T)),
    ("a", lambda: fg.gemm(X[:1].expand(2**31, 128), X[:0].T)),
    ("out", lambda: fg.gemm(X8, X8.T, out=ones(4, 4, dtype=E4M3))),
    ("out_dtype", lambda: fg.gemm(X8, X8.T, out_dtype=E4M3)),
    ("b", lambda: fg.einsum("mk,nk->mn", X8, X)),
    ("b's scales", summed_along_both_axes),
    (
        "a's scales",
        lambda: fg.grouped_gemm(
            coded("block", 256, 128), coded("block", 1, 4, 128).T, ends=ints(9)
        ),
    ),
    ("b", lambda: k_grouped(X, X8)),
    ("b", lambda: k_grouped(X8, X)),
    ("b's scales", lambda: k_grouped(X8, coded("mxfp8", 4, 128))),
    ("a", lambda: dg.tf32_hc_prenorm_gemm(X.half(), X.float(), floats(4, 4), floats(4))),
    ("logits", lambda: fg.route(ones(1, 1025), 2)),
    ("top_k", lambda: fg.route(X, 33)),
    ("groups", lambda: fg.route(X, 2, "sigmoid", groups=64, kept_groups=4)),
    ("groups", lambda: fg.route(X, 2, groups=4, kept_groups=2)),
    ("bias", lambda: fg.route(X, 2, bias=floats(128))),
    ("query", lambda: fg.attention(*[HEADS.float()] * 3)),
    ("query", lambda: fg.attention(*[HEADS[None]] * 3)),
    ("key", lambda: fg.attention(HEADS, HEADS.to(E4M3), HEADS.to(E4M3))),
    ("key", lambda: fg.attention(HEADS[:1], HEADS, HEADS)),
    ("value", lambda: fg.attention(HEADS, HEADS, HEADS[..., :32])),
    ("q", lambda: indexer(heads=129)),
    ("q", lambda: indexer(size=96)),
    ("q", lambda: indexer(q=ones(1, 8, 64), values=ones(4, 64))),
    ("q's scales", lambda: indexer(q=(ones(1, 8, 64, dtype=E4M3), floats(1, 8)))),
    ("values", lambda: indexer(values=ones(4, 32, dtype=torch.uint8))),
    ("scales", lambda: indexer(scales=ints(0, 0, 0, 0))),
    ("weights", lambda: indexer(weights=ones(1, 8, dtype=torch.float16))),
    ("out", lambda: indexer(top_k_in_int64)),
]


@pytest.mark.parametrize(("name", "call"), CALLS)
def test_sound_calls(name, call):
    with pytest.raises(fg.UnsupportedError, match=f"^{name}: ") as caught:
        call()
    assert not isinstance(caught.value, fg.InvalidArgumentError)
    # As it was in release 0.1.0.
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("b", lambda: fg.gemm(X, X.half().T)),
        ("a", lambda: fg.gemm(X.int(), X.int().T)),
        ("gate_up", lambda: moe("mxfp4", tokens=coded("token", 3, 256))),
        ("top_k", lambda: fg.route(X, 129)),
        ("weights", lambda: indexer(heads=129, weights=floats(2, 129))),
    ],
)
def test_mistakes_stay_invalid(name, call):
    with pytest.raises(fg.InvalidArgumentError, match=f"^{name}: "):
        call()
