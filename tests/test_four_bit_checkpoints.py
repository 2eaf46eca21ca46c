"""`load_checkpoint` on FP4 and INT4 weights."""

import json
import random

import pytest
import torch

import ferrogemm as fg
from folders import failure, write
from four_bit import LAYOUTS, compressed, in_layout

UP = "layers.0.experts.up_proj"
WEIGHT = UP + ".weight"


def numbers_of(weight):
    return fg.dequantize(weight, out_dtype=torch.float32)


def described(weight):
    return type(weight), [(p.dtype, p.shape) if torch.is_tensor(p) else p for p in weight]


@pytest.mark.parametrize("shape", [(24, 352), (3, 16, 288)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_stands_for_the_stored_numbers(tmp_path, layout, shape):
    scheme, format, _ = LAYOUTS[layout]
    stored, numbers = in_layout(layout, UP, shape)
    tensors = {**stored, UP + ".bias": torch.ones(3)}
    loaded = fg.load_checkpoint(write(tmp_path, tensors, {"quantization_config": scheme}, 2))
    assert list(loaded) == [UP + ".bias", WEIGHT]
    assert torch.equal(numbers_of(loaded[WEIGHT]), numbers)

    entry = loaded.entries[WEIGHT]
    assert entry[:3] == ("uint8", list(shape), fg.Format(format))
    assert sorted(entry.stored_names) == sorted(stored)
    assert described(loaded[WEIGHT]) == described(fg.quantize(numbers, format))
    assert described(loaded.outline(WEIGHT)) == described(loaded[WEIGHT])
    assert loaded.outline(WEIGHT).values.is_meta


def folder_of(path, layout, changes=None, shape=(24, 256), **fields):
    """Each change makes a tensor of the module from its old self, or is None to remove it."""
    stored, numbers = in_layout(layout, UP, shape)
    for last, change in (changes or {}).items():
        old = stored.pop(f"{UP}.{last}", None)
        if change is not None:
            stored[f"{UP}.{last}"] = change(old).contiguous()
    return write(path, stored, {"quantization_config": {**LAYOUTS[layout][0], **fields}}), numbers


@pytest.mark.parametrize(
    ("preset", "changes", "format"),
    [
        ("MXFP4A16", {}, "mxfp4"),
        ("NVFP4A16", {}, "nvfp4"),
        ("MXFP8A16", {}, "e4m3_f32_1x32"),
        ("W4A16", {"group_size": 32}, "int4_g32"),
        ("W4A16_ASYM", {}, "int4_zp"),
        ("W4A16_ASYM", {"group_size": None, "strategy": "channel"}, "int4_zp"),
    ],
)
def test_what_compressed_tensors_writes(tmp_path, preset, changes, format):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    arguments = scheme.weights = type(scheme.weights)(**{**dict(scheme.weights), **changes})
    layer = torch.nn.Linear(256, 20, dtype=torch.bfloat16).requires_grad_(False)
    model = torch.nn.ModuleDict({"up": layer})
    config = quantization.QuantizationConfig(config_groups={"0": scheme})
    quantization.apply_quantization_config(model, config)
    groups = layer.weight.unflatten(1, (-1, arguments.group_size or 256))
    factor = getattr(layer, "weight_global_scale", None)
    if factor is not None:
        factor.copy_(generate_gparam(groups.min(), groups.max()))
    scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments, factor)
    layer.weight_scale.copy_(scales)
    layer.weight_zero_point.copy_(zeros)

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(write(tmp_path, model.state_dict(), {}))
    compressor.decompress_model(model)

    loaded = fg.load_checkpoint(tmp_path)
    assert list(loaded) == ["up.bias", "up.weight"]
    assert loaded.entries["up.weight"].format == fg.Format(format)
    found = numbers_of(loaded["up.weight"]).bfloat16()
    # It divides by NVFP4's global scale, and we multiply by the reciprocal.
    torch.testing.assert_close(found, layer.weight, atol=0, rtol=0 if factor is None else 2**-7)


def test_gpt_oss_stacks_lose_their_suffix(tmp_path):
    parts, numbers = LAYOUTS["gpt-oss"][2]((2, 8, 96))
    stored = {"experts." + name.replace("weight", "down_proj"): parts[name] for name in parts}
    loaded = fg.load_checkpoint(write(tmp_path, stored, {}))
    assert list(loaded) == ["experts.down_proj"]
    assert torch.equal(numbers_of(loaded["experts.down_proj"]), numbers)


def test_bytes_that_scale_a_stack_of_fp8_are_not_taken_for_fp4(tmp_path):
    weight = fg.quantize(torch.randn(2, 8, 64), "mxfp8")
    stored = {"experts.up": weight.values, "experts.up_scale": weight.scales.view(torch.uint8)}
    config = {"quantization_config": {"quant_method": "mxfp8"}}
    loaded = fg.load_checkpoint(write(tmp_path, stored, config))
    assert torch.equal(numbers_of(loaded["experts.up"]), numbers_of(weight))


def test_formats_may_differ_by_layer(tmp_path):
    layouts = ["compressed mxfp4", "compressed nvfp4", "compressed int4", "zero points"]
    scheme, stored, expected = compressed("float", "mixed-precision", num_bits=8), {}, {}
    for layout in layouts:
        scheme["config_groups"][layout] = LAYOUTS[layout][0]["config_groups"]["0"]
        parts, expected[layout] = in_layout(layout, layout, (8, 256))
        stored.update(parts)
    fp8 = fg.quantize(torch.randn(8, 256), "row")
    stored["fp8.weight"], stored["fp8.weight_scale"], expected["fp8"] = *fp8, numbers_of(fp8)
    loaded = fg.load_checkpoint(write(tmp_path, stored, {"quantization_config": scheme}))
    assert len(loaded) == len(expected)
    for module, numbers in expected.items():
        assert torch.equal(numbers_of(loaded[module + ".weight"]), numbers)


@pytest.mark.parametrize("algorithm", ["NVFP4", "W4A16_NVFP4", None, "NVFP4_AWQ"])
def test_modelopt_may_have_its_scheme_in_its_own_file(tmp_path, algorithm):
    stored, numbers = in_layout("modelopt", UP, (8, 32))
    note = write(tmp_path, stored, {}) / "hf_quant_config.json"
    note.write_text(json.dumps({"quantization": {"quant_algo": algorithm}}))
    if algorithm == "NVFP4_AWQ":
        assert failure(tmp_path).startswith(f'{note}: tensor "{WEIGHT}": unknown scheme')
    else:
        loaded = fg.load_checkpoint(tmp_path)
        assert torch.equal(numbers_of(loaded[WEIGHT]), numbers)


@pytest.mark.parametrize(
    ("layout", "changes", "shape"),
    [
        ("compressed int4", {"weight_scale": torch.Tensor.float}, (8, 64)),
        ("gptq", {"scales": torch.Tensor.float, "g_idx": None}, (13, 136)),
        ("zero points", {"weight_shape": torch.Tensor.int}, (13, 258)),
        ("compressed int4", {"weight_g_idx": lambda _: torch.arange(64) // 32}, (8, 64)),
        ("compressed int4", {"weight_g_idx": lambda _: torch.full([64], -1)}, (8, 64)),
        ("compressed int4", {"weight_zero_point": lambda _: torch.zeros(8, 2).char()}, (8, 64)),
    ],
)
def test_variants_that_change_no_number(tmp_path, layout, changes, shape):
    folder, numbers = folder_of(tmp_path, layout, changes, shape)
    loaded = fg.load_checkpoint(folder)
    assert list(loaded) == [WEIGHT]
    assert torch.equal(numbers_of(loaded[WEIGHT]), numbers)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_tensor_of_a_weight_may_be_missing_or_misshapen(tmp_path, layout):
    for last in LAYOUTS[layout][2]((8, 32))[0]:
        doubled = {last: lambda old: old.expand(2, *old.shape)}
        for changes in [doubled] if last == "g_idx" else [doubled, {last: None}]:
            found = failure(folder_of(tmp_path, layout, changes)[0])
            assert found.startswith(f'{tmp_path}/model.safetensors: tensor "{UP}.'), found


def ones(_):
    return torch.ones(256)


@pytest.mark.parametrize(
    ("layout", "last", "change", "message"),
    [
        ("gptq", "g_idx", lambda old: old.flip(0), "reordered activations"),
        ("channel", "weight_g_idx", lambda _: torch.arange(256) % 2, "reordered activations"),
        ("gptq", "qzeros", lambda old: old.repeat(1, 2), "expected shape [2, 3]"),
        ("gptq", "qweight", torch.Tensor.long, "expected I32, got I64"),
        ("gptq", "weight", ones, "stand for"),
        ("awq", "scales", lambda old: old / 0, "NaN or an infinity"),
        ("awq", "scales", lambda old: old[:1, :1], "a scale for each group"),
        ("awq", "act.scales", ones, "belongs to no quantized weight"),
        ("channel", "weight_scale", lambda old: old.float() * 1.0001, "would round these"),
        ("channel", "weight_scale", lambda old: old.repeat(1, 16), "groups of 16"),
        ("gpt-oss", "weight_scales", lambda old: old | 255, "NaN or an infinity"),
        ("float scales", "scale", lambda old: old * 1.5, "expected powers of two"),
        ("modelopt", "weight_scale", lambda old: (old.float() / 0).to(old.dtype), "NaN"),
        ("modelopt", "pre_quant_scale", ones, "cannot be read"),
        ("modelopt", "weight_global_scale", ones, "belongs to no quantized weight"),
        ("compressed nvfp4", "weight_global_scale", torch.zeros_like, "too small to divide by"),
        ("compressed mxfp4", "weight_zero_point", ones, "belongs to no quantized weight"),
    ],
)
def test_a_tensor_that_would_give_other_numbers_is_named(tmp_path, layout, last, change, message):
    found = failure(folder_of(tmp_path, layout, {last: change})[0])
    assert f"{UP}.{last}" in found
    assert message in found


@pytest.mark.parametrize(
    ("layout", "fields", "message"),
    [
        ("gptq", {"bits": 8}, "bits 8"),
        ("gptq", {"bits": float("nan")}, "bits NaN"),
        ("gptq", {"dynamic": {"+:.*up_proj": {"bits": 3}}}, "bits 3"),
        ("gptq", {"desc_act": True}, "desc_act true"),
        ("gptq", {"group_size": 16}, "group_size 16"),
        ("gptq", {"checkpoint_format": "marlin"}, 'checkpoint_format "marlin"'),
        ("gptq", {"rotation": "hadamard"}, 'rotation "hadamard"'),
        ("awq", {"version": "gemv"}, 'version "gemv"'),
        ("channel", {"format": "marlin-24"}, 'format "marlin-24"'),
        ("channel", {"sparsity_config": {"format": "sparse-bitmask"}}, "sparsity_config"),
        ("channel", compressed("int", "int-quantized", num_bits=8), "num_bits 8"),
        ("channel", compressed("int", "pack-quantized", actorder="group"), 'actorder "group"'),
    ],
)
def test_a_variant_that_cannot_be_read_is_refused_by_name(tmp_path, layout, fields, message):
    assert f"unknown scheme, with {message}" in failure(folder_of(tmp_path, layout, **fields)[0])


@pytest.mark.parametrize("layout", ["gptq", "deepseek"])
def test_integers_stay_integers_where_nothing_says_what_they_are(tmp_path, layout):
    stored = in_layout(layout, UP, (8, 128))[0]
    if layout == "deepseek":
        stored[UP + ".scale"] = torch.ones(8, 4)
    assert sorted(fg.load_checkpoint(write(tmp_path, stored, {}))) == sorted(stored)


def test_random_shapes_are_read_or_refused(tmp_path):
    choices, outcomes = random.Random(0), set()

    def reshaped(old):
        shape = [choices.choice([0, 1, 1, 2, 3, 8]) for _ in range(choices.randrange(4))]
        return torch.ones(*shape, old.itemsize, dtype=torch.uint8).view(old.dtype).squeeze(-1)

    for layout in [*LAYOUTS] * 10:
        last = choices.choice(list(LAYOUTS[layout][2]((8, 32))[0]))
        folder, _ = folder_of(tmp_path, layout, {last: reshaped}, (8, 32))
        try:
            outcomes.add(numbers_of(fg.load_checkpoint(folder)[WEIGHT]).shape)
        except fg.CheckpointError:
            outcomes.add("refused")
    assert {(8, 32), "refused"} <= outcomes
