"""What DeepGEMM's answers depend on besides their arguments."""

from __future__ import annotations

import torch
from torch import Tensor


def arch_major(tensor: Tensor | None = None) -> int | None:
    """The major compute capability of the tensor's GPU, else of the current one, if there is one."""
    if tensor is not None and tensor.is_cuda:
        return torch.cuda.get_device_capability(tensor.device)[0]
    return torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else None
