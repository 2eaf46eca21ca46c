"""A forward product and a weight gradient, written as for DeepGEMM."""

import torch

from ferrogemm import deep_gemm

device = "cuda" if torch.cuda.is_available() else "cpu"
tokens, inputs, outputs = 256, 1024, 512
x = torch.randn(tokens, inputs, dtype=torch.bfloat16, device=device)
weight = torch.randn(outputs, inputs, dtype=torch.bfloat16, device=device)

y = torch.empty(tokens, outputs, dtype=torch.bfloat16, device=device)
deep_gemm.fp8_gemm_nt(
    deep_gemm.per_token_cast_to_fp8(x, use_ue8m0=False),
    deep_gemm.per_block_cast_to_fp8(weight, use_ue8m0=False),
    y,
)

# The gradient sums over tokens, so both operands are scaled down their columns.
y_gradient = torch.randn_like(y)
weight_gradient = torch.zeros(outputs, inputs, dtype=torch.float32, device=device)
deep_gemm.fp8_gemm_tn(
    deep_gemm.per_channel_cast_to_fp8(y_gradient, use_ue8m0=False),
    deep_gemm.per_channel_cast_to_fp8(x, use_ue8m0=False),
    weight_gradient,
    c=weight_gradient,
    recipe=(1, 1, 128),
)

expected = y_gradient.float().T @ x.float()
error = (weight_gradient - expected).norm() / expected.norm()
print(f"The FP8 weight gradient differs from FP32 by {error:.1%}")
