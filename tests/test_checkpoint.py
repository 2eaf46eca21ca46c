"""`load_checkpoint` and `ferrogemm quantize`."""

import fcntl
import json
import math
import os
import random

import pytest
import torch

import ferrogemm as fg
from folders import DIALECTS, FP8, convert, failure, in_dialect, read, write
from oracle import BLOCK, assert_same_bits, exact, quantized, relative_error

UP, DOWN = "model.layers.0.mlp.up_proj.weight", "model.layers.0.mlp.down_proj.weight"
SCALES = UP + "_scale_inv"
KEPT = {
    "model.embed_tokens.weight": (9, 8),
    "model.layers.1.mlp.gate.weight": (4, 8),
    "model.layers.1.mlp.experts.down_proj": (2, 8, 8),
    "model.layers.0.mlp.up_proj.bias": (8,),
    "model.norm.weight": (8,),
    "lm_head.weight": (9, 8),
}


def model():
    shapes = {UP: (576, 160), DOWN: (40, 264), **KEPT}
    tensors = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    return {
        **tensors,
        "steps": torch.tensor(7),
        "model.input_scale": torch.ones(2),
        "nothing": torch.ones(0, 3),
        "mask": torch.ones(3) > 0,
    }


def fp8_folder(path, dialect="standard", shards=1, change=lambda tensors: None, **fields):
    stored, numbers = in_dialect(dialect, model(), lambda name: name in (UP, DOWN))
    change(stored)
    config = {"quantization_config": {**DIALECTS[dialect][0], **fields}}
    return write(path, stored, config, shards), numbers


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_loads_exactly_and_converts(tmp_path, dialect):
    folder, numbers = fp8_folder(tmp_path / "in", dialect, shards=3)
    loaded = fg.load_checkpoint(folder)
    assert sorted(loaded) == sorted(numbers)
    assert convert(folder, tmp_path / "out") == 0
    converted, x = read(tmp_path / "out"), torch.randn(3, 576)
    is_lossless = DIALECTS[dialect][1][0] >= 128
    for name, expected in numbers.items():
        if name not in (UP, DOWN):
            assert_same_bits(loaded[name], expected)
            assert_same_bits(converted[name], expected)
            continue
        assert_same_bits(fg.dequantize(loaded[name], out_dtype=torch.float32), expected)
        rows = x[:, : expected.shape[1]]
        assert relative_error(fg.linear(rows, loaded[name]), exact(rows) @ exact(expected).T) < 0.04
        pair = converted[name], converted[name + "_scale_inv"]
        assert torch.equal(
            exact(pair), exact(expected if is_lossless else quantized(expected, BLOCK))
        )


@pytest.mark.parametrize("shape", [(2, 2, 3), (2,), ()])
def test_stacks_of_experts_load(tmp_path, shape):
    values, scales = fg.quantize(torch.randn(2, 130, 300), "block").values, torch.rand(shape)
    tensors = {"mlp.experts.up": values, "mlp.experts.up_scale_inv": scales}
    loaded = fg.load_checkpoint(write(tmp_path, tensors, {}) / "model.safetensors")
    expected = scales.view(*shape, *[1] * (3 - len(shape))).expand(2, 2, 3)
    assert torch.equal(loaded["mlp.experts.up"].scales, expected)


def test_one_row_of_blocks_may_be_flat(tmp_path):
    values, scales = fg.quantize(torch.randn(40, 300), "block")
    folder = write(tmp_path, {UP: values, SCALES: scales.flatten()}, {})
    assert torch.equal(fg.load_checkpoint(folder)[UP].scales, scales)


@pytest.mark.parametrize("shards", [1, 3])
def test_conversion_writes_the_standard_layout(tmp_path, capfd, shards):
    tensors, out = model(), tmp_path / "new folder" / "out"
    config = {"name": 'é😀 "NaN" Infinity', "limit": [-math.inf, math.inf], "theta": 0.1 + 0.2}
    source = write(tmp_path / "in", tensors, config, shards)
    (source / "templates").mkdir()
    for name in ("tokenizer.json", "templates/chat.jinja", "pytorch_model.bin", ".gitattributes"):
        (source / name).write_text(name)
    assert convert(source, out) == 0

    expected = dict(tensors)
    for name in (UP, DOWN):
        expected[name], expected[name + "_scale_inv"] = quantized(tensors[name], BLOCK)
    found = read(out)
    assert sorted(found) == sorted(expected)
    for name, tensor in expected.items():
        assert_same_bits(found[name], tensor)
    assert sorted(fg.load_checkpoint(out)) == sorted(tensors)

    written = json.loads((out / "config.json").read_text("ascii"))
    scheme = written.pop("quantization_config")
    assert written == config
    assert FP8.items() <= scheme.items()
    skipped = {"lm_head", "model.layers.1.mlp.gate", "model.layers.1.mlp.experts"}
    assert skipped <= set(scheme["modules_to_not_convert"])
    others = {path.name for path in out.rglob("*") if not path.name.startswith("model")}
    assert others == {"config.json", "tokenizer.json", "templates", "chat.jinja"}
    assert os.listdir(out.parent) == ["out"]
    report = capfd.readouterr().out
    assert "2 in block FP8" in report
    assert "note: pytorch_model.bin was not copied" in report
    assert report.count("not copied") == 1


