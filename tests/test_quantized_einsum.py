"""`fp8_einsum` into a pair of E4M3 values and packed scales."""

import pytest
import torch

from ferrogemm import InvalidArgumentError, deep_gemm
from oracle import E4M3, TOKEN, assert_same_bits, packed, quantized, scaled_integers

EXPR, HEADS, K = "bhr,hdr->bhd", 3, 256
UNTOUCHED = 0x55555555


def factors(m, n, device):
    a = [part.view(m, HEADS, -1) for part in scaled_integers(m * HEADS, K, TOKEN, device)]
    b = [
        part.view(HEADS, -1, part.shape[1]) for part in scaled_integers(HEADS * n, K, TOKEN, device)
    ]
    return a, b


def cast_afterwards(a, b):
    """The values and words of the BF16 result."""
    result = a[0].new_empty((len(a[0]), HEADS, b[0].shape[1]), dtype=torch.bfloat16)
    deep_gemm.fp8_einsum(EXPR, a, b, result, recipe=(1, 1, 128))
    values, scales = quantized(result.flatten(1), (1, 32), power_of_two=True)
    return values.view(result.shape), packed(scales)


def blank(*shape, device):
    return torch.full(shape, UNTOUCHED, dtype=torch.int32, device=device)


@pytest.mark.parametrize("m", [1, 37])
def test_words_by_row_hold_the_cast_of_the_bf16_result(device, m):
    a, b = factors(m, 128, device)
    a[1][0, 0], a[1][0, 1] = 0, 2.0**-30
    values = torch.empty(HEADS, m, 128, dtype=E4M3, device=device).transpose(0, 1)
    words = blank(HEADS, deep_gemm.align(m, 4), device=device).T
    deep_gemm.fp8_einsum(EXPR, a, b, (values, words[:m]), recipe=(1, 1, 128))
    for actual, expected in zip((values, words[:m]), cast_afterwards(a, b)):
        assert_same_bits(actual, expected)
    assert words[m:].eq(UNTOUCHED).all()


@pytest.mark.parametrize(
    ("tile", "switch"), [((128,), True), ((32, 4), False)], ids=["vllm", "sglang"]
)
def test_words_in_tiles(device, tile, switch):
    m = 170
    a, b = factors(m, 128, device)
    values = torch.empty(m, HEADS, 128, dtype=E4M3, device=device)
    tiles = blank(2, HEADS, *tile, device=device)
    deep_gemm.fp8_einsum(
        EXPR, a, b, (values, tiles), recipe=(1, 1, 128), use_128x4_sfd_layout=switch
    )
    expected_values, words = cast_afterwards(a, b)
    expected = blank(2, HEADS, 32, 4, device="cpu")
    for row in range(m):
        expected[row // 128, :, row % 32, row % 128 // 32] = words[row]
    assert_same_bits(values, expected_values)
    assert_same_bits(tiles, expected.view(tiles.shape))


def test_a_word_may_span_heads_and_a_nan_spoils_only_its_blocks(device):
    a, b = factors(2, 32, device)
    a[1][1, 2] = torch.nan
    values, words = torch.empty(2, HEADS, 32, dtype=E4M3, device=device), blank(2, 1, device=device)
    deep_gemm.fp8_einsum(EXPR, a, b, [values, words], recipe=(1, 1, 128))
    codes, is_nan = words.cpu().view(torch.uint8), values.cpu().float().isnan()
    assert codes.eq(0xFF).nonzero().tolist() == is_nan.any(2).nonzero().tolist() == [[1, 2]]
    assert codes[:, 3].tolist() == [0x55, 0x55]
    assert torch.equal(codes[0, :3], cast_afterwards(a, b)[1].view(torch.uint8)[0, :3])


def test_mistakes_leave_the_outputs_alone(device):
    a, b = factors(4, 128, device)
    values, words = torch.ones(4, HEADS, 128, device=device).to(E4M3), blank(4, 3, device=device)
    narrow = factors(4, 48, device)[1]
    crossed = blank(1, 3, 4, 32, device=device).mT
    inside = values.view(torch.int32)[:, :, 0]
    for message, changes in [
        ("d: expected a pair", {"d": (values,)}),
        ("d: expected type e4m3", {"d": (values.bfloat16(), words)}),
        (r"d: expected shape \[4, 3, 128\]", {"d": (values[:3], words)}),
        (
            "d: expected a last axis that is a multiple",
            {"b": narrow, "d": (values[..., :48], words)},
        ),
        ("d's scales: expected type i32", {"d": (values, words.float())}),
        (r"d's scales: expected shape \[4, 3\]", {"d": (values, blank(1, 3, 128, device=device))}),
        (r"d's scales: expected shape \[1, 3, 128\]", {"use_128x4_sfd_layout": True}),
        ("d's scales: expected last two axes", {"d": (values, crossed)}),
        ("d's scales: expected memory of its own", {"d": (values, inside)}),
        ("use_128x4_sfd_layout: expected", {"d": values, "use_128x4_sfd_layout": True}),
        ("b's scales: expected shape", {"recipe": (1, 128, 128)}),
    ]:
        arguments = {"a": a, "b": b, "d": (values, words), "recipe": (1, 1, 128), **changes}
        with pytest.raises(InvalidArgumentError, match=f"^{message}"):
            deep_gemm.fp8_einsum(EXPR, **arguments)
    assert values.float().eq(1).all()
    assert words.eq(UNTOUCHED).all()
