"""`stored_form`, as the compressed-tensors package and `load_checkpoint` read it."""

import pytest
import torch

import ferrogemm as fg
from ferrogemm._models.saving import stored_form
from folders import write
from peers import numbers, read_by_compressed_tensors

UP, DOWN = "mlp.up_proj.weight", "mlp.down_proj.weight"
EXPERT, STACK = "mlp.experts.0.up_proj.weight", "mlp.experts.down_proj"
FORMATS = ["block", "token", "row", "mxfp8", "mxfp4", "nvfp4", "int4", "int4_g32_f16", "int4_zp"]


def weight(format, *shape):
    return fg.quantize(torch.randn(shape), format)


def assert_loads(folder, weights, tensors, config):
    loaded = fg.load_checkpoint(write(folder, tensors, {"quantization_config": config}))
    assert sorted(loaded) == sorted(weights)
    for name, original in weights.items():
        if isinstance(original, fg.TensorScaled):
            original = (*original[:2], 1 / (1 / original.tensor_scale))
        assert torch.equal(numbers(loaded[name]), numbers(original))


def test_every_format_in_one_model(tmp_path):
    weights = {
        f"layers.{index}.mlp.{layer}.weight": weight(format, *shape)
        for index, format in enumerate(FORMATS)
        for layer, shape in [("up_proj", (132, 256)), ("down_proj", (20, 192))]
    }
    tensors, config = stored_form(weights, ["layers.0.mlp.gate"])
    wide = {"layers.0.mlp.gate.weight": torch.randn(4, 32), "lm_head.weight": torch.randn(4, 32)}
    expected = {**wide, **{name: numbers(each) for name, each in weights.items()}}
    found = read_by_compressed_tensors({**tensors, **wide}, config, expected)
    # It multiplies in 16 bits.
    torch.testing.assert_close(found, expected, rtol=2**-7, atol=0)
    assert_loads(tmp_path, weights, tensors, config)


@pytest.mark.parametrize("format", FORMATS)
def test_values_are_views_and_meta_weights_give_the_same_form(format):
    real = weight(format, 12, 192)
    tensors, config = stored_form({UP: real}, [])
    assert real.values.data_ptr() in [tensor.data_ptr() for tensor in tensors.values()]
    assert all(tensor.is_contiguous() for tensor in tensors.values())
    meta = tuple(part.to("meta") if torch.is_tensor(part) else part for part in real)
    shells, same = stored_form({UP: meta}, [])
    assert same == config
    for name, tensor in tensors.items():
        shell = shells[name]
        assert (shell.is_meta, shell.dtype, shell.shape) == (True, tensor.dtype, tensor.shape)


@pytest.mark.parametrize(
    ("formats", "method", "stored"),
    [
        ({UP: "block"}, "fp8", {UP: "float8_e4m3fn", UP + "_scale_inv": "float32"}),
        ({STACK: "token"}, "fp8", {STACK: "float8_e4m3fn", STACK + "_scale_inv": "float32"}),
        ({STACK: "mxfp4"}, "mxfp4", {STACK + "_blocks": "uint8", STACK + "_scales": "uint8"}),
        ({EXPERT: "mxfp8"}, "mxfp8", {EXPERT + "_scale_inv": "uint8"}),
        ({EXPERT: "mxfp4"}, "compressed-tensors", {EXPERT + "_packed": "uint8"}),
        ({UP: "block", DOWN: "mxfp4"}, "compressed-tensors", {UP + "_scale": "float32"}),
        ({UP: "block", EXPERT: "mxfp4"}, "fp8", {EXPERT: "int8"}),
        ({UP: "block", STACK: "mxfp4"}, "fp8", {STACK + "_scale_inv": "float8_e8m0fnu"}),
    ],
)
def test_the_mix_of_formats_chooses_the_layout(tmp_path, formats, method, stored):
    shapes = {name: (2, 136, 256) if name == STACK else (136, 256) for name in formats}
    weights = {name: weight(format, *shapes[name]) for name, format in formats.items()}
    tensors, config = stored_form(weights, ["mlp.gate"])
    assert config["quant_method"] == method
    assert {name: str(tensors[name].dtype).removeprefix("torch.") for name in stored} == stored
    assert_loads(tmp_path, weights, tensors, config)


def test_what_no_layout_holds_is_refused_by_name():
    too_high = weight("int4_zp", 8, 128)
    too_high.zero_points[3] = 16
    for weights in [
        {UP: weight("mxfp4", 8, 40)},
        {UP: weight("mxfp8_e5m2", 8, 64)},
        {UP: weight("channel", 8, 64)},
        {UP: too_high},
        {UP: (*weight("nvfp4", 8, 64)[:2], torch.tensor(0.0))},
        {UP: weight("mxfp4", 8, 64), STACK: weight("mxfp4", 2, 8, 64)},
        {UP: weight("nvfp4", 8, 64), STACK: weight("block", 2, 8, 64)},
    ]:
        with pytest.raises(fg.UnsupportedError, match=f"{UP}.*no checkpoint layout"):
            stored_form(weights, [])
