"""Layers, pickles and checkpoints that release 0.1.0 stored open whole."""

import pytest
import torch
from safetensors.torch import load_file

import ferrogemm

from .command import ferrogemm as command
from .stored import FILES

PRECISIONS = ["bf16", "fp8", "mxfp8", "mxfp4", "nvfp4"]
CHECKPOINT = FILES / "checkpoint"
QUANTIZED = ["model.layers.0.mlp.down_proj.weight", "model.layers.0.mlp.up_proj.weight"]


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(*(t.cpu().reshape(-1).view(torch.uint8) for t in (actual, expected)))


def assert_same_output(actual, expected):
    """Sums may be taken in another order, which moves a BF16 result by a step."""
    torch.testing.assert_close(actual.cpu(), expected, rtol=2**-7, atol=2**-9)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_frozen_layers_state_dict(precision, device):
    stored = torch.load(FILES / f"frozen_{precision}.pt", weights_only=True)
    layer = ferrogemm.nn.Linear(160, 8, precision=precision).frozen()
    layer.load_state_dict(stored["state"])
    for name, tensor in stored["state"].items():
        assert_same_bits(layer.state_dict()[name], tensor)
    assert (layer.precision, layer.in_features, layer.out_features) == (precision, 160, 8)
    assert_same_output(layer.to(device)(stored["x"].to(device)), stored["y"])


@pytest.fixture
def pickled():
    """Pickles name each class by its module, so a class that moves must stay there too."""
    return torch.load(FILES / "objects.pt", weights_only=False)


@pytest.mark.parametrize("name", ["linear", "frozen"])
def test_a_pickled_layer(pickled, name):
    assert_same_output(pickled[name](pickled["x"]), pickled["y"])


def test_pickled_operands(pickled):
    for name, cls in [("mxfp8", ferrogemm.Quantized), ("nvfp4", ferrogemm.TensorScaled)]:
        assert type(pickled[name]) is cls
        assert_same_bits(ferrogemm.dequantize(pickled[name]), pickled[f"{name}_dequantized"])
    assert type(pickled["routing"]) is ferrogemm.Routing
    assert pickled["routing"].ids.tolist() == [[1, 2]]


def test_pickled_choices_and_reports(pickled):
    assert pickled["settings"] == ferrogemm.Settings(sm_limit=64, batch_invariant=True)
    assert pickled["policy"] == ferrogemm.Policy("nvfp4", {"1": None})
    report = pickled["report"]
    assert type(report) is ferrogemm.ModelReport
    assert [(row.name, row.precision) for row in report.layers] == [("0", "nvfp4"), ("1", None)]
    assert "1 of 2 layers" in str(report)


def assert_holds_the_stored_tensors(folder):
    shards = [load_file(path) for path in CHECKPOINT.glob("*.safetensors")]
    stored = {name: tensor for shard in shards for name, tensor in shard.items()}
    opened = {}
    for name, weight in ferrogemm.load_checkpoint(folder).items():
        parts = weight if name in QUANTIZED else [weight]
        opened.update(zip([name, f"{name}_scale_inv"], parts))
    assert opened.keys() == stored.keys()
    for name, tensor in stored.items():
        assert_same_bits(opened[name], tensor)


def test_a_converted_checkpoint_opens_whole():
    assert_holds_the_stored_tensors(CHECKPOINT)


def test_a_converted_checkpoint_converts_to_itself(tmp_path):
    command("quantize", CHECKPOINT, tmp_path / "again")
    assert_holds_the_stored_tensors(tmp_path / "again")


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_converted_weight_gives_the_same_product(name, device):
    x, y = torch.load(FILES / "checkpoint_products.pt", weights_only=True)[name]
    weight = ferrogemm.load_checkpoint(CHECKPOINT, device)[name]
    assert_same_output(ferrogemm.linear(x.to(device), weight), y)
