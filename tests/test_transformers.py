"""Our checkpoints in unmodified transformers, and its FP8 models on our kernels."""

import json
import pickle
import sys

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, modeling_utils
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4GroupedLinear
from transformers.models.llama import modeling_llama

import ferrogemm as fg
from ferrogemm._models.transformers import hooks
from ferrogemm._models.transformers.layers import layer_for
from folders import DIALECTS, FP8, convert, in_dialect, read, write
from oracle import exact, relative_error
from tiny_models import IDS, TOLERANCE, converted, difference, load, tiny

pytestmark = pytest.mark.filterwarnings("ignore:transformers can misread")

NEMOTRON = {
    "layers_block_type": ["attention", "moe"],
    "moe_intermediate_size": 128,
    "moe_shared_expert_intermediate_size": 128,
}


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gpt2"])
def test_unmodified_transformers_loads_our_folder(tmp_path, monkeypatch, kind):
    # With a GPU it would fetch its kernels from the Hub.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    original = tiny(kind, tie_word_embeddings=kind != "qwen3_moe")
    fp8, plain = map(load, converted(original, tmp_path))
    torch.testing.assert_close(fp8.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert 0.005 < difference(fp8, original) < TOLERANCE


def test_qwen3_moe_runs_on_our_kernels(tmp_path, native_calls, device):
    original = tiny(width=256, hidden_size=256, num_hidden_layers=2, mlp_only_layers=[0])
    fp8, plain = converted(original, tmp_path)
    model = load(fp8, dtype=torch.bfloat16).to(device)
    error = difference(model, load(plain))
    print(f"Qwen3-MoE on {device} differs from the dequantized model by {error:.2%}")
    assert error < TOLERANCE
    assert native_calls == {"linear": 11, "moe": 1}
    ids = IDS[:1, :4].to(device)
    assert model.generate(ids, max_new_tokens=3, min_new_tokens=3).shape == (1, 7)


@pytest.mark.parametrize(
    ("kind", "fields", "calls"),
    [
        ("llama", {"width": 192, "attention_bias": True}, {"linear": 7}),
        ("gpt2", {}, {"linear": 4}),
        ("qwen3_moe", {"width": 104}, {"linear": 4, "moe": 1}),
        ("qwen3_moe", {"hidden_act": "gelu"}, {"linear": 4, "moe": 1}),
        ("qwen3_moe", {"hidden_act": "mish"}, {"linear": 4, "grouped_gemm": 2}),
        ("nemotron_h", NEMOTRON, {"linear": 6, "moe": 1}),
        # Files and modules differ in name.
        ("gpt_neox", {}, {"linear": 4}),
        ("granitemoe", {"num_local_experts": 4}, {"linear": 4}),
        ("mamba", {}, {"linear": 2}),
        # Its layers are a subclass of Linear, which transformers leaves unquantized.
        ("falcon", {}, {}),
    ],
)
@pytest.mark.filterwarnings("ignore:Of the quantized weights")
def test_other_models(tmp_path, native_calls, kind, fields, calls):
    fp8, plain = map(load, converted(tiny(kind, **fields), tmp_path))
    assert difference(fp8, plain) < TOLERANCE
    assert native_calls == calls


def fp8_in_dialect(path, dialect):
    original = tiny(width=160)
    original.save_pretrained(path / "wide")
    stored, numbers = in_dialect(dialect, read(path / "wide"), lambda name: "_proj" in name)
    config = original.config.to_dict()
    return (
        stored,
        {**config, "quantization_config": DIALECTS[dialect][0]},
        write(path / "plain", numbers, config),
    )


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect(tmp_path, native_calls, dialect):
    stored, config, plain = fp8_in_dialect(tmp_path, dialect)
    stored["model.layers.0.self_attn.q_proj.input_scale"] = torch.ones(())
    model = load(write(tmp_path / "fp8", stored, config, shards=2))
    assert difference(model, load(plain)) < TOLERANCE
    assert native_calls["linear"] == 4
    model.save_pretrained(tmp_path / "saved")
    assert difference(load(tmp_path / "saved"), model) == 0


@pytest.mark.parametrize("dialect", ["mxfp8", "row"])
def test_offloading_to_disk(tmp_path, native_calls, dialect):
    stored, config, _ = fp8_in_dialect(tmp_path, dialect)
    folder = write(tmp_path / "fp8", stored, config)
    homes = dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    options = {"device_map": {**homes, "model.layers": "disk"}, "offload_folder": tmp_path / "disk"}
    assert difference(load(folder, **options), load(folder)) == 0


def test_the_config_cannot_spoil_the_weights(tmp_path, native_calls):
    original = tiny("llama")
    fp8, _ = converted(original, tmp_path)

    def under(**fields):
        return load(write(tmp_path / "other", read(fp8), {**original.config.to_dict(), **fields}))

    for fields in [
        {"quantization_config": {**FP8, "scale_fmt": "ue8m0"}},
        {"quantization_config": {**FP8, "scale_fmt": None}},
        {"compression_config": DIALECTS["compressed"][0]},
    ]:
        assert difference(under(**fields), load(fp8)) == 0
    for fields in [{}, {"quantization_config": {"quant_method": "w8a8"}}]:
        with pytest.raises(fg.CheckpointError, match=r"config\.json: tensor .*_proj.* no known"):
            under(**fields)
    with pytest.raises(fg.CheckpointError, match=r"lm_head.*expected shape \[99, 128\]"):
        under(quantization_config=FP8, vocab_size=99)


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_another_type_by_loading_or_by_casting(tmp_path, native_calls, kind):
    fp8, plain = converted(tiny(kind, num_local_experts=2), tmp_path)
    for model in load(fp8, dtype=torch.bfloat16), load(fp8).to(torch.bfloat16):
        assert difference(model, load(plain)) < TOLERANCE


def test_another_class_loads_the_same_files(tmp_path, native_calls):
    fp8, _ = converted(tiny("gpt2"), tmp_path)
    expected = load(fp8).transformer(IDS)[0]
    assert torch.equal(transformers.AutoModel.from_pretrained(fp8)(IDS)[0], expected)
    with_new_head = transformers.AutoModelForSequenceClassification.from_pretrained(fp8)
    assert torch.equal(with_new_head.transformer(IDS)[0], expected)


def test_experts_that_are_partly_unquantized(tmp_path, native_calls):
    stored, config, plain = fp8_in_dialect(tmp_path, "standard")
    name = "model.layers.0.mlp.experts.1.up_proj.weight"
    stored[name] = read(plain)[name]
    del stored[f"{name}_scale_inv"]
    with pytest.warns(UserWarning, match=r"11, such as .*experts\.0\.down_proj.* run on torch"):
        model = load(write(tmp_path / "fp8", stored, config))
    assert difference(model, load(plain)) < TOLERANCE


def test_stacked_experts_whose_blocks_span_gates_and_ups(tmp_path, native_calls):
    original, name = tiny(width=104), "model.layers.0.mlp.experts.gate_up_proj"
    tensors, config = original.state_dict(), original.config.to_dict()
    tensors[name][:, 128:] *= 8
    on_the_fly = load(
        write(tmp_path / "wide", tensors, config),
        quantization_config=transformers.FineGrainedFP8Config(),
    )
    for stack in name, name.replace("gate_up", "down"):
        tensors[stack], tensors[f"{stack}_scale_inv"] = fg.quantize(tensors[stack], "block")
    stored = load(write(tmp_path / "fp8", tensors, {**config, "quantization_config": FP8}))
    x, ids, weights = torch.randn(9, 128), torch.randint(4, (9, 2)), torch.rand(9, 2)
    with torch.no_grad():
        expected, *found = (
            model.model.layers[0].mlp.experts(x, ids, weights)
            for model in (original, stored, on_the_fly)
        )
    assert all(relative_error(each, exact(expected)) < TOLERANCE for each in found)


@pytest.mark.parametrize("width", [104, 160])
def test_experts_with_partial_blocks_saved_as_stacks(tmp_path, native_calls, width):
    original = tiny(width=width)
    original.model.layers[0].mlp.experts.gate_up_proj.data[:, width:] *= 4
    model = load(converted(original, tmp_path)[0])
    model.save_pretrained(tmp_path / "saved", save_original_format=False)
    assert difference(load(tmp_path / "saved"), model) == 0


def test_fp4_experts_survive_saving(tmp_path, native_calls):
    fp8, plain = converted(tiny("deepseek_v4"), tmp_path)
    stored, config = read(fp8), json.loads((fp8 / "config.json").read_text())
    for name, weight in read(plain).items():
        if ".experts." in name:
            values, scales = fg.quantize(weight, "mxfp4")
            stored[name], stored[name.replace(".weight", ".scale")] = (
                values.view(torch.int8),
                scales,
            )
            del stored[f"{name}_scale_inv"]
    config["expert_dtype"], config["quantization_config"]["scale_fmt"] = "fp4", "ue8m0"
    model = load(write(tmp_path / "fp4", stored, config))
    assert difference(model, load(plain)) < 2 * TOLERANCE
    model.save_pretrained(tmp_path / "saved")
    assert difference(load(tmp_path / "saved"), model) == 0
    unscaled = {name: tensor for name, tensor in stored.items() if not name.endswith("w2.scale")}
    with pytest.raises(fg.CheckpointError, match=r"experts.*w2.*scales"):
        load(write(tmp_path / "unscaled", unscaled, config))


def test_a_missing_expert_stops_the_loading(tmp_path, native_calls):
    stored, config, _ = fp8_in_dialect(tmp_path, "standard")
    stored = {name: tensor for name, tensor in stored.items() if ".experts.1." not in name}
    with pytest.raises(fg.CheckpointError, match=r"experts.*expected shape \[4, "):
        load(write(tmp_path / "fp8", stored, config))


@pytest.mark.filterwarnings("ignore:Of the quantized weights")
def test_layers_of_another_size_start_afresh_on_request(tmp_path, native_calls):
    fp8, _ = converted(tiny("llama"), tmp_path)
    options = {"intermediate_size": 64, "ignore_mismatched_sizes": True}
    model = AutoModelForCausalLM.from_pretrained(fp8, **options)
    assert model(IDS).logits.isfinite().all()
    assert native_calls == {"linear": 4}


def test_what_cannot_stay_in_fp8_is_reported(tmp_path, native_calls):
    fp8, _ = converted(tiny("falcon"), tmp_path)
    with pytest.warns(UserWarning, match="all run on torch"):
        load(fp8)
    large_blocks = transformers.FineGrainedFP8Config(weight_block_size=(256, 256))
    with pytest.raises(fg.UnsupportedError, match=r"^weight_block_size:"):
        load(tmp_path / "wide", quantization_config=large_blocks)
    layer = load(converted(tiny("llama"), tmp_path / "llama")[0]).model.layers[0].mlp.up_proj
    with pytest.raises(fg.UnsupportedError, match="modules_to_not_convert"):
        layer(torch.ones(128).to(layer.weight.dtype))


def test_quantizing_while_loading_leaves_what_a_model_reads_itself(tmp_path, native_calls):
    original = tiny("mamba")
    original.save_pretrained(tmp_path)
    model = load(tmp_path, quantization_config=transformers.FineGrainedFP8Config())
    assert difference(model, original) < TOLERANCE


def test_dequantizing_on_request_reads_partial_blocks(tmp_path, native_calls):
    stored, config, plain = fp8_in_dialect(tmp_path, "compressed")
    asked = transformers.FineGrainedFP8Config(dequantize=True)
    model = load(write(tmp_path / "fp8", stored, config), quantization_config=asked)
    torch.testing.assert_close(model.state_dict(), load(plain).state_dict(), rtol=0, atol=0)


def test_a_missing_scale_stops_the_loading(tmp_path, native_calls):
    stored, config, _ = fp8_in_dialect(tmp_path, "standard")
    del stored["model.layers.0.mlp.experts.2.up_proj.weight_scale_inv"]
    with pytest.raises(fg.CheckpointError, match=r"model\.safetensors.*experts\.2\.up_proj"):
        load(write(tmp_path / "fp8", stored, config))


def test_quantizing_while_loading_and_saving_again(tmp_path, native_calls):
    original = tiny(width=104)
    original.save_pretrained(tmp_path / "wide")
    model = load(tmp_path / "wide", quantization_config=transformers.FineGrainedFP8Config())
    assert difference(model, original) < TOLERANCE
    assert native_calls == {"linear": 4, "moe": 1}
    model.save_pretrained(tmp_path / "saved")
    assert convert(tmp_path / "wide", tmp_path / "fp8") == 0
    assert difference(load(tmp_path / "fp8"), model) == 0
    assert difference(load(tmp_path / "saved"), model) == 0


@pytest.mark.parametrize("rows", [128, 96])
def test_grouped_linear(rows):
    weight = fg.quantize(torch.randn(2 * rows, 160) * torch.arange(2 * rows)[:, None], "block")
    layer = layer_for(DeepseekV4GroupedLinear(160, 2 * rows, 2), weight)
    x = torch.randn(3, 5, 2, 160)
    expected = torch.einsum("btgk,gnk->btgn", exact(x), exact(weight).view(2, rows, 160))
    assert relative_error(layer(x), expected) < 0.04


def test_a_model_that_reads_a_weight_itself_gets_its_numbers(tmp_path, native_calls, monkeypatch):
    class Fused(modeling_llama.LlamaMLP):
        def forward(self, x):
            return (self.act_fn(self.gate_proj(x)) * self.up_proj(x)) @ self.down_proj.weight.T

    fp8, plain = converted(tiny("llama"), tmp_path)
    monkeypatch.setattr(modeling_llama, "LlamaMLP", Fused)
    model = load(fp8)
    assert difference(model, load(plain)) < TOLERANCE
    model.save_pretrained(tmp_path / "saved")
    assert read(tmp_path / "saved").keys() == read(fp8).keys()


def test_weights_from_a_state_dict(tmp_path, native_calls):
    fp8, _ = converted(tiny(), tmp_path)
    model = load(fp8)
    config = transformers.AutoConfig.from_pretrained(fp8)
    for state in read(fp8), model.state_dict():
        again = type(model).from_pretrained(None, config=config, state_dict=state)
        assert difference(again, model) == 0


def test_fp8_layers_have_transformers_attributes(tmp_path, native_calls):
    layer = load(converted(tiny(), tmp_path)[0]).model.layers[0].half()
    types = {name: tensor.dtype for name, tensor in layer.named_parameters()}
    for name in "self_attn.q_proj.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj":
        assert (types[name], types[f"{name}_scale_inv"]) == (torch.float8_e4m3fn, torch.float32)


def test_an_untested_release_is_tried_when_patching(monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "6.0.0")
    original = modeling_utils.get_hf_quantizer
    load_nothing = modeling_utils.convert_and_load_state_dict_in_model
    with monkeypatch.context() as broken:
        broken.setattr(hooks, "load", lambda model, _, __, *rest: load_nothing(model, {}, *rest))
        with pytest.raises(fg.UnavailableError, match=r"does not work with transformers 6\.0"):
            fg.patch_transformers()
    assert modeling_utils.get_hf_quantizer is original
    fg.patch_transformers()
    assert modeling_utils.get_hf_quantizer is not original
    hooks.uninstall()


def test_fp8_embedding_tables_keep_their_scale(tmp_path, native_calls):
    fp8, plain = converted(tiny("llama"), tmp_path)
    stored, config = read(fp8), json.loads((fp8 / "config.json").read_text())
    name = "model.embed_tokens.weight"
    stored[name] = (stored[name] * 1024).to(torch.float8_e4m3fn)
    stored[f"{name}_scale"] = torch.tensor([1 / 1024])
    config["quantization_config"]["modules_to_convert"] = ["embed_tokens"]
    model = load(write(tmp_path / "table", stored, config), dtype=torch.bfloat16)
    assert difference(model, load(plain)) < TOLERANCE
    model.save_pretrained(tmp_path / "saved")
    assert difference(load(tmp_path / "saved", dtype=torch.bfloat16), model) == 0


def test_dequantizing_a_plain_checkpoint_changes_nothing(tmp_path, native_calls):
    original = tiny("llama")
    original.save_pretrained(tmp_path)
    asked = transformers.FineGrainedFP8Config(dequantize=True)
    assert difference(load(tmp_path, quantization_config=asked), original) == 0


def test_saving_keeps_the_word_for_powers_of_two_only_while_it_is_true(tmp_path, native_calls):
    tiny("llama").save_pretrained(tmp_path)
    asked = transformers.FineGrainedFP8Config(scale_fmt="ue8m0")
    model = load(tmp_path, quantization_config=asked)
    for factor, expected in (1, "ue8m0"), (1.5, "float"):
        model.model.layers[0].mlp.up_proj.weight_scale_inv.data *= factor
        model.save_pretrained(tmp_path / "saved")
        assert load(tmp_path / "saved").config.quantization_config.scale_fmt == expected


@pytest.mark.parametrize("absent", ["self_attn.v_proj", "down_proj"])
def test_a_missing_layer_stops_the_loading(tmp_path, native_calls, absent):
    stored, config, _ = fp8_in_dialect(tmp_path, "standard")
    stored = {name: tensor for name, tensor in stored.items() if absent not in name}
    with pytest.raises(fg.CheckpointError, match=f"{absent}.*lacks it"):
        load(write(tmp_path / "fp8", stored, config))


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
def test_saving_leaves_offloaded_fp8_to_be_fetched_in_turn(tmp_path, native_calls):
    fp8, _ = converted(tiny(), tmp_path)
    homes = dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    model = load(fp8, device_map={**homes, "model.layers": "disk"})
    state, _ = model.hf_quantizer.get_state_dict_and_metadata(model)
    assert all(tensor.is_meta for name, tensor in state.items() if ".layers." in name)
    model.save_pretrained(tmp_path / "saved", max_shard_size="100KB")
    assert difference(load(tmp_path / "saved"), model) == 0


@pytest.mark.parametrize("name", ["loading\nQuantizer", "layers\nFP8Conv1D"])
def test_classes_in_the_pickles_of_release_0_1_0(name):
    found = pickle.loads(f"cferrogemm._models.transformers.{name}\n.".encode())
    assert found.__name__ == name.split()[1]
