"""Operands for tests, and their products in float64 on the host.

Data is made and compared on the CPU, so a GPU test launches little besides our own kernels.
"""

import os
import subprocess
import sys
import textwrap

import torch

E4M3 = torch.float8_e4m3fn
TOKEN, BLOCK = (1, 128), (128, 128)


def integers(*shape, dtype=torch.bfloat16, device="cpu"):
    return torch.randint(-3, 4, shape).float().to(dtype).to(device)


def scaled_integers(rows, k, block, device):
    """Small integers under varying power-of-two scales, whose products are exact in FP32."""
    shape = (-(-rows // block[0]), -(-k // block[1]))
    scales = 2.0 ** torch.randint(-2, 3, shape)
    return integers(rows, k, dtype=E4M3, device=device), scales.to(device)


def operands(kind, m, n, k, device):
    """`a` as [M, K] and `b` as [N, K]."""
    if kind in ("bf16", "fp16"):
        dtype = torch.bfloat16 if kind == "bf16" else torch.float16
        return tuple(integers(rows, k, dtype=dtype, device=device) for rows in (m, n))
    whole = max(k, 1)
    a_block, b_block = {
        "fp8": (TOKEN, BLOCK),
        "wgrad": (TOKEN, TOKEN),
        "rowwise": ((1, whole), (1, whole)),
        "tensorwise": ((max(m, 1), whole), (max(n, 1), whole)),
    }[kind]
    return scaled_integers(m, k, a_block, device), scaled_integers(n, k, b_block, device)


def each(operand, change):
    """Applies `change` to a tensor, or to both halves of a pair."""
    return change(operand) if isinstance(operand, torch.Tensor) else tuple(map(change, operand))


def transposed(operand):
    return each(operand, lambda tensor: tensor.mT)


def column_major(tensor):
    return tensor.cpu().mT.contiguous().to(tensor.device).mT


def exact(operand):
    """The numbers that a tensor or a pair stands for."""
    if isinstance(operand, torch.Tensor):
        return operand.detach().cpu().float().double()
    values, scales = map(exact, operand)
    for axis in (-2, -1) if scales.dim() else ():
        if scales.shape[axis] not in (1, values.shape[axis]):
            scales = scales.repeat_interleave(128, axis).narrow(axis, 0, values.shape[axis])
    return values * scales


def product(a, b):
    """`a @ b.T`."""
    return exact(a) @ exact(b).mT


def assert_rounds_to(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.to(actual.dtype), rtol=0, atol=0)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(
        *(tensor.cpu().contiguous().flatten().view(torch.uint8) for tensor in (actual, expected))
    )


def relative_error(actual, expected):
    return ((exact(actual) - expected).norm() / expected.norm()).item()


def quantized(x, block, power_of_two=False):
    """The documented quantization of a matrix, block by block."""
    x = x.cpu().float()
    rows = [row.split(block[1], dim=1) for row in x.split(block[0], dim=0)]
    peaks = torch.tensor([[part.abs().max() for part in row] for row in rows])
    scales = peaks.clamp(min=1e-4) / 448
    if power_of_two:
        scales = torch.exp2(scales.double().log2().ceil()).float()
    spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return (x * (1 / spread[: x.shape[0], : x.shape[1]])).to(E4M3), scales


def packed(scales):
    """Powers of two as UE8M0, four to an int32."""
    codes = torch.nn.functional.pad(
        scales.double().log2().round() + 127, (0, -scales.shape[-1] % 4)
    )
    return codes.to(torch.uint8).contiguous().view(torch.int32)


def run_python(*arguments, **environment):
    """Runs a fresh interpreter, which must succeed, and returns what it printed."""
    command = [sys.executable, *(textwrap.dedent(str(argument)) for argument in arguments)]
    result = subprocess.run(
        command, env={**os.environ, **environment}, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
