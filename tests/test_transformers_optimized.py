"""`optimize_model` on transformers' models: experts, adapters and saving."""

import copy
import io

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import ferrogemm as fg
from folders import write
from oracle import exact, relative_error
from tiny_models import IDS, TOLERANCE, difference, load, tiny

pytestmark = pytest.mark.filterwarnings("ignore:transformers can misread")

PRECISIONS = ["bf16", "fp8", "mxfp8", "mxfp4", "nvfp4", "int4"]


def experts_of(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


def with_rounded_experts(original, optimized):
    """The model's own module, over the numbers that ours holds."""
    plain, frozen = copy.deepcopy(experts_of(original)), experts_of(optimized)
    for name in frozen.stacks.names:
        stack = frozen.stack(name)
        numbers = stack if isinstance(stack, torch.Tensor) else fg.dequantize(stack)
        getattr(plain, name).data.copy_(numbers.mT if frozen.stacks.is_transposed else numbers)
    return plain


@pytest.mark.parametrize(
    ("kind", "width", "precision"),
    [
        *[("qwen3_moe", 128, precision) for precision in PRECISIONS],
        *[("gpt_oss", 128, precision) for precision in ["bf16", "fp8", "mxfp4"]],
        ("mixtral", 160, "fp8"),
        # Experts repack such rows of scales.
        ("gpt_oss", 96, "mxfp4"),
        ("qwen3_moe", 96, "nvfp4"),
        ("llama4_text", 128, "nvfp4"),
        ("granitemoe", 128, "fp8"),
        ("deepseek_v4", 128, "fp8"),
        ("gpt_neox", 128, "int4"),
        ("gpt2", 128, "fp8"),
    ],
)
def test_optimize_save_and_load(tmp_path, native_calls, device, kind, width, precision):
    tiny(kind, width).save_pretrained(tmp_path / "wide")
    # transformers 5.17 cannot run a plain DeepSeek V4 in 16 bits.
    dtype = torch.float32 if kind == "deepseek_v4" else torch.bfloat16
    original = load(tmp_path / "wide", dtype=dtype).to(device)
    model = copy.deepcopy(original)
    report = fg.optimize_model(model, precision)
    rows = [row for row in report.layers if row.name.endswith(".experts")]
    assert difference(model, original) < (4 if "4" in precision else 1) * TOLERANCE
    assert [row.precision for row in rows] == [precision] * native_calls["moe"]
    held = [t for name, t in model.named_buffers() if "weight_" in name] + [*model.parameters()]
    assert report.bytes_after == sum(tensor.nbytes for tensor in held)
    model.save_pretrained(tmp_path / "saved")
    again = load(tmp_path / "saved").to(device)
    assert difference(again, original if precision == "bf16" else model) == 0


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize(
    "overrides",
    [
        {"layers.0.mlp.experts": "nvfp4", "layers.1.mlp.experts": None, "o_proj": "int4"},
        {"experts": "mxfp4"},
        {"self_attn": "mxfp4"},
    ],
)
def test_formats_that_differ_by_layer(tmp_path, native_calls, kind, overrides):
    model = tiny(kind, num_hidden_layers=2)
    fg.optimize_model(model, fg.Policy("fp8", overrides))
    model.save_pretrained(tmp_path)
    assert difference(load(tmp_path), model) == 0


def test_conv1d_is_saved_dequantized_in_four_bits(tmp_path):
    model = tiny("gpt2")
    fg.optimize_model(model, "mxfp4")
    with pytest.warns(UserWarning, match="saved dequantized"):
        model.save_pretrained(tmp_path)
    assert difference(load(tmp_path), model) < 0.02


@pytest.mark.filterwarnings("error:transformers can misread")
def test_unmodified_transformers_reads_what_is_saved(tmp_path, monkeypatch):
    # With a GPU it would fetch its kernels from the Hub.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    model = tiny("mixtral")
    fg.optimize_model(model, "fp8")
    model.save_pretrained(tmp_path)
    assert "model.layers.0.block_sparse_moe.experts.2.w3.weight" in fg.load_checkpoint(tmp_path)
    assert difference(load(tmp_path), model) < TOLERANCE


def test_a_frozen_state_dict_is_not_taken_for_a_checkpoint(tmp_path, native_calls):
    """Release 0.1.0 saved optimized models so, with their experts plain."""
    original = tiny()
    model = copy.deepcopy(original)
    fg.optimize_model(model, fg.Policy("fp8", {"experts": None}))
    folder = write(tmp_path, model.state_dict(), original.config.to_dict())
    with pytest.raises(fg.CheckpointError, match=r"weight_values.*load_state_dict"):
        load(folder)
    other = tiny()
    for each in original, other:
        fg.optimize_model(each, "fp8")
    other.load_state_dict(load_file(folder / "model.safetensors"))
    assert difference(other, original) == 0


def test_experts_refuse_a_state_dict_in_another_format():
    first, second = tiny(), tiny()
    fg.optimize_model(first, "mxfp4")
    fg.optimize_model(second, "nvfp4")
    with pytest.raises(RuntimeError, match=r"gate_up_proj: expected"):
        experts_of(first).load_state_dict(experts_of(second).state_dict(), strict=False)


def test_experts_survive_casts_pickles_and_compiling():
    model = tiny("gpt_oss")
    fg.optimize_model(model, "int4")
    experts, file = experts_of(model).bfloat16(), io.BytesIO()
    inputs = torch.randn(9, 128).bfloat16(), torch.randint(4, (9, 2)), torch.rand(9, 2)
    torch.save(experts, file)
    file.seek(0)
    with torch.no_grad():
        expected = experts(*inputs)
        for other in (
            torch.load(file, weights_only=False),
            copy.deepcopy(experts).double().bfloat16(),
            torch.compile(experts, backend="eager", fullgraph=True),
        ):
            assert torch.equal(other(*inputs), expected)


@pytest.mark.parametrize(
    ("kind", "fields", "precision"),
    [("gpt_oss", {}, "mxfp4"), ("qwen3_moe", {"hidden_act": "mish"}, "fp8")],
)
def test_gradients_pass_through_experts(kind, fields, precision):
    original = tiny(kind, **fields, experts_implementation="eager")
    model = copy.deepcopy(original)
    fg.optimize_model(model, precision)
    x, weights, dy = torch.randn(9, 128), torch.rand(9, 2), torch.randn(9, 128)
    # Expert 4 is another device's.
    ids = torch.randint(5, (9, 2))
    results = []
    for experts in experts_of(model), with_rounded_experts(original, model):
        inputs = [tensor.clone().requires_grad_() for tensor in (x, weights)]
        if results:
            y = experts(inputs[0], ids % 4, inputs[1] * (ids < 4))
        else:
            y = experts(inputs[0], ids, inputs[1])
        biases = [tensor for name, tensor in experts.named_parameters() if "bias" in name]
        results.append([y, *torch.autograd.grad(y, [*inputs, *biases], dy)])
    for found, expected in zip(*results):
        assert relative_error(found.detach(), exact(expected.detach())) < 0.06


def test_training_leaves_experts_alone():
    report = fg.optimize_model(tiny(), fg.Policy(training=True))
    assert next(row for row in report.layers if row.name.endswith(".experts")).skipped


def test_adapters_still_train():
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny(), config)
    trained = [tensor for tensor in model.parameters() if tensor.requires_grad]
    report = fg.optimize_model(model, "fp8")
    assert sum(row.precision == "fp8" for row in report.layers) == 5
    model(IDS, labels=IDS).loss.backward()
    assert len(trained) == 2
    assert all(tensor.grad.any() for tensor in trained)


