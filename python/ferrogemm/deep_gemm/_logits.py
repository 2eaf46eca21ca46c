"""Indexer logits, in the argument orders of DeepGEMM 2.1, 2.6 and the engines' forks."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._errors import ArgumentTypeError, InvalidArgumentError
from .._native import deep_gemm_logits
from . import _settings
from ._fp4 import as_bytes

if TYPE_CHECKING:
    from .._native import Operand, Pair

    Queries = Tensor | Sequence[Tensor | None]

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_paged_mqa_logits_metadata",
]

_OTHER_SPELLINGS = {"ks": "cu_seq_len_k_start", "ke": "cu_seq_len_k_end"}
_BOUNDS = tuple(_OTHER_SPELLINGS.values())
_RANGED = (*_BOUNDS, "clean_logits", "max_seqlen_k", "logits_dtype")
_RANGED_IN_FORKS = (*_BOUNDS, "max_seqlen_k", "logits_dtype", "schedule_meta")
_LARGEST_COUNT = 1 << 20


def _by_name(names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    if len(args) > len(names):
        raise ArgumentTypeError(f"too many arguments: the last one is {names[-1]}")
    named = dict(zip(names, args))
    for spelling, value in kwargs.items():
        name = _OTHER_SPELLINGS.get(spelling, spelling)
        if name in named:
            raise ArgumentTypeError(f"{name}: expected one value, got two")
        named[name] = value
    return named


def _pair(name: str, pair: object) -> Sequence[Any]:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        found = type(pair).__name__
        raise ArgumentTypeError(f"{name}: expected a pair (values, scales), got {found}")
    return pair


def _is_count(option: object) -> bool:
    """NumPy's integers count too."""
    return isinstance(option, Integral) and not isinstance(option, bool)


def _queries(q: Queries) -> Operand:
    values, scales = (q, None) if isinstance(q, Tensor) else _pair("q", q)
    return values if scales is None else (as_bytes(values), scales)


def _widened(weights: Tensor) -> Tensor:
    is_bf16 = isinstance(weights, Tensor) and weights.dtype is torch.bfloat16
    return weights.float() if is_bf16 else weights


def _ranged_logits(
    q: Queries,
    kv: Pair,
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool | None = None,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
    schedule_meta: Tensor | None = None,
) -> Tensor:
    values, scales = _pair("kv", kv)
    keys = False, (as_bytes(values), scales, cu_seq_len_k_start, cu_seq_len_k_end)
    cleans = not max_seqlen_k if clean_logits is None else bool(clean_logits)
    return deep_gemm_logits(
        _queries(q),
        _widened(weights),
        keys,
        max_seqlen_k,
        cleans,
        logits_dtype,
        _settings.current,
    )


def fp8_mqa_logits(q: Tensor, kv: Pair, weights: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """FP32 logits of q [S, H, D] against kv = (values [N, D], scales [N]).

    Further arguments: cu_seq_len_k_start, cu_seq_len_k_end, clean_logits=True, max_seqlen_k=0.
    With `max_seqlen_k`, column 0 is each row's start, and cleaning is off unless asked for.
    """
    return _ranged_logits(q, kv, weights, **_by_name(_RANGED, args, kwargs))


def fp8_fp4_mqa_logits(q: Queries, kv: Pair, weights: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """As `fp8_mqa_logits`, where q may be (E4M3, None) or (E4M3 or FP4, scales).

    After the two bounds come either (clean_logits, max_seqlen_k, logits_dtype) or
    (max_seqlen_k, logits_dtype, schedule_meta). Their types tell which.
    """
    options = args[len(_BOUNDS) :]
    # A tensor is refused as a count, but would pass for a flag.
    counts = [_is_count(option) or isinstance(option, Tensor) for option in options[:2]]
    is_fork = counts in ([True], [True, False]) and "max_seqlen_k" not in kwargs
    names = _RANGED_IN_FORKS if is_fork else _RANGED
    return _ranged_logits(q, kv, weights, **_by_name(names, args, kwargs))


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """The int32 [num_sms + 1, 2] tensor that callers keep and pass on as `schedule_meta`.

    It holds zeros. The kernel divides its work by the lengths that it reads at each launch, so
    there is no schedule that could go stale.
    """
    for name, tensor in (("context_lens", context_lens), ("indices", indices)):
        if name == "indices" and tensor is None:
            continue
        if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.int32, torch.int64):
            found = getattr(tensor, "dtype", type(tensor).__name__)
            raise ArgumentTypeError(f"{name}: expected an int32 or int64 tensor, got {found}")
    for name, count in (("block_kv", block_kv), ("num_sms", num_sms)):
        if not _is_count(count) or not 1 <= count <= _LARGEST_COUNT:
            expected = f"an int from 1 to {_LARGEST_COUNT}"
            raise InvalidArgumentError(f"{name}: expected {expected}, got {count!r}")
    return context_lens.new_zeros(num_sms + 1, 2, dtype=torch.int32)


def _paged_logits(
    q: Queries,
    weights: Tensor,
    tensors: tuple[Tensor, Tensor, Tensor],
    max_context_len: int,
    clean_logits: bool = False,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
) -> Tensor:
    return deep_gemm_logits(
        _queries(q),
        _widened(weights),
        (True, (*tensors, indices)),
        max_context_len,
        bool(clean_logits),
        logits_dtype,
        _settings.current,
    )


def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """FP32 logits [B * next_n, max_context_len] of q [B, next_n, H, D] against a paged cache."""
    tensors = kv_cache, block_table, context_lens
    return _paged_logits(q, weights, tensors, max_context_len, clean_logits, indices=indices)


def fp8_fp4_paged_mqa_logits(
    q: Queries,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """As `fp8_paged_mqa_logits`, where q may be (E4M3, None) or (E4M3 or FP4, scales).

    The last arguments are (clean_logits, logits_dtype, indices), or those without the first.
    """
    names = ("clean_logits", "logits_dtype", "indices")
    starts_with_type = bool(args) and isinstance(args[0], torch.dtype)
    options = _by_name(names[starts_with_type:], args, kwargs)
    tensors = kv_cache, block_table, context_lens
    return _paged_logits(q, weights, tensors, max_context_len, **options)
