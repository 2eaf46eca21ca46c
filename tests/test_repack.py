"""`repack`, and the layers that call it."""

import copy

import pytest
import torch

import ferrogemm as fg
from ferrogemm._models.experts import FrozenExperts
from oracle import assert_same_bits
from tiny_models import tiny

FORMATS = ["mxfp4", "nvfp4", "int4", "int4_g32_zp"]


def tensors(weight):
    return [part for part in weight if isinstance(part, torch.Tensor)]


def is_aligned(weight):
    values, *others = (part for part in tensors(weight) if part.ndim >= 2)
    return all(
        part.stride(-1) == 1 and part.stride(-2) * part.element_size() % alignment == 0
        for part, alignment in [(values, 16), *((part, 4) for part in others)]
    )


def assert_same_operand(found, expected):
    assert type(found) is type(expected)
    for part, other in zip(tensors(found), tensors(expected)):
        assert_same_bits(part, other)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", [(24, 352), (3, 24, 266)])
def test_rows_are_aligned_and_nothing_else_changes(device, format, shape):
    stored = fg.quantize(torch.randn(shape, device=device), format)
    weight = fg.repack(stored)
    assert is_aligned(weight)
    assert not is_aligned(stored)
    assert (weight.values is stored.values) == (shape[-1] % 32 == 0)
    assert all(new is old for new, old in zip(fg.repack(weight), weight))
    assert_same_operand(weight, stored)
    assert_same_operand(fg.repack(stored.T), stored.T)
    assert is_aligned(fg.repack(stored.T).T)
    x = torch.randint(-2, 3, (*shape[:-2], 40, shape[-1]), device=device).bfloat16()
    torch.testing.assert_close(fg.gemm(x, weight.T), fg.gemm(x, stored.T))


def test_scales_in_columns_or_at_an_odd_address_become_rows(device):
    values, scales = fg.quantize(torch.randn(24, 256, device=device), "mxfp4")
    scales = scales.view(torch.uint8)
    shifted = torch.cat([scales[0, :1], scales.flatten()])[1:].view(24, 8)
    for odd in scales.T.contiguous().T, shifted:
        found = fg.repack((values, odd))
        assert found[1].is_contiguous()
        assert found[1].data_ptr() % 4 == 0
        assert_same_operand(found, (values, scales))


def test_other_operands_pass_through_and_others_are_refused():
    w = torch.randn(24, 352)
    for operand in w, fg.quantize(w, "block"), fg.quantize(w, "mxfp8"):
        assert fg.repack(operand) is operand
    values, scales = fg.quantize(w, "mxfp4")
    with pytest.raises(fg.InvalidArgumentError, match="shape"):
        fg.repack((values, scales[:, :5]))
    with pytest.raises(fg.ArgumentTypeError):
        fg.repack("weights")


def test_a_frozen_linear_layer_keeps_the_tensors_that_it_was_given():
    stored = fg.quantize(torch.randn(24, 352), "mxfp4")
    state = fg.nn.FrozenLinear(stored).state_dict()
    assert [part.data_ptr() for part in state.values()] == [part.data_ptr() for part in stored]


def frozen_experts(format):
    model = tiny(width=96)
    fg.optimize_model(model, {"precision": format})
    return next(module for module in model.modules() if isinstance(module, FrozenExperts))


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "int4"])
def test_frozen_experts_stay_repacked_however_they_are_filled(device, format):
    source = frozen_experts(format)
    expected, state = source.stack("down_proj"), source.state_dict()
    assert not expected.scales.is_contiguous()
    plain = {name: part.contiguous() for name, part in state.items()}
    blank = copy.deepcopy(source).to("meta").to_empty(device="cpu")
    blank.load_state_dict(plain)
    assigned = copy.deepcopy(source).to("meta")
    assigned.load_state_dict(plain, assign=True)
    # As torch.distributed.checkpoint does.
    written = frozen_experts(format)
    for name, part in written.state_dict().items():
        part.copy_(state[name])
    for each in blank, assigned, written, copy.deepcopy(source).to(device).half():
        assert is_aligned(each.stack("down_proj"))
        assert_same_operand(each.cpu().stack("down_proj"), expected)
