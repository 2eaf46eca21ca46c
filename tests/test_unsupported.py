"""Sound formats that have no kernel are never called invalid, so that a caller can fall back."""

import pytest
import torch

import ferrogemm as fg
from oracle import E4M3


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape).to(dtype)


def floats(*shape):
    return torch.ones(shape)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def coded(name, *shape):
    return fg.quantize(ones(*shape), name)


def moe(name="block", tokens=None, top_k=2, down=None, **options):
    def weights(name, *shape):
        return coded(name, *shape) if isinstance(name, str) else ones(*shape, dtype=name)

    ids = torch.zeros(3, top_k, dtype=torch.int32)
    tokens = ones(3, 128) if tokens is None else tokens
    experts = weights(name, 2, 128, 128), weights(down or name, 2, 128, 64)
    return fg.moe(tokens, ids, floats(3, top_k), *experts, **options)


def indexer(heads=8, size=64, **changes):
    parts = {
        "q": ones(1, heads, size, dtype=E4M3),
        "weights": floats(1, heads),
        "values": ones(4, size, dtype=E4M3),
        "scales": floats(4),
    } | changes
    keys = fg.RangedKeys(parts["values"], parts["scales"], ints(0), ints(4))
    return fg.indexer_logits(parts["q"], parts["weights"], keys)


def k_grouped(a, b):
    return fg.k_grouped_gemm(a, b.T, sizes=ints(128))


def summed_along_both_axes():
    values = ones(2, 256, 256, dtype=E4M3)
    return fg.einsum("mkh,nkh->mn", (values, floats(2, 2, 256)), (values, floats(2, 256, 2)))


X, X8 = ones(4, 128), coded("token", 4, 128)

# The argument that the message names, and the call.
CALLS = [
    ("gate_up", lambda: moe(torch.float32)),
    ("gate_up", lambda: moe(torch.bfloat16, tokens=coded("token", 3, 128))),
    ("down", lambda: moe(down=torch.bfloat16, activation_format="token")),
    ("activation", lambda: moe(activation="reglu")),
    ("activation_format", lambda: moe("mxfp4", activation_format="nvfp4")),
    ("activation_format", lambda: moe(tokens=coded("token", 3, 128), activation_format="mxfp8")),
    ("tokens", lambda: moe("mxfp4", tokens=floats(3, 128))),
    ("tokens", lambda: moe(tokens=coded("mxfp4", 3, 128))),
    ("tokens", lambda: moe(tokens=coded("nvfp4", 3, 128))),
    ("b", lambda: fg.gemm(X8, X.T)),
    ("a", lambda: fg.gemm((*coded("channel", 4, 128), fg.Format("channel")), X8.T)),
    ("b", lambda: fg.einsum("mk,nk->mn", X8, X)),
    ("b's scales", summed_along_both_axes),
    ("b", lambda: k_grouped(X, X8)),
    ("b", lambda: k_grouped(X8, X)),
    ("b's scales", lambda: k_grouped(X8, coded("mxfp8", 4, 128))),
    ("q's scales", lambda: indexer(q=(ones(1, 8, 64, dtype=E4M3), floats(1, 8)))),
    ("values", lambda: indexer(values=ones(4, 32, dtype=torch.uint8))),
    ("scales", lambda: indexer(scales=ints(0, 0, 0, 0))),
]


@pytest.mark.parametrize(("name", "call"), CALLS)
def test_sound_calls(name, call):
    with pytest.raises(fg.UnsupportedError, match=f"^{name}: ") as caught:
        call()
    assert not isinstance(caught.value, fg.InvalidArgumentError)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("b", lambda: fg.gemm(X, X.half().T)),
        ("a", lambda: fg.gemm(X.int(), X.int().T)),
        ("a", lambda: fg.gemm(X.float(), X.float().T)),
        ("out_dtype", lambda: fg.gemm(X8, X8.T, out_dtype=E4M3)),
        ("gate_up", lambda: moe("mxfp4", tokens=coded("token", 3, 256))),
        ("ids", lambda: moe(top_k=33)),
        ("q", lambda: indexer(heads=129)),
    ],
)
def test_wrong_types_shapes_and_sizes_past_a_limit_are_invalid(name, call):
    with pytest.raises(fg.InvalidArgumentError, match=f"^{name}: "):
        call()
