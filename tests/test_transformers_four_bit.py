"""Published layouts in patched transformers, against the same numbers in a plain model."""

import json

import pytest
import torch
import transformers

import ferrogemm as fg
from folders import DIALECTS, FP8, convert, in_dialect, read, write
from four_bit import LAYOUTS, gpt_oss, in_layout
from tiny_models import IDS, TOLERANCE, converted, difference, load, tiny

pytestmark = pytest.mark.filterwarnings("ignore:transformers can misread")

# Only activations are rounded, to BF16.
CLOSE = 0.02


def in_four_bits(original, path, layout, is_chosen, tensors=None):
    """The tensors to store, their config, and a folder with the numbers that they stand for."""
    original.save_pretrained(path / "wide")
    stored = tensors or read(path / "wide")
    numbers, config = dict(stored), original.config.to_dict()
    for name in [name for name in stored if name.endswith(".weight") and is_chosen(name)]:
        parts, numbers[name] = in_layout(layout, name[: -len(".weight")], stored.pop(name).shape)
        stored.update(parts)
    plain = write(path / "plain", numbers, config)
    return stored, {**config, "quantization_config": LAYOUTS[layout][0]}, plain


def is_projection(name):
    return name.endswith(("_proj.weight", ".w1.weight", ".w2.weight", ".w3.weight"))


def assert_is_small(model, folder):
    held = sum(tensor.nbytes for tensor in [*model.parameters(), *model.buffers()])
    assert held <= 1.15 * sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def assert_survives_saving(model, folder):
    model.save_pretrained(folder)
    assert difference(load(folder).to(model.device), model) == 0


@pytest.mark.parametrize(
    "layout",
    ["modelopt", "compressed mxfp4", "compressed nvfp4", "compressed int4", "gptq", "awq"],
)
def test_dense_layers_and_experts(tmp_path, native_calls, device, layout):
    original = tiny(num_hidden_layers=2, mlp_only_layers=[0])
    stored, config, plain = in_four_bits(original, tmp_path, layout, is_projection)
    model = load(write(tmp_path / "four", stored, config)).to(device)
    assert difference(model, load(plain)) < CLOSE
    # NVFP4's gates and ups have different tensor scales here.
    is_apart = LAYOUTS[layout][1] == "nvfp4"
    assert native_calls == {"linear": 11, **({"grouped_gemm": 3} if is_apart else {"moe": 1})}
    assert_is_small(model, tmp_path / "four")
    assert_survives_saving(model, tmp_path / "saved")


def test_nvfp4_experts_that_share_a_scale_take_one_call(tmp_path, native_calls):
    stored, config, _ = in_four_bits(tiny(), tmp_path, "modelopt", is_projection)
    for name in [name for name in stored if name.endswith("up_proj.weight_scale_2")]:
        stored[name] = stored[name.replace("up_proj", "gate_proj")].clone()
    folder = write(tmp_path / "four", stored, config)
    widened = load(folder, quantization_config=transformers.FineGrainedFP8Config(dequantize=True))
    assert difference(load(folder), widened) < CLOSE
    assert native_calls == {"linear": 4, "moe": 1}


@pytest.mark.parametrize("width", [128, 96])
def test_gpt_oss(tmp_path, native_calls, device, width):
    original = tiny("gpt_oss", width)
    stored = dict(original.state_dict())
    numbers, config = dict(stored), original.config.to_dict()
    for name in [name for name in stored if name.endswith("_proj")]:
        parts, stack = gpt_oss(stored.pop(name).mT.shape)
        stored |= {name + key.removeprefix("weight"): part for key, part in parts.items()}
        numbers[name] = stack.mT.contiguous()
    scheme = {"quant_method": "mxfp4"}
    folder = write(tmp_path / "four", stored, {**config, "quantization_config": scheme})
    model, plain = load(folder).to(device), load(write(tmp_path / "plain", numbers, config))
    assert difference(model, plain) < CLOSE
    assert native_calls == {"moe": 1}
    assert_is_small(model, folder)
    assert_survives_saving(model, tmp_path / "saved")
    assert read(tmp_path / "saved").keys() == stored.keys()
    widened = load(folder, quantization_config=transformers.FineGrainedFP8Config(dequantize=True))
    assert difference(widened, plain) == 0


def test_deepseek_v4(tmp_path, native_calls, device):
    original = tiny("deepseek_v4")
    fp8, plain = converted(original, tmp_path / "fp8")
    stored, config, plain = in_four_bits(
        original, tmp_path, "deepseek", lambda name: ".experts." in name, read(plain)
    )
    for name, tensor in read(fp8).items():
        if ".experts." not in name:
            stored[name.replace(".weight_scale_inv", ".scale")] = tensor
    folder = write(tmp_path / "four", stored, {**config, "expert_dtype": "fp4"})
    model = load(folder).to(device)
    assert difference(model, load(plain)) < TOLERANCE
    assert native_calls["moe"] == 1
    assert difference(load(folder, dtype=torch.bfloat16).to(device), load(plain)) < TOLERANCE
    assert_is_small(model, folder)
    assert_survives_saving(model, tmp_path / "saved")
    assert fg.load_checkpoint(tmp_path / "saved").keys() == fg.load_checkpoint(folder).keys()


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        *[("qwen3_moe", format) for format in ["mxfp8", "mxfp4", "nvfp4", "int4_g32_zp"]],
        *[(kind, format) for kind in ["granitemoe", "llama4_text"] for format in ["fp8", "int4"]],
        *[("gpt_oss", format) for format in ["mxfp4", "nvfp4"]],
    ],
)
def test_what_the_command_writes(tmp_path, native_calls, kind, format):
    original = tiny(kind)
    original.save_pretrained(tmp_path / "wide", save_original_format=kind != "qwen3_moe")
    assert convert(tmp_path / "wide", tmp_path / "small", "--format", format) == 0
    widen = transformers.FineGrainedFP8Config(dequantize=True)
    model, widened = load(tmp_path / "small"), load(tmp_path / "small", quantization_config=widen)
    assert difference(model, widened) < (TOLERANCE if "8" in format else CLOSE)
    assert native_calls["moe"] == 1
    for found, expected in zip(widened.parameters(), original.parameters()):
        assert (found - expected).norm() <= 0.13 * expected.norm()