def test_converting_nothing_warns():
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(tiny().config)
    with pytest.warns(UserWarning, match="converted no layer"):
        fg.optimize_model(model)


def test_tiny_weights_keep_fp8s_usual_error():
    model = tiny()
    for tensor in model.parameters():
        tensor.data *= 1e-9
    assert max(row.error or 0 for row in fg.optimize_model(model, "fp8").layers) < 0.03


def test_an_adapter_on_frozen_experts_is_refused():
    model = tiny()
    fg.optimize_model(model, "fp8")
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    with pytest.raises(fg.UnsupportedError, match="adapter cannot change frozen experts"):
        peft.get_peft_model(model, config)(IDS)


def test_a_given_state_dict_is_what_is_saved(tmp_path):
    model = tiny("llama")
    fg.optimize_model(model, "fp8")
    state = {key: t for key, t in model.state_dict().items() if "q_proj" not in key}
    model.save_pretrained(tmp_path, state_dict=state | {"model.norm.weight": torch.zeros(128)})
    saved = fg.load_checkpoint(tmp_path)
    assert not saved["model.norm.weight"].any()
    assert sum(isinstance(weight, tuple) for weight in saved.values()) == 6


@pytest.mark.parametrize(
    ("kind", "precision"), [("gpt2", "fp8"), *[("llama", p) for p in PRECISIONS[1:5]]]
)
def test_saved_tensors_load_into_a_model_optimized_alike(tmp_path, kind, precision):
    first, second = (tiny(kind, tie_word_embeddings=False) for _ in range(2))
    for model in first, second:
        fg.optimize_model(model, precision)
    first.save_pretrained(tmp_path)
    second.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert difference(second, first) == 0


@pytest.mark.parametrize(
    ("kind", "policy", "what"),
    [
        ("llama4_text", "fp8", "experts"),
        ("qwen3_moe", "nvfp4", "experts"),
        ("qwen3_moe", fg.Policy("int4", {"experts": None}), "unquantized experts"),
        ("gpt2", "fp8", "Conv1D layers"),
    ],
)
def test_saving_warns_of_what_needs_the_patch(tmp_path, kind, policy, what):
    model = tiny(kind)
    fg.optimize_model(model, policy)
    with pytest.warns(UserWarning, match=f"misread this model's {what}"):
        model.save_pretrained(tmp_path)
