"""DeepGEMM's process-wide switches."""

from __future__ import annotations

import operator
import os
import threading
from collections.abc import Sequence
from typing import Any

import torch

from .._errors import InvalidArgumentError
from .._native import Settings

__all__ = [
    "get_compile_mode",
    "get_deterministic_algorithms",
    "get_num_sms",
    "get_pdl",
    "get_tc_util",
    "set_block_size_multiple_of",
    "set_compile_mode",
    "set_ignore_compile_dims",
    "set_num_sms",
    "set_pdl",
    "set_tc_util",
    "use_deterministic_algorithms",
]

_CORES = os.cpu_count() or 1
_LARGEST = 2**31 - 1


def _vllm_wants_invariance() -> bool:
    return os.environ.get("VLLM_BATCH_INVARIANT", "").strip().lower() in ("1", "true")


# What each product of this package runs under. Setters replace it whole.
current = Settings(batch_invariant=_vllm_wants_invariance())
# The same for casts and layout helpers, whose results callers use in compile mode too.
launching = current
# The same for products that must sum along K in one run.
unsplit = Settings(batch_invariant=True)

_changing = threading.Lock()
_tc_util = 100


def _change(**changes: Any) -> None:
    global current, launching, unsplit
    with _changing:
        fields = {**current.__getnewargs_ex__()[1], **changes}
        current, launching = Settings(**fields), Settings(**{**fields, "compile_only": False})
        unsplit = Settings(**{**fields, "batch_invariant": True})


def _checked(name: str, value: Any, least: int, most: int = _LARGEST) -> int:
    if hasattr(value, "__index__") and least <= operator.index(value) <= most:
        return operator.index(value)
    raise InvalidArgumentError(f"{name}: expected an int from {least} to {most}, got {value!r}")


def set_num_sms(new_num_sms: int) -> None:
    """Limits the multiprocessors that a GEMM may occupy. Zero lifts the limit."""
    _change(sm_limit=_checked("new_num_sms", new_num_sms, 0) or None)


def get_num_sms() -> int:
    """The limit if one is set, else the current GPU's multiprocessors, or the CPU's cores."""
    if current.sm_limit is not None:
        return current.sm_limit
    if not torch.cuda.is_available():
        return _CORES
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)


def set_pdl(new_enable_pdl: bool) -> None:
    """Turns programmatic dependent launch on or off. It starts on."""
    _change(dependent_launch=bool(new_enable_pdl))


def get_pdl() -> bool:
    """Whether programmatic dependent launch is on."""
    return current.dependent_launch


def set_compile_mode(new_compile_mode: int) -> None:
    """In mode 1, a product on a GPU compiles and loads its kernels, but launches none."""
    _change(compile_only=bool(_checked("new_compile_mode", new_compile_mode, 0, 1)))


def get_compile_mode() -> int:
    """0, or 1 while products only compile."""
    return int(current.compile_only)


def use_deterministic_algorithms(enabled: bool = True) -> None:
    """Turns batch-invariant mode on or off. Under `VLLM_BATCH_INVARIANT=1` it stays on."""
    _change(batch_invariant=bool(enabled) or _vllm_wants_invariance())


def get_deterministic_algorithms() -> bool:
    """Whether a row's bits are independent of the other rows. Results repeat either way."""
    return current.batch_invariant


def set_tc_util(new_tc_util: int) -> None:
    """Notes a percentage, with zero for 100. No kernel idles its tensor cores on purpose."""
    global _tc_util
    _tc_util = _checked("new_tc_util", new_tc_util, 0, 100) or 100


def get_tc_util() -> int:
    """The percentage that was last set."""
    return _tc_util


def set_ignore_compile_dims(new_value: bool) -> None:
    """Changes nothing: no kernel is specialised for M, N or K in the first place."""


def set_block_size_multiple_of(new_value: int | Sequence[int]) -> None:
    """Changes nothing: no result depends on where tiles end."""
    is_pair = isinstance(new_value, (tuple, list)) and len(new_value) == 2
    for multiple in new_value if is_pair else [new_value]:  # type: ignore[union-attr]
        _checked("new_value", multiple, 1)
