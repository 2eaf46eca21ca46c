"""DeepGEMM's process-wide switches."""

from __future__ import annotations

import os

import torch

from .._native import Settings

__all__ = ["get_num_sms", "get_pdl", "set_num_sms", "set_pdl"]

# What each call of this package runs under. Setters replace it whole.
current = Settings()


def set_num_sms(new_num_sms: int) -> None:
    """Limits the multiprocessors that a GEMM may occupy. Zero lifts the limit."""
    global current
    current = Settings(sm_limit=new_num_sms or None, dependent_launch=current.dependent_launch)


def get_num_sms() -> int:
    """The limit if one is set, else the current GPU's multiprocessors, or the CPU's cores."""
    if current.sm_limit is not None:
        return current.sm_limit
    if not torch.cuda.is_available():
        return os.cpu_count() or 1
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)


def set_pdl(new_enable_pdl: bool) -> None:
    """Turns programmatic dependent launch on or off. It starts on."""
    global current
    current = Settings(sm_limit=current.sm_limit, dependent_launch=bool(new_enable_pdl))


def get_pdl() -> bool:
    """Whether programmatic dependent launch is on."""
    return current.dependent_launch
