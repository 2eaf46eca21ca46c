"""INT4 weights: their layout, products and layers."""

import copy
import io
from typing import get_args

import pytest
import torch

import ferrogemm as fg
from ferrogemm._ops.quantize import Int4Name
from oracle import assert_same_bits, integers

NAMES = get_args(Int4Name)
SCALE_TYPES = {"bf16": torch.bfloat16, "f16": torch.float16}


def random_weight(name, *shape, device="cpu"):
    """An operand whose products are exact, and its numbers in float64."""
    format, k = fg.Format(name), shape[-1]
    blocks = (*shape[:-1], -(-k // format.block[1]))
    codes, scales = torch.randint(16, shape), 2.0 ** torch.randint(-2, 2, blocks)
    zeros = torch.randint(16, blocks) if format.has_zero_points else torch.full(blocks, 8)
    groups = torch.arange(k) // format.block[1]
    weight = fg.QuantizedInt4(
        (codes[..., ::2] + 16 * codes[..., 1::2]).byte().to(device),
        scales.to(SCALE_TYPES[format.scale]).to(device),
        zeros.byte().to(device) if format.has_zero_points else None,
        format,
    )
    return weight, ((codes - zeros[..., groups]) * scales[..., groups]).double()


@pytest.mark.parametrize("name", NAMES)
def test_products_are_exact(device, name):
    (weight, numbers), x = random_weight(name, 40, 328, device=device), integers(5, 328)
    assert (str(weight.format), fg.Format.of(weight.T)) == (name, weight.format.T)
    assert torch.equal(fg.dequantize(weight.T).cpu().double(), numbers.T)
    x, expected = x.to(weight.scales.dtype).to(device), x.double() @ numbers.T
    assert torch.equal(fg.gemm(x, weight.T, out_dtype=torch.float32).cpu().double(), expected)
    assert torch.equal(fg.linear(x, weight).cpu(), expected.to(x.dtype))


def test_each_expert_has_its_own_zero_points(device):
    (weights, numbers), x = random_weight("int4_g32_zp", 3, 24, 96, device=device), integers(6, 96)
    labels = torch.tensor([2, 2, 0, 1, 1, 1])
    found = fg.grouped_gemm(
        x.to(device), weights.T, labels=labels.to(device), out_dtype=torch.float32
    )
    assert torch.equal(
        found.cpu().double(), torch.einsum("mk,mnk->mn", x.double(), numbers[labels])
    )


def test_words_of_eight_codes_are_a_byte_view():
    word, scale = torch.tensor([[0x7654F810]], dtype=torch.int32), torch.ones(1, 1).half()
    found = fg.dequantize((word.view(torch.uint8), scale, fg.Format("int4_f16")))
    assert found.tolist() == [[-8, -7, 0, 7, -4, -3, -2, -1]]


@pytest.mark.parametrize("name", ["int4", "int4_g32", "int4_g64_f16_zp"])
def test_compressed_tensors_has_the_same_layout(name):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import PackedQuantizationCompressor as Compressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    w = torch.randn(16, 256)
    ours = fg.quantize(w, name)
    has_zeros, (_, group) = ours.format.has_zero_points, ours.format.block
    weights = QuantizationArgs(num_bits=4, group_size=group, symmetric=not has_zeros)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    state = {"weight": w, "weight_scale": ours.scales.float()}
    if has_zeros:
        state["weight_zero_point"] = ours.zero_points.char() - 8
    stored = Compressor.compress(state, scheme)
    assert torch.equal(stored["weight_packed"].view(torch.uint8), ours.values)
    restored = Compressor.decompress(stored | {"weight_scale": ours.scales}, scheme)["weight"]
    assert torch.equal(restored, fg.dequantize(ours, out_dtype=ours.scales.dtype))


@pytest.mark.parametrize("name", ["int4", "int4_g32_f16_zp"])
def test_quantizing_is_within_half_a_step(device, name):
    w = torch.randn(2, 9, 256) + 0.5
    found = fg.quantize(w.to(device), name)
    steps = found.scales.cpu().float().repeat_interleave(found.format.block[1], -1)
    # A scale that was rounded down clips a little more.
    assert ((fg.dequantize(found, out_dtype=torch.float32).cpu() - w).abs() < 0.54 * steps).all()
    expected, reused = fg.quantize(w, name), fg.quantize(torch.zeros_like(w).to(device), name)
    assert fg.quantize(w.to(device), found.format, out=reused).values is reused.values
    for part in range(2 + found.format.has_zero_points):
        assert_same_bits(found[part], expected[part])
        assert_same_bits(reused[part], expected[part])


X, PLAIN, ZEROED = integers(2, 64), *(random_weight(n, 8, 64)[0] for n in ("int4", "int4_zp"))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fg.dequantize(PLAIN[:2]), fg.InvalidArgumentError, "scales: .*format of INT4"),
        (lambda: fg.linear(X, ZEROED[:3]), fg.InvalidArgumentError, "weight's scales: .*INT4"),
        (lambda: fg.linear(X, (*PLAIN[:3], ZEROED[3])), fg.InvalidArgumentError, "zero_points: "),
        (lambda: fg.linear(X, (*ZEROED[:3], PLAIN[3])), fg.InvalidArgumentError, "zero_points: "),
        (lambda: fg.gemm(X, PLAIN), fg.InvalidArgumentError, "b: expected shape"),
        (lambda: fg.gemm(fg.quantize(X), PLAIN.T), fg.UnsupportedError, "a: no kernel"),
        (lambda: fg.quantize(X, "int4_g16"), fg.UnsupportedError, ".*no kernel"),
        (lambda: fg.quantize(X, "int4.T"), fg.UnsupportedError, ".*no kernel"),
        (lambda: fg.quantize(X[:, 1:], "int4"), fg.InvalidArgumentError, "x: expected an even"),
        (lambda: fg.quantize(X, "int4_zp", out=PLAIN), fg.ArgumentTypeError, "out: .*zero_points"),
    ],
)
def test_mistakes_name_their_argument(call, error, message):
    with pytest.raises(error, match=f"^{message}"):
        call()


