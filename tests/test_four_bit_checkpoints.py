"""`load_checkpoint` on FP4 and INT4 weights."""

import pytest
import torch

import ferrogemm as fg
from folders import write
from four_bit import LAYOUTS, in_layout

UP = "layers.0.up_proj"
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
    assert loaded.has_scheme
    assert torch.equal(numbers_of(loaded[WEIGHT]), numbers)

    entry = loaded.entries[WEIGHT]
    assert entry[:3] == ("uint8", list(shape), fg.Format(format))
    assert sorted(entry.stored_names) == sorted(stored)
    assert described(loaded[WEIGHT]) == described(fg.quantize(numbers, format))
    assert described(loaded.outline(WEIGHT)) == described(loaded[WEIGHT])
    assert loaded.outline(WEIGHT).values.is_meta
