"""`ferrogemm.Format`, and operands that state theirs."""

import copy
import pickle
from typing import get_args

import numpy as np
import pytest
import torch

import ferrogemm as fg
from ferrogemm import Format
from ferrogemm._ops.quantize import Block
from oracle import E4M3, assert_same_bits, integers

NAMES = [*get_args(Block), "nvfp4"]
# A product sums along the blocks, and those of "channel" run down the columns.
ALONG_K = [name for name in NAMES if name != "channel"]
MXFP4, MXFP8, TOKEN, BLOCK = map(Format, ("mxfp4", "mxfp8", "token", "block"))
FP4 = getattr(torch, "float4_e2m1fn_x2", None)

compiles = pytest.mark.skipif(
    not hasattr(torch.compiler, "substitute_in_graph"), reason="needs torch 2.5"
)


def floats(*shape, device="cpu"):
    return torch.randn(shape).bfloat16().to(device)


def as_bytes(operand):
    return [part.view(torch.uint8) if part.element_size() == 1 else part for part in operand]


@pytest.fixture(params=[list, as_bytes], ids=["typed", "bytes"])
def stated(request):
    return lambda operand, format: (*request.param(operand), format)


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("token", ("e4m3", "f32", (1, 128))),
        ("row", ("e4m3", "f32", (1, None))),
        ("nvfp4", ("e2m1x2", "e4m3", (1, 16))),
        ("mxfp4.T", ("e2m1x2", "e8m0", (32, 1))),
        ("e4m3_e8m0_1x128", ("e4m3", "e8m0", (1, 128))),
        ("e5m2_f32_allxall", ("e5m2", "f32", (None, None))),
    ],
)
def test_a_format_is_a_value(name, parts):
    format = Format(name)
    assert (format.element, format.scale, format.block) == parts
    assert (str(format), repr(format)) == (name, f"Format({name!r})")
    assert format.T.block == format.block[::-1]
    copies = [format.T.T, Format(format), copy.deepcopy(format), pickle.loads(pickle.dumps(format))]
    assert set(copies) == {format}
    assert format not in (name, MXFP8)
    with pytest.raises(AttributeError):
        format.block = (1, 1)


def test_names_of_one_format_are_equal():
    assert Format("e4m3_e8m0_1x32") == MXFP8
    assert str(TOKEN.T) == "channel"


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("mxfp6", fg.InvalidArgumentError, "name: expected one of token"),
        (None, fg.ArgumentTypeError, "name: expected a ferrogemm.Format"),
        ("e4m3_f32_1x64", fg.UnsupportedError, "format: no kernel takes"),
    ],
)
def test_bad_names(name, error, message):
    with pytest.raises(error, match=f"^{message}"):
        Format(name)


@pytest.mark.parametrize("name", NAMES)
def test_every_named_format_is_inferred(device, name):
    operand = fg.quantize(floats(2, 200, 320, device=device), name)
    assert Format.of(operand) == Format(name)
    assert Format.of(operand.T) == Format(name).T
    assert Format.of((*as_bytes(operand), Format(name))) == Format(name)


def test_plain_floats_have_no_format():
    assert Format.of(floats(4, 8).requires_grad_()) is None
    with pytest.raises(fg.InvalidArgumentError, match=r"^scales: expected"):
        Format.of(floats(4, 8).to(E4M3))


@pytest.mark.parametrize("name", NAMES)
def test_quantize_takes_a_format(device, stated, name):
    x = floats(200, 320, device=device)
    by_name, by_format = fg.quantize(x, name), fg.quantize(x, Format(name))
    assert type(by_format) is type(by_name)
    for actual, expected in zip(by_format, by_name):
        assert_same_bits(actual, expected)
    assert_same_bits(fg.dequantize(stated(by_name, Format(name))), fg.dequantize(by_name))


def test_quantize_makes_only_the_named_formats():
    with pytest.raises(fg.UnsupportedError, match=r"quantizes to mxfp4\.T"):
        fg.quantize(floats(32, 32), MXFP4.T)


