"""`optimize_model`."""

import copy
import os
import re
import sys
from collections import OrderedDict

import pytest
import torch
from torch.nn import Embedding, LayerNorm, Linear, ModuleDict, ModuleList, Sequential
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

import ferrogemm as fg
import perplexity
from oracle import exact, relative_error


def skeleton():
    def block():
        expert = ModuleDict({"gate": Linear(64, 32)})
        mlp = ModuleDict({"gate": Linear(64, 4), "experts": ModuleList([expert])})
        return ModuleDict({"norm": LayerNorm(64), "q_proj": Linear(64, 64), "mlp": mlp})

    parts = {"table": Embedding(10, 64), "layers": ModuleList([block(), block()])}
    return ModuleDict({**parts, "lm_head": Linear(64, 10)})


def outcomes(report):
    return {layer.name: layer.precision or layer.skipped for layer in report.layers}


def gpt2():
    sizes = {"vocab_size": 96, "n_positions": 16, "n_embd": 64, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()


@pytest.mark.filterwarnings("ignore:optimize_model converted no layer")
def test_defaults_and_the_report():
    model = skeleton()
    weight = model.layers[0].q_proj.weight.detach()
    report = fg.optimize_model(model)
    block = {"norm": "norm", "q_proj": "fp8", "mlp.gate": "router", "mlp.experts.0.gate": "fp8"}
    layers = {f"layers.{i}.{name}": outcome for i in (0, 1) for name, outcome in block.items()}
    assert outcomes(report) == {"table": "embedding", **layers, "lm_head": "output head"}
    row, layer = report.layers[2], model.layers[0].q_proj
    assert isinstance(layer, fg.nn.FrozenLinear)
    assert row.error == pytest.approx(relative_error(layer.quantized_weight, exact(weight)), 1e-4)
    assert (row.bytes_before, row.bytes_after) == (64 * 65 * 4, 64 * 64 + 4 + 64 * 4)
    assert report.bytes_after == sum(tensor.nbytes for tensor in model.state_dict().values())
    assert "layers.0.q_proj" in str(report).splitlines()[3]
    assert outcomes(fg.optimize_model(model))["layers.0.q_proj"] == "frozen in fp8 already"


def test_the_last_matching_override_wins_even_over_protection():
    overrides = {
        "*_proj": "mxfp8",
        "layers.1": None,
        r"re:.*\.0\.gate$": "nvfp4",
        "lm_head": "bf16",
    }
    model = skeleton()
    found = outcomes(fg.optimize_model(model, fg.Policy("mxfp4", overrides)))
    assert [found[f"layers.{i}.q_proj"] for i in (0, 1)] == ["mxfp8", "the policy"]
    assert [found[f"layers.{i}.mlp.experts.0.gate"] for i in (0, 1)] == ["nvfp4"] * 2
    assert (found["lm_head"], model.lm_head.weight.dtype) == ("bf16", torch.bfloat16)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("int8", "config: expected one of"),
        (8, "config: expected a Policy"),
        ({"format": "fp8"}, "config: expected keys"),
        ({"precision": "mxfp4", "training": True}, "inference only"),
        ({"overrides": ["q_proj"]}, "overrides: expected a mapping"),
        ({"overrides": {"q_proj": "fp6"}}, "overrides.*expected one of"),
        ({"overrides": {"q_proj": "fp8", "proj": None}}, "match a linear layer, got 'proj'"),
        ({"overrides": {"re:(": None}}, "overrides: expected patterns"),
    ],
)
def test_a_wrong_config_changes_nothing(config, message):
    model = skeleton()
    before = list(model.modules())
    with pytest.raises(fg.InvalidArgumentError, match=message):
        fg.optimize_model(model, config)
    assert list(model.modules()) == before


def test_layers_that_cannot_be_swapped_say_why():
    names = ["plain", "twin", "tied", "hooked", "spoilt", "zero"]
    model = Sequential(OrderedDict((name, Linear(8, 8)) for name in names))
    model.tied.weight = model.twin.weight
    model.hooked.register_forward_hook(lambda *_: None)
    model.spoilt.weight.data[0, 0] = torch.inf
    model.zero.weight.data.zero_()
    model.odd, model.double_ = Linear(7, 8), Linear(8, 8, dtype=torch.float64)
    model.absent, model.lazy = Linear(8, 8, device="meta"), torch.nn.LazyLinear(8)
    model.conv = torch.nn.Conv1d(8, 8, 1)
    assert outcomes(fg.optimize_model(model, "mxfp4")) == {
        "plain": "mxfp4",
        "twin": "tied to tied",
        "tied": "tied to twin",
        "hooked": "it has hooks",
        "spoilt": "its weight holds a NaN or an infinity",
        "zero": "mxfp4",
        "odd": "mxfp4 needs an even number of input features",
        "double_": "its weight is torch.float64",
        "absent": "its weight is on meta",
        "lazy": "LazyLinear has behaviour of its own",
        "conv": "Conv1d is not a linear layer",
    }


@pytest.mark.parametrize("precision", ["bf16", "fp8", "mxfp8"])
@torch.no_grad()
def test_gpt2_matches_the_simulation(device, precision):
    original, ids = gpt2().to(device), torch.randint(96, (2, 16)).to(device)
    model = copy.deepcopy(original)
    report = fg.optimize_model(model, precision)
    assert list(outcomes(report).values()).count(precision) == 4
    expected = exact(perplexity.simulated(original, report)(ids).logits)
    # A GPU's sums differ a little, and so a few activations round the other way.
    assert relative_error(model(ids).logits, expected) < (1e-3 if device == "cpu" else 1e-2)
    assert model.generate(ids[:1, :4], max_new_tokens=3, min_new_tokens=3).shape == (1, 7)
    model.load_state_dict(original.state_dict())
    assert relative_error(model(ids).logits, expected) < 1e-2