def test_a_tensor_larger_than_a_piece(tmp_path):
    weight = torch.randn(130, 32772).half()
    assert convert(write(tmp_path / "in", {UP: weight}, {}), tmp_path / "out") == 0
    for found, expected in zip(fg.load_checkpoint(tmp_path / "out")[UP], quantized(weight, BLOCK)):
        assert_same_bits(found, expected)


@pytest.mark.parametrize(
    ("arguments", "fields"),
    [
        (["--skip", "down_proj"], {}),
        (["--skip", "layers.?.*.down*"], {}),
        ([], {"modules_to_not_convert": ["model.layers.0.mlp.down_proj"]}),
        ([], {"ignored_layers": ["mlp.down_proj"]}),
        ([], {"ignore": ["re:.*down_proj$"]}),
    ],
)
def test_skipped_layers_stay_unquantized(tmp_path, arguments, fields):
    source = write(tmp_path / "in", model(), {"quantization_config": {**FP8, **fields}})
    assert convert(source, tmp_path / "out", *arguments) == 0
    assert [name for name in read(tmp_path / "out") if name.endswith("_inv")] == [SCALES]
    assert DOWN.removesuffix(".weight") in (tmp_path / "out/config.json").read_text()


def test_layers_that_transformers_would_skip_together_stay_unquantized(tmp_path):
    names = ["h.0.fc1", "h.0.fc10", "h.0.experts.0.up", "h.0.experts.1.up", "h.1.experts.0.up"]
    source = write(tmp_path / "in", {f"{name}.weight": torch.ones(2, 2) for name in names}, {})
    assert convert(source, tmp_path / "out", "--skip", "fc1", "--skip", "0.experts.1") == 0
    scaled = [name for name in read(tmp_path / "out") if name.endswith("_inv")]
    assert scaled == ["h.1.experts.0.up.weight_scale_inv"]


def test_layers_without_an_fp8_form_in_transformers_stay_unquantized(tmp_path):
    names = ["0.DenseReluDense.wi", "0.DenseReluDense.wo", "0.attn.out_proj", "1.attn.out_proj"]
    tensors = {f"{name}.weight": torch.ones(2, 2) for name in names}
    tensors["0.attn.in_proj_weight"] = torch.ones(6, 2)
    assert convert(write(tmp_path / "in", tensors, {}), tmp_path / "out") == 0
    scaled = {name for name in read(tmp_path / "out") if name.endswith("_inv")}
    assert scaled == {f"{name}.weight_scale_inv" for name in (names[0], names[3])}


def test_a_failed_conversion_leaves_nothing(tmp_path, capfd):
    tensors, out = model(), tmp_path / "out"
    source = write(tmp_path / "in", tensors, {}, shards=3)
    tensors[UP][-1, -1] = torch.nan
    spoilt = write(tmp_path / "spoilt", tensors, {}, shards=3)
    for arguments, message in [
        ([spoilt, out], f'.safetensors: tensor "{UP}": it holds a NaN'),
        ([source, out, "--skip", "proj"], '"proj" matches no layer'),
        ([source, out, "--skip", "*"], "no weight is left"),
        ([source, source], "Name a new or empty folder"),
        ([tmp_path, out], "no .safetensors file"),
        ([tmp_path / "absent", out], "absent: No such file"),
    ]:
        assert convert(*arguments) == 1
        assert message in capfd.readouterr().err
        assert sorted(os.listdir(tmp_path)) == ["in", "spoilt"]
    assert sorted(fg.load_checkpoint(source)) == sorted(tensors)