@pytest.mark.parametrize("name", ALONG_K)
def test_stated_products_equal_inferred_ones(device, stated, name):
    format, x = Format(name), floats(20, 320, device=device)
    w, experts = (fg.quantize(floats(*g, 144, 320, device=device), name) for g in ((), (2,)))
    offsets = torch.tensor([0, 7, 20], dtype=torch.int32, device=device)
    for call, operand, own in [
        (lambda b: fg.gemm(x, b), w.T, format.T),
        (lambda a: fg.gemm(a, w.T), w, format),
        (lambda b: fg.grouped_gemm(x, b, offsets=offsets), experts.T, format.T),
        (lambda b: fg.einsum("bhr,hdr->bhd", x.view(10, 2, 320), b), experts, format),
        (lambda weight: fg.linear(x.float(), weight), w, format),
    ]:
        assert_same_bits(call(stated(operand, own)), call(operand))


@pytest.mark.parametrize("format", [TOKEN, MXFP8], ids=str)
def test_groups_along_k(device, stated, format):
    a, b = (fg.quantize(floats(rows, 384, device=device), format) for rows in (24, 40))
    sizes = torch.tensor([128, 256], dtype=torch.int32, device=device)
    found = fg.k_grouped_gemm(stated(a, format), stated(b.T, format.T), sizes=sizes)
    assert_same_bits(found, fg.k_grouped_gemm(a, b.T, sizes=sizes))


def test_moe(device, stated):
    tokens = fg.quantize(floats(9, 256, device=device), TOKEN)
    experts = [fg.quantize(floats(3, 256, k, device=device), BLOCK) for k in (256, 128)]
    routing = fg.route(floats(9, 3, device=device), 2)
    found = fg.moe(stated(tokens, TOKEN), *routing, *[stated(part, BLOCK) for part in experts])
    assert_same_bits(found, fg.moe(tokens, *routing, *experts))


@pytest.mark.parametrize("stated", [MXFP4, MXFP8])
def test_indexer(device, stated):
    def with_words(*shape):
        values, scales = fg.quantize(floats(*shape, 128, device=device), stated)
        return values, scales.view(torch.int32)[..., 0]

    q, weights = with_words(3, 16), floats(3, 16, device=device).float()
    starts = torch.zeros(3, dtype=torch.int32, device=device)
    keys = fg.RangedKeys(*with_words(10), starts, starts + 10)
    for call in (fg.indexer_logits, lambda *inputs: fg.indexer_topk(*inputs, 4)):
        assert_same_bits(
            call((q[0].view(torch.uint8), q[1], stated), weights, keys), call(q, weights, keys)
        )
    with pytest.raises(fg.UnsupportedError, match=r"^q: "):
        fg.indexer_logits((*q, fg.Format("nvfp4")), weights, keys)


@pytest.mark.skipif(FP4 is None, reason="needs torch 2.8")
def test_torchs_fp4_type():
    x = floats(4, 64)
    values, scales = operand = fg.quantize(x, MXFP4)
    assert values.dtype == torch.uint8
    assert Format.of((values.view(FP4), scales)) == MXFP4
    filled = fg.quantize(x, MXFP4, out=(torch.zeros_like(values).view(FP4), scales.clone()))
    assert_same_bits(fg.dequantize(filled), fg.dequantize(operand))
    with pytest.raises(fg.InvalidArgumentError, match=r"^values: expected type e4m3.* got e2m1x2"):
        fg.dequantize((values.view(FP4), scales, MXFP8))


def test_bytes_of_another_library():
    operand = fg.quantize(floats(4, 64), MXFP8)
    arrays = [part.numpy() for part in as_bytes(operand)]
    found = fg.dequantize((*arrays, MXFP8), out_dtype=np.float32)
    assert_same_bits(torch.from_numpy(found), fg.dequantize(operand, out_dtype=torch.float32))


def test_only_a_stated_format_shows_which_way_a_single_pair_lies(device):
    x = torch.tensor([[1.0, -4.0]], dtype=torch.bfloat16, device=device)
    operand = fg.quantize(x, MXFP4)
    assert_same_bits(fg.dequantize((*operand, MXFP4)), x)
    assert_same_bits(fg.dequantize((*operand.T, MXFP4.T)), x.T)


