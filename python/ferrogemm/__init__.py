"""Tensor-core kernels for large language models, on torch tensors.

Importing this package touches neither CUDA nor torch.
"""

from ._errors import (
    ArgumentTypeError,
    Error,
    InvalidArgumentError,
    OutOfMemoryError,
    UnavailableError,
    UnsupportedError,
)
from ._native import VERSION as _VERSION
from ._native import Settings, dequantize, einsum, gemm, grouped_gemm
from ._quantize import Quantized, quantize

__version__: str = _VERSION

__all__ = [
    "ArgumentTypeError",
    "Error",
    "InvalidArgumentError",
    "OutOfMemoryError",
    "Quantized",
    "Settings",
    "UnavailableError",
    "UnsupportedError",
    "dequantize",
    "einsum",
    "gemm",
    "grouped_gemm",
    "quantize",
]
