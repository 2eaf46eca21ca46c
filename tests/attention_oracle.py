"""Attention in float64, and the error of torch's half-precision attention as the limit of ours."""

import math

import torch
from torch.nn.functional import pad, scaled_dot_product_attention


def attend(
    query, key, value, *, scale=None, is_causal=True, window=None, soft_cap=None, sinks=None
):
    """One sequence of [tokens, heads, head size] on the host, whose last query sees every key.

    Returns the exact result, its log-sum-exp, and torch's result in the query's type.
    """
    (tokens, heads, size), (keys, key_heads, value_size) = query.shape, value.shape
    scale = scale or size**-0.5
    # The heads that share keys become rows. One more key, of zeros, stands for the sink.
    rows = query.transpose(0, 1).reshape(key_heads, heads // key_heads * tokens, size)
    key, value = (
        pad(x.double().transpose(0, 1), (0, size - x.shape[2], 0, 1)) for x in (key, value)
    )
    products = rows.double() @ key.mT * scale
    scores = soft_cap * (products / soft_cap).tanh() if soft_cap else products.clone()
    by_head = scores.view(heads, tokens, keys + 1)
    age = torch.arange(keys - tokens, keys)[:, None] - torch.arange(keys + 1)
    if is_causal:
        by_head.masked_fill_((age < 0) | (age >= (window or math.inf)), -math.inf)
    by_head[..., -1] = -math.inf if sinks is None else sinks.cpu()[:, None]
    exact = scores.softmax(-1) @ value
    # torch has neither a cap nor sinks, but adds an FP32 mask to its scores.
    halves = (x.to(query.dtype)[None] for x in (rows, key, value))
    theirs = scaled_dot_product_attention(*halves, (scores - products).float()[None], scale=scale)
    exact, theirs = (
        x.nan_to_num().reshape(heads, tokens, size).transpose(0, 1)[..., :value_size]
        for x in (exact, theirs)
    )
    return exact, by_head.logsumexp(-1).T, theirs


def assert_accurate(results, sequences, lse_tolerance=2e-3, **options):
    """`results` are the output and the log-sum-exp of all `sequences`, token after token."""
    exact, exact_lse, theirs = map(torch.cat, zip(*(attend(*x, **options) for x in sequences)))
    out, lse = results[0].cpu().flatten(0, -3), results[1].cpu().flatten(0, -2)
    assert (out.shape, out.dtype) == (theirs.shape, theirs.dtype)
    for order in (2, math.inf):
        error, limit = (torch.linalg.vector_norm(x - exact, order).item() for x in (out, theirs))
        assert error <= 2 * limit
    assert not out[(exact == 0).all(-1)].any()
    torch.testing.assert_close(lse, exact_lse.float(), atol=lse_tolerance, rtol=0)
