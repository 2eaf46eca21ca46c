"""Indexer logits, in the argument orders of DeepGEMM 2.1, 2.6 and the engines' forks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._errors import ArgumentTypeError
from .._native import deep_gemm_logits
from . import _settings
from ._arguments import is_count, pair
from ._fp4 import as_bytes

if TYPE_CHECKING:
    from .._native import Operand, Pair

    Queries = Tensor | Sequence[Tensor | None]

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_mqa_logits_legacy",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
]

_OTHER_SPELLINGS = {"ks": "cu_seq_len_k_start", "ke": "cu_seq_len_k_end"}
_BOUNDS = tuple(_OTHER_SPELLINGS.values())
_RANGED = (*_BOUNDS, "clean_logits", "max_seqlen_k", "logits_dtype")
_RANGED_IN_VLLM = (*_BOUNDS, "max_seqlen_k", "logits_dtype", "schedule_meta")
_RANGED_IN_SGLANG = (*_BOUNDS, "max_seqlen_k", "schedule_meta")
_PAGED = ("clean_logits", "logits_dtype", "indices")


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


def _queries(q: Queries) -> Operand:
    values, scales = (q, None) if isinstance(q, Tensor) else pair("q", q)
    return values if scales is None else (as_bytes(values), scales)


def _widened(weights: Tensor) -> Tensor:
    is_bf16 = isinstance(weights, Tensor) and weights.dtype is torch.bfloat16
    return weights.float() if is_bf16 else weights


def _is_array_or_none(option: object) -> bool:
    """A scalar tensor is neither, since it could be meant as a flag or a count."""
    return option is None or (isinstance(option, Tensor) and option.dim() > 0)


def _in_forks_type(weights: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """The forks have no `clean_logits`, and SGLang's gives logits of the weights' type."""
    if "clean_logits" not in options and getattr(weights, "dtype", None) is torch.bfloat16:
        options.setdefault("logits_dtype", torch.bfloat16)
    return options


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
    values, scales = pair("kv", kv)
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

    After the two bounds come (clean_logits, max_seqlen_k, logits_dtype), or in the forks
    (max_seqlen_k, logits_dtype, schedule_meta) or (max_seqlen_k, schedule_meta). Their types tell
    which. In the forks' forms, BF16 weights make BF16 the default type.
    """
    options = args[len(_BOUNDS) :]
    names: Sequence[str] = _RANGED
    # A tensor is refused as a count, but would pass for a flag.
    counts = [is_count(option) or isinstance(option, Tensor) for option in options[:2]]
    if counts[:1] == [True] and "max_seqlen_k" not in kwargs:
        if len(options) == 2 and _is_array_or_none(options[1]):
            names = _RANGED_IN_SGLANG
        elif counts[1:] != [True]:
            names = _RANGED_IN_VLLM
    named = _by_name(names, args, kwargs)
    if "max_seqlen_k" in named:
        named = _in_forks_type(weights, named)
    return _ranged_logits(q, kv, weights, **named)


def fp8_fp4_mqa_logits_legacy(
    q: Queries, kv: Pair, weights: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """SGLang's name for the arguments of 2.6, which `schedule_meta` may follow."""
    return _ranged_logits(q, kv, weights, **_by_name((*_RANGED, "schedule_meta"), args, kwargs))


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

    The last arguments are (clean_logits, logits_dtype, indices), or in the forks (logits_dtype,
    indices) or (indices,). In those forms, `indices` and BF16 weights make BF16 the default type.
    """
    names: Sequence[str] = _PAGED
    if args and isinstance(args[0], torch.dtype):
        names = _PAGED[1:]
    elif len(args) == 1 and _is_array_or_none(args[0]) and "indices" not in kwargs:
        names = _PAGED[2:]
    options = _by_name(names, args, kwargs)
    if options.get("indices") is not None:
        options = _in_forks_type(weights, options)
    tensors = kv_cache, block_table, context_lens
    return _paged_logits(q, weights, tensors, max_context_len, **options)