@pytest.mark.parametrize(
    ("message", "misfit"),
    [
        ("b: expected type e5m2", lambda b: (*b, Format("mxfp8_e5m2").T)),
        ("b's scales: expected type f32", lambda b: (*b, TOKEN.T)),
        ("b's scales: expected shape", lambda b: (*b, Format("e4m3_e8m0_128x1"))),
        ("b: expected shape", lambda b: (*as_bytes(b), MXFP4.T)),
        ("tensor_scale: expected none", lambda b: (*b, torch.ones(()), MXFP8.T)),
        ("b's scales: expected a torch.Tensor", lambda b: (b.values, MXFP8.T)),
        ("tensor_scale: expected a torch.Tensor", lambda b: (*b, "mxfp8.T")),
        ("b: expected a pair", lambda b: (*b, MXFP8.T, torch.ones(()))),
        ("b: expected a pair", lambda b: (*b, *b, MXFP8.T)),
    ],
)
def test_a_misfit_names_its_argument_and_writes_nothing(message, misfit):
    b, out = fg.quantize(floats(16, 256), MXFP8).T, integers(4, 16)
    before = out.clone()
    with pytest.raises(fg.InvalidArgumentError, match=f"^{message}"):
        fg.gemm(floats(4, 256), misfit(b), out=out)
    assert_same_bits(out, before)


def output_and_gradients(linear, x, weight, bias):
    x, bias = x.clone().requires_grad_(), bias.clone().requires_grad_()
    y = linear(x, weight, bias)
    return y.detach(), *torch.autograd.grad(y, (x, bias), y.detach())


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize(
    "wrap", [lambda call: call, pytest.param(compiled, marks=compiles)], ids=["eager", "compiled"]
)
@pytest.mark.parametrize("name", ["block", "row", "mxfp8", "mxfp8_e5m2"])
def test_linear_has_the_same_gradients(device, stated, name, wrap):
    x, bias = floats(20, 256, device=device), floats(144, device=device)
    weight = fg.quantize(floats(144, 256, device=device), name)
    found = output_and_gradients(wrap(fg.linear), x, stated(weight, Format(name)), bias)
    for actual, expected in zip(found, output_and_gradients(fg.linear, x, weight, bias)):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_stated_fp4_has_no_backward_pass(stated, name):
    weight = stated(fg.quantize(floats(16, 64), name), Format(name))
    with pytest.raises(fg.UnsupportedError, match=f"in {name} is for inference only"):
        output_and_gradients(fg.linear, floats(4, 64), weight, floats(16))


@compiles
def test_a_compiled_function_follows_its_format(device, stated):
    def calls(x, w, format):
        weight = fg.quantize(w, format)
        transposed = stated(weight.T, format.T)
        return fg.gemm(x, transposed), fg.dequantize(transposed), *weight

    x, w, traced = floats(20, 256, device=device), floats(144, 256, device=device), compiled(calls)
    for name in ("mxfp8", "mxfp8_e5m2", "nvfp4", "block", "mxfp8"):
        found, expected = traced(x, w, Format(name)), calls(x, w, Format(name))
        assert len(found) == len(expected)
        for actual, wanted in zip(found, expected):
            assert_same_bits(actual, wanted)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("shape", [(1, 2), (3, 1, 2), (2, 2), (1, 4), (3, 0), (0, 2)])
def test_transposed_pairs_that_shapes_cannot_show(device, name, shape):
    q = fg.quantize(floats(*shape, device=device), name)
    assert_same_bits(fg.dequantize(q.T), fg.dequantize(q).mT)
    assert_same_bits(fg.dequantize(q.T.T), fg.dequantize(q))
    assert isinstance(q.T, type(q))
    assert fg.Format.of(q.T) == fg.Format.of(q).T


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    ("shape", "scales"), [((1, 1), (1, 1)), ((3, 5), ()), ((4, 4), (1, 1)), ((200, 1), (7, 1))]
)
def test_transposed_pairs_under_one_scale(device, compiles, shape, scales):
    if compiles and not hasattr(torch.compiler, "substitute_in_graph"):
        pytest.skip("needs torch 2.5")
    codes = torch.randint(256, shape, dtype=torch.uint8).to(device)
    q = fg.Quantized(codes, torch.ones(scales, device=device))

    def turned_twice(q, transposed):
        return fg.dequantize(q.T).T.clone(), fg.dequantize(transposed).T.clone()

    if compiles:
        torch.compiler.reset()
        turned_twice = torch.compile(turned_twice, backend="aot_eager", fullgraph=True)
    for found in turned_twice(q, q.T):
        assert_same_bits(found, fg.dequantize(q))
