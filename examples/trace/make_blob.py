"""Writes the synthetic weight scales and group offsets that the workloads name."""

from pathlib import Path

import torch
from safetensors.torch import save_file

torch.manual_seed(0)
# Scales of about 1 / sqrt(K) keep the outputs near 1, which the default tolerance assumes.
tensors = {
    "dense_scales": (torch.rand(40, 16) + 0.5) / 64,
    "grouped_scales": (torch.rand(8, 12, 16) + 0.5) / 64,
}
for rows in (16, 200, 4096):
    inner = torch.randint(rows + 1, [7]).sort().values.tolist()
    tensors[f"offsets_{rows}"] = torch.tensor([0, *inner, rows], dtype=torch.int32)
save_file(tensors, Path(__file__).parent / "blob/synthetic.safetensors")
