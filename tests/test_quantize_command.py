"""`ferrogemm quantize` in each format, as `load_checkpoint` and other tools read the result."""

import json
import os

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import ferrogemm as fg
from ferrogemm._models.precision import in_precision
from ferrogemm._models.saving import stored_form
from folders import convert, read, write
from four_bit import LAYOUTS, in_layout
from oracle import assert_same_bits
from peers import numbers, read_by_compressed_tensors

FORMATS = ["fp8", "mxfp8", "mxfp4", "nvfp4", "int4"]
UP, DOWN = "layers.0.mlp.up_proj.weight", "layers.0.mlp.down_proj.weight"
EXPERTS = "layers.0.mlp.experts"
SMALL = {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "pad_token_id": 0,
}
FIELDS = {
    "llama": {},
    "qwen3_moe": {"moe_intermediate_size": 128, "num_experts": 2, "num_experts_per_tok": 1},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 1},
    "llama4_text": {"num_local_experts": 2, "intermediate_size_mlp": 128},
}


def converted(tmp_path, tensors, format, *arguments, shards=1, **config):
    source = write(tmp_path / "in", tensors, config, shards)
    assert convert(source, tmp_path / "out", "--format", format, *arguments) == 0
    return tmp_path / "out"


def scheme(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def rounded(weight, format):
    return in_precision(weight, format) if format in FORMATS else fg.quantize(weight, format)


def assert_holds(folder, tensors):
    found = read(folder)
    assert sorted(found) == sorted(tensors)
    for name, tensor in tensors.items():
        assert_same_bits(found[name], tensor)


def stacks(is_transposed=False, hidden=128, width=256):
    shapes = {"gate_up_proj": (2, 2 * width, hidden), "down_proj": (2, hidden, width)}
    tensors = {f"{EXPERTS}.{name}": torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    return {name: t.mT.contiguous() if is_transposed else t for name, t in tensors.items()}


@pytest.mark.parametrize("format", [*FORMATS, "int4_g64_zp", "int4_zp"])
def test_the_command_rounds_and_stores_as_saving_a_model_does(tmp_path, format):
    dtype = torch.float16 if format == "int4" else torch.bfloat16
    wide = {UP: torch.randn(132, 256).to(dtype), DOWN: torch.randn(20, 192).to(dtype)}
    head = {"lm_head.weight": torch.randn(8, 256)}
    out = converted(tmp_path, {**wide, **head}, format, shards=2)
    weights = {name: rounded(weight, format) for name, weight in wide.items()}
    tensors, config = stored_form(weights, ["lm_head"])
    assert_holds(out, {**tensors, **head})
    assert scheme(out) == config
    # Its own format again is a change of nothing.
    assert convert(out, tmp_path / "again", "--format", format) == 0
    assert_holds(tmp_path / "again", read(out))


@pytest.mark.parametrize(
    ("kind", "format"),
    [(kind, format) for kind in ("llama", "qwen3_moe") for format in FORMATS]
    + [("gpt_oss", "mxfp4"), ("llama4_text", "fp8"), ("llama4_text", "nvfp4")],
)
def test_other_tools_read_the_same_numbers(tmp_path, monkeypatch, capfd, kind, format):
    # With a GPU, transformers would fetch kernels from the Hub.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    config = AutoConfig.for_model(kind, **SMALL, **FIELDS[kind])
    original = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    out = converted(tmp_path, original.state_dict(), format, **config.to_dict())
    ours = {name: numbers(weight) for name, weight in fg.load_checkpoint(out).items()}
    needs_patch = "can misread these experts" in capfd.readouterr().out
    assert needs_patch == ((kind, format) == ("qwen3_moe", "nvfp4"))
    if needs_patch:
        ours = {name: weight for name, weight in ours.items() if "_proj." in name}
        tensors = {name: tensor for name, tensor in read(out).items() if "_proj." in name}
        theirs = read_by_compressed_tensors(tensors, scheme(out), ours)
    else:
        model, notes = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
        assert not any(notes.values()), notes
        # compressed-tensors unpacks weights in the first pass.
        model(torch.tensor([[1, 2]]))
        theirs = {name: stored_by(model, name).float() for name in ours}
    torch.testing.assert_close(theirs, ours, rtol=2**-6, atol=0)
    for name, weight in ours.items():
        assert (weight - stored_by(original, name)).norm() <= 0.15 * weight.norm()


def stored_by(model, name):
    """The part of a model's parameters that a file has under this name, as [N, K]."""
    state, kind = model.state_dict(), model.config.model_type
    if name in state:
        return state[name].mT if name.endswith("_proj") and kind == "gpt_oss" else state[name]
    module, expert, layer, _ = name.rsplit(".", 3)
    matrix = state[f"{module}.{layer if layer == 'down_proj' else 'gate_up_proj'}"][int(expert)]
    matrix = matrix.T if kind == "llama4_text" else matrix
    return matrix if layer == "down_proj" else matrix.chunk(2)[layer == "up_proj"]


def test_gpt_oss_is_split_with_its_biases_from_wide_and_from_mxfp4_stacks(tmp_path, capfd):
    biases = {"gate_up_proj_bias": torch.randn(2, 192), "down_proj_bias": torch.randn(2, 64)}
    tensors = stacks(True, 64, 96) | {f"{EXPERTS}.{name}": bias for name, bias in biases.items()}
    packed = converted(tmp_path, tensors, "mxfp4", model_type="gpt_oss")
    assert scheme(packed)["quant_method"] == "mxfp4"
    in_mxfp4 = {name: numbers(weight) for name, weight in fg.load_checkpoint(packed).items()}
    wide = {name: tensor.mT if tensor.ndim == 3 else tensor for name, tensor in tensors.items()}
    for source, held in [(tmp_path / "in", wide), (packed, in_mxfp4)]:
        out = tmp_path / f"{source.name}-split"
        assert convert(source, out, "--format", "mxfp8") == 0
        report, found = capfd.readouterr().out, fg.load_checkpoint(out)
        assert ("rounded a second time" in report) == (source == packed)
        assert "can misread these experts" in report
        assert len(found) == 12
        for layer, stack, rows in [
            ("gate_proj", "gate_up_proj", slice(0, None, 2)),
            ("up_proj", "gate_up_proj", slice(1, None, 2)),
            ("down_proj", "down_proj", slice(None)),
        ]:
            expected = rounded(held[f"{EXPERTS}.{stack}"][1, rows], "mxfp8")
            assert torch.equal(numbers(found[f"{EXPERTS}.1.{layer}.weight"]), numbers(expected))
            assert torch.equal(found[f"{EXPERTS}.1.{layer}.bias"], biases[stack + "_bias"][1, rows])
    assert convert(packed, tmp_path / "same", "--format", "mxfp4") == 0
    assert_holds(tmp_path / "same", read(packed))
    assert convert(packed, tmp_path / "fp8") == 1
    assert "it is mxfp4 already, and cannot be converted" in capfd.readouterr().err


@pytest.mark.parametrize("is_transposed", [False, True])
def test_fp8_stacks_stay_stacks_until_another_format_splits_them(tmp_path, is_transposed):
    tensors = stacks(is_transposed, 160, 96)
    fp8 = fg.load_checkpoint(converted(tmp_path, tensors, "fp8", model_type="qwen3_vl_moe"))
    for name, stack in tensors.items():
        assert torch.equal(numbers(fp8[name]), numbers(fg.quantize(stack, "block")))
    assert convert(tmp_path / "out", tmp_path / "split", "--format", "mxfp4") == 0
    fused = numbers(fp8[f"{EXPERTS}.gate_up_proj"])[1]
    expected = rounded((fused.T if is_transposed else fused)[96:], "mxfp4")
    found = fg.load_checkpoint(tmp_path / "split")[f"{EXPERTS}.1.up_proj.weight"]
    assert torch.equal(numbers(found), numbers(expected))


@pytest.mark.parametrize("width", [128, 96])
def test_by_default_stacks_are_split_only_into_whole_blocks(tmp_path, capfd, width):
    tensors = {UP: torch.randn(8, 32), **stacks(width=width)}
    converted(tmp_path, tensors, "fp8", model_type="qwen3_moe")
    assert ("can misread these experts" in capfd.readouterr().out) == (width == 96)
    assert convert(tmp_path / "in", tmp_path / "default") == 0
    assert (f"{EXPERTS}.down_proj" in read(tmp_path / "default")) == (width == 96)


def test_by_default_granite_lists_its_experts_by_one_word(tmp_path):
    names = [f"layers.0.block_sparse_moe.{side}_linear.weight" for side in ("input", "output")]
    source = write(
        tmp_path / "in", {UP: torch.randn(8, 32), **dict(zip(names, stacks().values()))}, {}
    )
    assert convert(source, tmp_path / "out") == 0
    listed = scheme(tmp_path / "out")["modules_to_not_convert"]
    assert [name for name in listed if "experts" in name] == ["experts"]


def test_a_layer_of_several_pieces_has_one_tensor_scale(tmp_path):
    weight = torch.randn(130, 32768).bfloat16()
    weight[-1, -1] = 100
    out = converted(tmp_path, {UP: weight}, "nvfp4")
    assert_holds(out, stored_form({UP: rounded(weight, "nvfp4")}, [])[0])


def test_fused_projections_share_their_tensor_scale(tmp_path):
    names = [f"attn.{name}_proj.weight" for name in "qkvo"]
    tensors = {name: torch.randn(8, 32) * 3**index for index, name in enumerate(names)}
    out = converted(tmp_path, tensors | stacks(), "nvfp4", shards=3)
    found = {name: weight.tensor_scale.item() for name, weight in fg.load_checkpoint(out).items()}
    assert found[names[0]] == found[names[1]] == found[names[2]] != found[names[3]]
    assert found[names[0]] == pytest.approx(tensors[names[2]].abs().max().item() / 2688)
    assert found[f"{EXPERTS}.1.gate_proj.weight"] == found[f"{EXPERTS}.1.up_proj.weight"]


@pytest.mark.parametrize(
    ("others", "arguments", "line"),
    [
        ({DOWN: torch.ones(8, 40)}, [], "no layout fits layers.0.mlp.down_proj"),
        (stacks(width=40), [], f"no layout fits {EXPERTS}"),
        (stacks() | {f"{EXPERTS}.down_proj_bias": torch.ones(2, 128)}, [], "unknown layout"),
        (stacks() | {f"{EXPERTS}.down_proj": torch.ones(2, 128, 64)}, [], "unknown layout"),
        (stacks(), ["--skip", "down_proj"], "1 unchanged: skipped"),
        ({"h.c_attn.weight": torch.ones(32, 96)}, [], "unchanged: Conv1D"),
        ({"linear_attn.in_proj_a.weight": torch.ones(8, 32)}, [], "gate of a recurrence"),
    ],
)
def test_what_stays_wide_is_reported(tmp_path, capfd, others, arguments, line):
    out = converted(tmp_path, {UP: torch.randn(8, 32), **others}, "mxfp4", *arguments)
    assert line in capfd.readouterr().out
    found = read(out)
    assert set(found) - set(others) == {UP + "_packed", UP + "_scale"}
    for name, tensor in others.items():
        assert_same_bits(found[name], tensor)


def test_the_skip_list_of_a_source_is_matched_or_refused(tmp_path, capfd):
    modules = ["a.b.c", "a.bb.c", "d.e", "d.ee", "f.g", "x.f.g", "h.0.i", "h.0.j"]
    tensors = {f"{module}.weight": torch.ones(1, 32) for module in modules}

    def config(*listed):
        return {"quantization_config": {"quant_method": "fp8", "ignore": listed}}

    out = converted(tmp_path, tensors, "mxfp4", **config("b.c", "d.e.", "re:f", "h.*.i"))
    assert [m for m in modules if f"{m}.weight" in read(out)] == ["a.b.c", "d.e", "f.g", "h.0.i"]
    for listed, message in [
        (["b*", "re:(c"], '"re:(c" (unclosed group)'),
        (["b*"] * 20_001, "more than 20000 patterns"),
    ]:
        assert convert(write(tmp_path / "in", tensors, config(*listed)), tmp_path / "no") == 1
        assert message in capfd.readouterr().err


def test_a_quantized_source_is_rounded_again_or_refused(tmp_path, capfd):
    expert = f"{EXPERTS}.0.w1.weight"
    weights = {UP: rounded(torch.randn(8, 40), "fp8"), expert: rounded(torch.randn(8, 64), "mxfp4")}
    tensors, config = stored_form(weights, [])
    out = converted(tmp_path, tensors, "fp8", quantization_config=config, expert_dtype="fp4")
    assert "1 had another format" in capfd.readouterr().out
    assert "expert_dtype" not in (out / "config.json").read_text()
    expected = {**weights, expert: rounded(numbers(weights[expert]), "fp8")}
    assert_holds(out, stored_form(expected, [])[0])
    for arguments, message in [
        (["--format", "nvfp4"], f'"{UP}": it is FP8 already, and cannot be converted: K does'),
        (["--skip", "w1"], "it is mxfp4 already, so it cannot be skipped"),
    ]:
        assert convert(tmp_path / "in", tmp_path / "refused", *arguments) == 1
        assert message in capfd.readouterr().err
    assert convert(tmp_path / "in", tmp_path / "refused", "--format", "token") == 2


def test_files_with_the_old_scheme_are_not_copied(tmp_path, capfd):
    own = LAYOUTS["gptq"][0]
    source = write(
        tmp_path / "in", in_layout("gptq", "up", (8, 128))[0], {"quantization_config": own}
    )
    for name in ("quantize", "quant", "quantization", "hf_quant"):
        (source / f"{name}_config.json").write_text(json.dumps(own))
    assert convert(source, tmp_path / "out", "--format", "int4") == 0
    assert sorted(os.listdir(tmp_path / "out")) == ["config.json", "model.safetensors"]
    assert capfd.readouterr().out.count("_config.json was not copied") == 4


def test_tiny_weights_keep_the_precision_of_fp8(tmp_path):
    sizes = torch.tensor([1, 1e-10, 1e-30, 0]).repeat_interleave(128)
    weight = torch.randn(130, 512) * sizes
    values, scales = fg.load_checkpoint(converted(tmp_path, {UP: weight}, "fp8"))[UP]
    errors = (numbers((values, scales)) - weight)[:, :384] / sizes[:384]
    assert errors.unflatten(1, (3, 128)).std((0, 2)).max() < 0.03
    assert torch.equal(scales[:, ::3], fg.quantize(weight, "block").scales[:, ::3])


@pytest.mark.parametrize(
    ("format", "number", "message"),
    [
        ("int4_f16", 1e6, "too large for int4_f16"),
        ("int4", -3.39e38, "too large for int4"),
        ("mxfp8", 3.39e38, "too large for mxfp8"),
        ("nvfp4", torch.inf, "a NaN or an infinity"),
        ("mxfp4", torch.nan, "a NaN or an infinity"),
    ],
)
def test_a_number_that_the_format_would_lose_is_refused(tmp_path, capfd, format, number, message):
    weight = torch.randn(8, 32)
    weight[3, 5] = number
    source = write(tmp_path / "in", {UP: weight}, {})
    assert convert(source, tmp_path / "out", "--format", format) == 1
    assert message in capfd.readouterr().err


def test_a_tensor_scale_of_zero_is_not_stored_as_infinity(tmp_path, capfd):
    values, scales, _ = fg.quantize(torch.randn(8, 32), "nvfp4")
    tensors = {UP: values, UP + "_scale": scales, UP + "_scale_2": torch.tensor(0.0)}
    assert convert(write(tmp_path / "in", tensors, {}), tmp_path / "out", "--format", "nvfp4") == 1
    assert f'"{UP}": its tensor scale has no reciprocal' in capfd.readouterr().err


def test_no_file_is_written_that_could_not_be_opened(tmp_path, capfd):
    shapes = {"gate_up_proj": (42_000, 2, 1), "down_proj": (42_000, 1, 1)}
    for tensors, message in [
        ({f"{EXPERTS}.{name}": torch.ones(shapes[name]) for name in shapes}, "smaller shards"),
        ({"w" * 1010 + ".weight": torch.ones(1, 1)}, "more than 1024 bytes"),
    ]:
        source = write(tmp_path / "in", tensors, {"model_type": "qwen3_moe"})
        assert convert(source, tmp_path / "out", "--format", "fp8") == 1
        assert message in capfd.readouterr().err
    assert os.listdir(tmp_path) == ["in"]


def test_the_working_folder_stays_and_names_are_escaped(tmp_path, monkeypatch, capfd):
    source = write(tmp_path / "in", {UP: torch.randn(8, 32)}, {})
    (source / "\x1b[2J.bin").touch()
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    assert convert(source, ".") == 0
    assert sorted(os.listdir()) == ["config.json", "model.safetensors"]
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]
    assert convert(source, "../\x1b[1m") == 0
    report = capfd.readouterr().out
    assert "\x1b" not in report
    assert "[2J.bin was not copied" in report


def test_a_hub_name_goes_through_the_client(tmp_path, monkeypatch, capfd):
    model, commit = tmp_path / "cache/models--owner--tiny", "0" * 40
    (model / "snapshots").mkdir(parents=True)
    (model / "refs").mkdir()
    (model / "refs/main").write_text(commit)
    write(model / "snapshots" / commit, {UP: torch.randn(8, 32)}, {})
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)
    assert convert("owner/tiny", "out") == 0
    assert list(fg.load_checkpoint("out")) == [UP]
    for name, message in [
        ("owner/tyni", "owner/tyni: no such folder. As a name on the Hugging Face Hub, it could"),
        ("./owner/tiny", "No such file"),
    ]:
        assert convert(name, "other") == 1
        assert message in capfd.readouterr().err
    (tmp_path / "shadow").mkdir()
    (tmp_path / "shadow/huggingface_hub.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "shadow"))
    assert convert("owner/tiny", "other") == 1
    assert "pip install huggingface_hub" in capfd.readouterr().err