@pytest.mark.parametrize("kind", ["llama4_text", "gpt_oss"])
@pytest.mark.parametrize("is_quantized", [True, False])
def test_stacks_that_are_stored_one_by_one(tmp_path, native_calls, kind, is_quantized):
    original = tiny(kind, 160)
    tensors = dict(original.state_dict())
    for name in [name for name in tensors if ".experts." in name]:
        path, _, stack = name.rpartition(".")
        end = "bias" if stack.endswith("_bias") else "weight"
        for expert, whole in enumerate(tensors.pop(name)):
            whole = whole.t()
            halves = (whole[::2], whole[1::2]) if kind == "gpt_oss" else whole.chunk(2)
            pieces = {"down": whole} if "down" in stack else dict(zip(["gate", "up"], halves))
            for piece, tensor in pieces.items():
                tensors[f"{path}.{expert}.{piece}_proj.{end}"] = tensor.contiguous()
    is_chosen = is_projection if is_quantized else lambda name: name.endswith("q_proj.weight")
    stored, _ = in_dialect("compressed", tensors, is_chosen)
    config = {**original.config.to_dict(), "quantization_config": DIALECTS["compressed"][0]}
    model = load(write(tmp_path / "fp8", stored, config))
    assert difference(model, original) < TOLERANCE
    assert native_calls["moe"] == is_quantized
    assert_survives_saving(model, tmp_path / "saved")


@pytest.mark.parametrize(
    "loader", [transformers.AutoModelForCausalLM, transformers.LlamaForCausalLM]
)
def test_a_scheme_in_modelopts_own_file(tmp_path, native_calls, loader):
    stored, config, plain = in_four_bits(tiny("llama"), tmp_path, "modelopt", is_projection)
    scheme = config.pop("quantization_config")
    folder = write(tmp_path / "four", stored, config)
    with pytest.raises(fg.CheckpointError, match="no known scheme"):
        loader.from_pretrained(folder)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": scheme}))
    model = loader.from_pretrained(folder)
    assert difference(model, load(plain)) < CLOSE
    assert native_calls == {"linear": 7}
    assert_survives_saving(model, tmp_path / "saved")


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
def test_offloading_needs_no_folder(tmp_path, native_calls):
    stored, config, _ = in_four_bits(tiny(), tmp_path, "gptq", is_projection)
    folder = write(tmp_path / "four", stored, config)
    homes = dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    model = load(folder, device_map={**homes, "model.layers": "disk"})
    assert all(tensor.is_meta for tensor in model.model.layers.parameters())
    assert difference(model, load(folder)) == 0
    model.save_pretrained(tmp_path / "saved")
    assert difference(load(tmp_path / "saved"), model) == 0


def test_a_quantized_tensor_needs_a_place(tmp_path, native_calls):
    fp8, _ = converted(tiny(num_hidden_layers=2), tmp_path)
    config = {**json.loads((fp8 / "config.json").read_text()), "quantization_config": FP8}

    def with_stray(module, **fields):
        stray, _ = in_dialect("standard", {f"{module}.weight": torch.randn(128, 128)}, bool)
        return write(tmp_path / "stray", read(fp8) | stray, config | fields)

    for module in [
        "model.layers.0.mlp.extra_proj",
        "model.layers.0.mlp.experts.4.up_proj",
        "model.layers.2.self_attn.q_proj",
        "model.projector",
    ]:
        with pytest.raises(fg.CheckpointError, match=module):
            load(with_stray(module))
    # Layers for speculation, those that the caller leaves out, and another class's parts.
    from_pretrained = transformers.AutoModelForCausalLM.from_pretrained
    expected = load(fp8)
    assert difference(from_pretrained(with_stray("mtp.layers.0.fc")), expected) == 0
    drafting = with_stray("model.layers.2.self_attn.q_proj", num_nextn_predict_layers=1)
    assert difference(from_pretrained(drafting), expected) == 0
    assert len(from_pretrained(fp8, num_hidden_layers=1).model.layers) == 1
    assert transformers.AutoModel.from_pretrained(with_stray("projector")).is_quantized


def test_an_inner_model_can_be_saved(tmp_path, native_calls):
    stored, config, _ = in_four_bits(tiny(), tmp_path, "compressed int4", is_projection)
    inner = load(write(tmp_path / "four", stored, config)).model
    inner.save_pretrained(tmp_path / "saved")
    again = transformers.AutoModel.from_pretrained(tmp_path / "saved")
    assert torch.equal(again(IDS)[0], inner(IDS)[0])

    layer, x = inner.layers[0].self_attn.q_proj, torch.randn(3, 128)
    read_directly = torch.compile(lambda x: x @ layer.weight.T, backend="eager", fullgraph=True)
    torch.testing.assert_close(read_directly(x), layer(x), atol=0.02, rtol=0.02)
