"""Makes a workload's tensors. Random ones are distributed as flashinfer-bench's are."""

from __future__ import annotations

import math
import os
from typing import Any

import torch

Spec = dict[str, Any]


def dtype_of(spec: Spec) -> torch.dtype:
    name = spec["dtype"]
    dtype: torch.dtype = getattr(torch, "float4_e2m1fn_x2" if name == "float4_e2m1" else name)
    return dtype


def make(specs: list[Spec], measure: str, device: torch.device) -> dict[str, Any]:
    inputs = {spec["name"]: make_one(spec, device) for spec in specs}
    random = {spec["name"] for spec in specs if "value" not in spec and "file" not in spec}
    replacements = {}
    if measure == "draws":
        replacements = {"probs": inputs["probs"].softmax(-1)}
    elif measure == "sorted_scores":
        _, cache, _, lengths, table = inputs
        replacements = dict(zip([cache, lengths, table], paged_keys(inputs[cache], inputs[table])))
    return {
        name: replacements.get(name, old) if name in random else old for name, old in inputs.items()
    }


def make_one(spec: Spec, device: torch.device) -> Any:
    if "value" in spec:
        return float(spec["value"]) if isinstance(spec["value"], str) else spec["value"]
    tensor = stored(spec).to(device) if "file" in spec else random_tensor(spec, device)
    return tensor.item() if spec["shape"] is None else tensor


def stored(spec: Spec) -> torch.Tensor:
    shape, dtype = spec["shape"] or [], dtype_of(spec)
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    data = bytearray(math.prod(shape) * dtype.itemsize)
    with open(os.fsdecode(bytes(spec["file"])), "rb") as file:
        file.seek(spec["offset"])
        file.readinto(data)
    return torch.frombuffer(data, dtype=torch.uint8).view(dtype).reshape(shape)


def random_tensor(spec: Spec, device: torch.device) -> torch.Tensor:
    shape, dtype = spec["shape"] or [], dtype_of(spec)
    if spec["dtype"] == "float4_e2m1":
        return torch.randint(256, shape, dtype=torch.uint8, device=device).view(dtype)
    if spec["dtype"].startswith("float8"):
        return torch.randn(shape, device=device).clamp_(-2, 2).to(dtype)
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=dtype, device=device)
    low, high = {torch.bool: (0, 2), torch.int8: (-128, 128)}.get(dtype, (-1024, 1024))
    return torch.randint(low, high, shape, dtype=dtype, device=device)


def paged_keys(cache: torch.Tensor, table: torch.Tensor) -> list[torch.Tensor]:
    """A cache, lengths and a block table of these shapes. Random bytes would be none of them."""
    pages, page_size, _, width = cache.shape
    batch, listed = table.shape
    device = cache.device
    keys = torch.randn(pages, page_size * (width - 4), device=device).to(torch.float8_e4m3fn)
    scales = torch.rand(pages, page_size, device=device) + 0.5
    packed = torch.cat([keys.view(torch.int8), scales.view(torch.int8)], 1).view(cache.shape)
    lengths = torch.randint(listed * page_size + 1, [batch], dtype=torch.int32, device=device)
    order = torch.rand(batch, max(pages, listed), device=device).argsort(1)
    return [packed, lengths, (order[:, :listed] % pages).to(table.dtype)]


def poisoned(spec: Spec, device: torch.device) -> torch.Tensor:
    """An output to fill. Fresh memory might hold the reference's result, and hide an omission."""
    shape, dtype = spec["shape"] or [], dtype_of(spec)
    byte = 1 if dtype == torch.bool else 0xFF if dtype.is_floating_point else 0x55
    size = math.prod(shape) * dtype.itemsize
    return torch.full([size], byte, dtype=torch.uint8, device=device).view(dtype).reshape(shape)
