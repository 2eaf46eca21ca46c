"""An FP8 linear layer, on the GPU if there is one."""

import torch

import ferrogemm

device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(64, 2048, dtype=torch.bfloat16, device=device)
weight = torch.randn(512, 2048, dtype=torch.bfloat16, device=device)
bias = torch.randn(512, dtype=torch.bfloat16, device=device)

fp8_weight = ferrogemm.quantize(weight, "block")  # Once, with a scale for each 128x128.
y = ferrogemm.gemm(ferrogemm.quantize(x), fp8_weight.T, bias=bias)

unquantized = ferrogemm.gemm(x, weight.T, bias=bias, out_dtype=torch.float32)
error = (y - unquantized).norm() / unquantized.norm()
print(f"{tuple(y.shape)} {y.dtype} on {y.device}; FP8 differs from BF16 by {error:.1%}")
