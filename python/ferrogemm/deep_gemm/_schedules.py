"""The metadata that callers make for the logits calls, keep, and pass on as `schedule_meta`.

It holds zeros. The kernels divide their work by the bounds that they read at each launch, so there
is no schedule that could go stale.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._errors import InvalidArgumentError
from ._arguments import check_count, check_indices

__all__ = [
    "get_mqa_logits_metadata",
    "get_mqa_logits_metadata_legacy",
    "get_paged_mqa_logits_metadata",
]

_LARGEST_COUNT = 1 << 20
_MOST_KEYS = 2**31 - 1


def get_mqa_logits_metadata(
    cu_seq_len_k_start: Tensor, cu_seq_len_k_end: Tensor, num_kv_tokens: int, num_heads: int
) -> Tensor:
    """An int32 vector for `fp8_fp4_mqa_logits`. Its length is the same for all arguments."""
    check_indices("cu_seq_len_k_start", cu_seq_len_k_start)
    check_indices("cu_seq_len_k_end", cu_seq_len_k_end)
    if cu_seq_len_k_end.shape != cu_seq_len_k_start.shape:
        expected, found = list(cu_seq_len_k_start.shape), list(cu_seq_len_k_end.shape)
        raise InvalidArgumentError(f"cu_seq_len_k_end: expected shape {expected}, got {found}")
    check_count("num_kv_tokens", num_kv_tokens, 0, _MOST_KEYS)
    check_count("num_heads", num_heads, 1, _LARGEST_COUNT)
    return cu_seq_len_k_start.new_zeros(1, dtype=torch.int32)


get_mqa_logits_metadata_legacy = get_mqa_logits_metadata


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """An int32 [num_sms + 1, 2] tensor for the paged calls."""
    check_indices("context_lens", context_lens)
    if indices is not None:
        check_indices("indices", indices)
    check_count("block_kv", block_kv, 1, _LARGEST_COUNT)
    check_count("num_sms", num_sms, 1, _LARGEST_COUNT)
    return context_lens.new_zeros(num_sms + 1, 2, dtype=torch.int32)
