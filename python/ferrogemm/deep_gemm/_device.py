"""What DeepGEMM's answers depend on besides their arguments."""

from __future__ import annotations

import torch
from torch import Tensor

is_compiling = getattr(torch.compiler, "is_compiling", lambda: False)


def arch_major(tensor: Tensor | None = None) -> int | None:
    """The major compute capability of the tensor's GPU, else of the current one, if any."""
    if tensor is not None and tensor.is_cuda:
        return torch.cuda.get_device_capability(tensor.device)[0]
    return torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else None


def may_read_back(tensor: Tensor) -> bool:
    """Whether the host may wait for the tensor's values, which no graph can do."""
    return not (is_compiling() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()))