def test_the_remains_of_a_killed_conversion_are_replaced_but_a_live_one_is_not(tmp_path, capfd):
    source, remains = write(tmp_path / "in", model(), {}), tmp_path / ".out.partial"
    write(remains, model(), {}, shards=2)
    (tmp_path / "out").mkdir()
    holder = os.open(remains, os.O_RDONLY)
    fcntl.flock(holder, fcntl.LOCK_EX)
    assert convert(source, tmp_path / "out") == 1
    assert "another conversion" in capfd.readouterr().err
    assert (remains / "part0.safetensors").exists()
    os.close(holder)
    assert convert(source, tmp_path / "out") == 0
    assert sorted(os.listdir(tmp_path / "out")) == ["config.json", "model.safetensors"]
    assert not remains.exists()


@pytest.mark.parametrize(
    ("change", "tensor", "message"),
    [
        (lambda t: t.pop(SCALES), UP, "its scales are missing"),
        (lambda t: t.update({SCALES: torch.ones(4, 2)}), SCALES, "expected shape [5, 2]"),
        (lambda t: t.update({SCALES: t[SCALES].int()}), SCALES, "got I32"),
        (lambda t: t.update({SCALES: t[SCALES] / 0}), SCALES, "NaN or an infinity"),
        (lambda t: t.update({UP + "_scale": torch.ones(1)}), UP, "could be its scales"),
        (lambda t: t.update({UP: t[UP].float()}), SCALES, "there is no FP8"),
        (lambda t: t.update({UP: t[UP].flatten()}), UP, "expected a matrix"),
    ],
)
def test_a_bad_tensor_is_named_with_its_file(tmp_path, change, tensor, message):
    found = failure(fp8_folder(tmp_path, change=change)[0])
    assert found.startswith(f'{tmp_path}/model.safetensors: tensor "{tensor}": ')
    assert message in found


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"quant_method": "hqq"}, 'unknown scheme, with quant_method "hqq"'),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"activation_scheme": "smooth"}, "smooth"),
        ({"weight_block_size": [128, 0]}, "expected two sizes"),
        ({"ignore": "lm_head"}, "expected a list"),
    ],
)
def test_an_unknown_scheme_is_named_with_a_tensor(tmp_path, fields, message):
    found = failure(fp8_folder(tmp_path, **fields)[0])
    assert found.startswith(f'{tmp_path}/config.json: tensor "{UP}": ')
    assert message in found


def test_a_bad_index_is_named_with_a_tensor(tmp_path):
    path = fp8_folder(tmp_path, shards=2)[0] / "model.safetensors.index.json"
    homes = json.loads(path.read_text())["weight_map"]
    for home, message in [
        ("part9.safetensors", "is missing"),
        ("../part0.safetensors", "a file in this folder"),
        (homes[SCALES], "it is absent"),
    ]:
        path.write_text(json.dumps({"weight_map": {**homes, UP: home}}))
        assert f'tensor "{UP}"' in failure(tmp_path)
        assert message in failure(tmp_path)


def test_files_that_are_cut_short_or_are_something_else(tmp_path):
    stored = in_dialect("standard", {UP: torch.randn(8, 8)}, bool)[0]
    path = write(tmp_path, stored, {}) / "model.safetensors"
    whole, opened = path.read_bytes(), fg.load_checkpoint(tmp_path)

    def framed(header):
        return len(header).to_bytes(8, "little") + header

    huge = {"w": {"dtype": "F32", "shape": [0, 2**40, 2**40], "data_offsets": [0, 0]}}
    for data, message in [
        (whole + b"\0", "1 bytes follow"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\x03\x04" * 9, "not a safetensors file"),
        (framed(b"[" * 100_000), "recursion limit"),
        (framed(json.dumps(huge).encode()), "too large"),
        (whole[:20], "truncated"),
        (b"", "truncated"),
        (whole[:-1], f'tensor "{UP}": the file is truncated'),
    ]:
        path.write_bytes(data)
        assert failure(tmp_path).startswith(f"{path}: ")
        assert message in failure(tmp_path)
    with pytest.raises(fg.CheckpointError, match="truncated while it was open"):
        opened[UP]


def test_random_damage_to_a_header_never_crashes(tmp_path):
    stored = in_dialect("standard", {UP: torch.randn(8, 8)}, bool)[0]
    path = write(tmp_path, stored, {}) / "model.safetensors"
    whole, choices, refusals = path.read_bytes(), random.Random(0), 0
    for _ in range(300):
        data = bytearray(whole)
        data[choices.randrange(len(data) - 68)] = choices.choice(b'0189-,"\\[]NI \xff')
        path.write_bytes(data)
        try:
            assert len(dict(fg.load_checkpoint(tmp_path))) == 1
        except fg.CheckpointError:
            refusals += 1
    assert refusals > 200