@pytest.mark.parametrize("model", ["random", "pretrained"])
def test_perplexity_example(tmp_path, monkeypatch, capsys, model):
    arguments = ["--precision", "fp8", "mxfp8"]
    if model == "random":
        gpt2().save_pretrained(tmp_path)
        letters = {chr(code): code - 32 for code in range(32, 127)}
        GPT2Tokenizer(letters, []).save_pretrained(tmp_path)
        arguments += ["--model", str(tmp_path), "--window=16", "--prompt=A", "--new-tokens=2"]
    elif not os.environ.get("FERROGEMM_SLOW_TESTS"):
        pytest.skip("downloads GPT-2 and takes minutes; set FERROGEMM_SLOW_TESTS=1")
    monkeypatch.setattr(sys, "argv", ["perplexity", *arguments])
    perplexity.main()
    changes = re.findall(r"(\S+)% from fp32, (\S+)% from the simulation", capsys.readouterr().out)
    assert len(changes) == 2
    assert all(abs(float(whole)) < 3 and abs(float(plain)) < 0.5 for whole, plain in changes)


def test_training_keeps_the_parameters():
    model, ids = gpt2(), torch.randint(96, (2, 16))
    plain, parameters = copy.deepcopy(model), dict(model.named_parameters())
    fg.optimize_model(model, fg.Policy(training=True))
    assert isinstance(model.transformer.h[0].mlp.c_fc, fg.nn.Linear)
    for each in (model, plain):
        each(ids, labels=ids).loss.backward()
    assert list(model.state_dict()) == list(plain.state_dict())
    for name, parameter in model.named_parameters():
        assert parameter is parameters[name]
        assert relative_error(parameter.grad, exact(plain.get_parameter(name).grad)) < 0.12


@torch.no_grad()
def test_torchs_fused_encoder_does_not_bypass_the_layers():
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 1), torch.randn(2, 5, 32)
    fg.optimize_model(model, fg.Policy(training=True))
    padding = torch.arange(5) > torch.tensor([[4], [2]])
    results = [model.train(mode)(x, src_key_padding_mask=padding) for mode in (True, False)]
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_a_model_optimized_in_inference_mode_works_outside_it(precision):
    model = Sequential(Linear(8, 8))
    state = model.state_dict()
    with torch.inference_mode():
        fg.optimize_model(model, precision)
        fg.optimize_model(Sequential(Linear(8, 8)), precision)
    model.load_state_dict(state)
    model(torch.ones(8)).sum().backward()


@pytest.mark.parametrize(("overrides", "expected"), [({}, "fp8"), ({"1.0": "nvfp4"}, "nvfp4")])
def test_a_module_in_several_places_is_one_layer(overrides, expected):
    block = Sequential(Linear(8, 8))
    model = Sequential(block, block, block[0])
    report = fg.optimize_model(model, {"overrides": overrides})
    assert outcomes(report) == dict.fromkeys(["0.0", "1.0", "2"], expected)
    assert model[2] is block[0]
    assert report.bytes_after == sum(tensor.nbytes for tensor in block.state_dict().values())


def test_nothing_that_was_added_to_a_layer_is_lost():
    model = Sequential(*[Linear(8, 8) for _ in range(6)])
    model[0].register_buffer("mask", torch.ones(8))
    model[1].adapter = Linear(8, 2)
    model[2].bias = torch.nn.Parameter(torch.ones(1, 8))
    model[3].register_state_dict_pre_hook(lambda *_: None)
    model[4] = torch.compile(model[4], backend="eager")
    model[5].gain = 3
    keys = list(model.state_dict())
    assert outcomes(fg.optimize_model(model, fg.Policy(training=True))) == {
        "0": "it also holds mask",
        "1": "it also holds adapter",
        "1.adapter": "fp8",
        "2": "its bias is not a plain parameter with a number for each output",
        "3": "it has hooks",
        "4._orig_mod": "torch.compile has wrapped it",
        "5": "fp8",
    }
    assert (list(model.state_dict()), model[5].gain) == (keys, 3)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.filterwarnings("ignore:optimize_model converted no layer")
def test_a_sparse_weight_is_skipped():
    model = Sequential(Linear(8, 8))
    model[0].weight = torch.nn.Parameter(model[0].weight.data.to_sparse_csr())
    assert outcomes(fg.optimize_model(model)) == {"0": "its weight is not a plain parameter"}


def test_what_a_wrapped_transformers_model_declares_is_left_alone():
    inner = ModuleDict({name: Sequential(Linear(8, 8)) for name in "abcd"})
    inner.get_output_embeddings = lambda: inner.a[0]
    inner._keep_in_fp32_modules, inner._keep_in_fp32_modules_strict = ["b.0"], ["c"]
    found = outcomes(fg.optimize_model(ModuleDict({"inner": inner, "c": Linear(8, 8)})))
    kept = "the model keeps it in high precision"
    assert list(found.values()) == ["output head", kept, kept, "fp8", "fp8"]


def test_accelerates_device_hook_moves_to_the_new_layer():
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    model, hook = Sequential(Linear(8, 8)), AlignDevicesHook("cpu")
    add_hook_to_module(model[0], hook)
    assert outcomes(fg.optimize_model(model)) == {"0": "fp8"}
    assert model[0]._hf_hook is hook
    assert model(torch.ones(8)).shape == (8,)