@pytest.mark.parametrize("name", ["int4", "int4_g32_f16_zp"])
def test_a_frozen_layer_keeps_its_format(name):
    master, x = torch.randn(8, 96), torch.randn(2, 96)
    weight, stored = fg.quantize(master, name), io.BytesIO()
    layer = fg.nn.FrozenLinear(weight)
    assert (layer.precision, layer.in_features, layer.out_features) == ("int4", 96, 8)
    torch.save(layer, stored)
    stored.seek(0)
    layers = [layer, torch.load(stored, weights_only=False), copy.deepcopy(layer).half()]
    for state in (layer.state_dict(), {"weight": master}):
        layers.append(copy.deepcopy(layer).to("meta").to_empty(device="cpu"))
        layers[-1].load_state_dict(state)
    if hasattr(torch.compiler, "substitute_in_graph"):
        layers.append(torch.compile(layer, backend="aot_eager", fullgraph=True))
    for each in layers:
        assert_same_bits(each(x), fg.linear(x, weight))
    assert torch.equal(layer.weight, fg.dequantize(weight))
    with pytest.raises(fg.UnsupportedError, match="int4 is for inference only"):
        layer(x.requires_grad_()).sum().backward()


def test_a_frozen_layer_refuses_codes_that_mean_other_numbers():
    names = ["int4_g32", "int4_g32_zp", "int4_g32_f16", "mxfp4"]
    layers = [fg.nn.FrozenLinear(fg.quantize(torch.randn(4, 64), name)) for name in names]
    for target in layers:
        before = target.weight
        for source in (layer for layer in layers if layer is not target):
            with pytest.raises(RuntimeError, match=r"weight_(scales|zero_points): expected"):
                target.load_state_dict(source.state_dict(), strict=False)
        assert torch.equal(target.weight, before)


@pytest.mark.parametrize(("dtype", "name"), [(torch.float32, "int4"), (torch.float16, "int4_f16")])
def test_a_model_gets_scales_that_suit_its_activations(dtype, name):
    model = torch.nn.Sequential(torch.nn.Linear(256, 16, bias=False, dtype=dtype))
    expected = fg.quantize(model[0].weight.detach(), name)
    (row,) = fg.optimize_model(model, "int4").layers
    assert (row.precision, row.bytes_after) == ("int4", 16 * (128 + 4))
    assert model[0].quantized_weight.format == expected.format
    assert torch.equal(model[0].weight_values, expected.values)
