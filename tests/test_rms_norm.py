"""`ferrogemm.rms_norm` against float64."""

import pytest
import torch

import ferrogemm as fg
from oracle import assert_same_bits


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("offset", [None, 1])
def test_heads_of_a_fused_projection(device, dtype, offset):
    x = torch.randn(2, 5, 7, 128, dtype=dtype, device=device)[:, :, 1:4].transpose(1, 2)
    weight = torch.randn(128, dtype=dtype, device=device)
    wide = x.double()
    exact = wide / (wide.square().mean(-1, True) + 0.01).sqrt() * (weight.double() + (offset or 0))
    found = fg.rms_norm(x, weight, 0.01, offset=offset)
    assert found.dtype == dtype
    bound = torch.finfo(dtype).eps / 2 + 1e-6
    torch.testing.assert_close(found.double(), exact, rtol=bound, atol=1e-7)


def test_a_residual_is_an_add_before_the_norm(device):
    x, residual = torch.randn(2, 3, 576, dtype=torch.bfloat16, device=device)
    weight = torch.randn(576, device=device)
    expected = fg.rms_norm(x + residual, weight, 1e-6), x + residual
    made = fg.rms_norm(x, weight, 1e-6, residual=residual)
    fg.rms_norm(x, weight, 1e-6, residual=residual, out=(x, residual))
    for found, wanted in zip((*made, x, residual), expected * 2):
        assert_same_bits(found, wanted)


def test_errors_name_the_argument():
    x, weight = torch.ones(2, 4), torch.ones(4)
    for name, call in {
        "x": lambda: fg.rms_norm(x.int(), weight, 0.1),
        "weight": lambda: fg.rms_norm(x, torch.nn.Parameter(weight), 0.1),
        "eps": lambda: fg.rms_norm(x, weight, None),
        "residual": lambda: fg.rms_norm(x, weight, 0.1, residual=x[0]),
        "out": lambda: fg.rms_norm(x, weight, 0.1, residual=x, out=x),
    }.items():
        with pytest.raises((fg.InvalidArgumentError, fg.ArgumentTypeError), match=rf"\b{name}\b"):
            call()
