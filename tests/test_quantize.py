"""`ferrogemm.quantize` and `ferrogemm.dequantize`."""

import pytest
import torch

import ferrogemm
from oracle import E4M3, assert_rounds_to, assert_same_bits, exact, quantized

ROWS, COLS = 130, 272
BLOCKS = {"token": (1, 128), "channel": (128, 1), "block": (128, 128), "row": (1, COLS)}


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("block", BLOCKS)
def test_matches_the_definition(device, block, power_of_two):
    x = (torch.randn(ROWS, COLS) * torch.logspace(-9, 3, ROWS)[:, None]).bfloat16()
    result = ferrogemm.quantize(x.to(device), block, power_of_two=power_of_two)
    values, scales = quantized(x, BLOCKS[block], power_of_two)
    assert_same_bits(result.values, values)
    assert_same_bits(result.scales, scales)


def test_fills_outputs_in_any_strides(device):
    x = torch.randn(ROWS, COLS).bfloat16()
    values = torch.empty(ROWS, COLS, dtype=E4M3, device=device)
    scales = torch.empty(3, ROWS + 2, device=device).T[:ROWS]
    result = ferrogemm.quantize(x.to(device), out=(values, scales))
    assert result.values is values
    assert result.scales is scales
    for actual, expected in zip(result, quantized(x, BLOCKS["token"])):
        assert_same_bits(actual, expected)


def test_stacks_of_matrices(device):
    x = torch.randn(2, ROWS, COLS).bfloat16()
    values, scales = ferrogemm.quantize(x.to(device), "block")
    for index, matrix in enumerate(x):
        expected_values, expected_scales = quantized(matrix, BLOCKS["block"])
        assert_same_bits(values[index], expected_values)
        assert_same_bits(scales[index], expected_scales)


@pytest.mark.parametrize("block", BLOCKS)
def test_dequantize(device, block):
    pair = [half.to(device) for half in quantized(torch.randn(ROWS, COLS), BLOCKS[block], True)]
    assert_rounds_to(ferrogemm.dequantize(pair), exact(pair))
    result = ferrogemm.dequantize(ferrogemm.Quantized(*pair).T, out_dtype=torch.float32)
    assert result.dtype == torch.float32
    assert_rounds_to(result, exact(pair).T)
