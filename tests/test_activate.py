"""`ferrogemm.activate`, and quantized rows on their way into `linear`."""

import pytest
import torch
from torch.nn import functional

import ferrogemm as fg
from oracle import assert_same_bits

INVARIANT = fg.Settings(batch_invariant=True)


@pytest.mark.parametrize(
    ("name", "gating"), [("swiglu", functional.silu), ("geglu", functional.gelu)]
)
def test_halves_and_pairs_of_one_product(device, name, gating):
    both = torch.randn(2, 5, 528, dtype=torch.bfloat16, device=device)
    for gate, up in both.chunk(2, -1), (both[..., ::2], both[..., 1::2]):
        exact = gating(gate.double()) * up.double()
        torch.testing.assert_close(
            fg.activate(gate, up, name).double(), exact, rtol=4e-3, atol=1e-6
        )


@pytest.mark.parametrize(("format", "weight_format"), [("token", "block"), ("mxfp8", "mxfp8")])
def test_linear_takes_a_quantized_norm(device, format, weight_format):
    x = torch.randn(2, 3, 256, dtype=torch.float16, device=device)
    gain, bias = torch.randn(256, device=device), torch.randn(40, device=device)
    weight = fg.quantize(torch.randn(40, 256, device=device), weight_format)
    rows = fg.rms_norm(x, gain, 1e-6, format=format)
    found = fg.linear(rows, weight, bias, out_dtype=x.dtype, settings=INVARIANT)
    assert_same_bits(found, fg.linear(fg.rms_norm(x, gain, 1e-6), weight, bias, settings=INVARIANT))


def test_linear_rounds_to_out_dtype_alone(device):
    x = torch.tensor([[256.0, 1.0]], dtype=torch.bfloat16, device=device)
    assert fg.linear(x, torch.ones_like(x), precision="bf16", out_dtype=torch.float32) == 257


def test_errors_name_the_argument():
    x = torch.ones(2, 128)
    rows = fg.activate(x, x, format="token")
    for name, call in [
        ("up", lambda: fg.activate(x, x[:1])),
        ("activation", lambda: fg.activate(x, x, "relu2")),
        ("format", lambda: fg.activate(x, x, format="mxfp4")),
        ("out", lambda: fg.activate(x, x, format="token", out=x)),
        ("weight: expected a result of quantize", lambda: fg.linear(rows, x)),
        ("x's scales", lambda: fg.linear((rows[0], x[:, :3]), rows)),
        ("out_dtype", lambda: fg.linear(x.clone().requires_grad_(), rows, out_dtype=torch.float16)),
    ]:
        with pytest.raises(fg.Error, match=rf"\b{name}\b"):
            call()
