"""Tensor-core kernels for large language models, on torch tensors and other DLPack arrays.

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
from ._indexer import PagedKeys, RangedKeys, indexer_logits, indexer_topk
from ._native import VERSION as _VERSION
from ._native import (
    Settings,
    attention,
    dequantize,
    einsum,
    gemm,
    grouped_gemm,
    k_grouped_gemm,
    moe,
)
from ._quantize import Quantized, TensorScaled, quantize
from ._route import Routing, route
from ._tracing import watch_for_compiler as _watch_for_compiler

_watch_for_compiler()

__version__: str = _VERSION

__all__ = [
    "ArgumentTypeError",
    "Error",
    "InvalidArgumentError",
    "OutOfMemoryError",
    "PagedKeys",
    "Quantized",
    "RangedKeys",
    "Routing",
    "Settings",
    "TensorScaled",
    "UnavailableError",
    "UnsupportedError",
    "attention",
    "dequantize",
    "einsum",
    "gemm",
    "grouped_gemm",
    "indexer_logits",
    "indexer_topk",
    "k_grouped_gemm",
    "moe",
    "quantize",
    "route",
]
