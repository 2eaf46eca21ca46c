"""Tensor-core kernels for large language models, on torch tensors and other DLPack arrays.

Importing this package touches neither CUDA nor torch.
"""

import importlib as _importlib
import typing as _typing

from ._errors import (
    ArgumentTypeError,
    CheckpointError,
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

if _typing.TYPE_CHECKING:
    from . import nn as nn
    from ._models.checkpoint import load_checkpoint as load_checkpoint
    from ._models.linear import linear as linear
    from ._models.optimize import optimize_model as optimize_model
    from ._models.policy import Policy as Policy
    from ._models.report import LayerReport as LayerReport
    from ._models.report import ModelReport as ModelReport
    from ._models.transformers import patch_transformers as patch_transformers
else:
    # These need torch, so they are loaded on first use, and `import *` leaves them out.
    _ON_FIRST_USE = {
        "LayerReport": "._models.report",
        "ModelReport": "._models.report",
        "Policy": "._models.policy",
        "linear": "._models.linear",
        "load_checkpoint": "._models.checkpoint",
        "nn": ".nn",
        "optimize_model": "._models.optimize",
        "patch_transformers": "._models.transformers",
    }

    def __getattr__(name: str) -> object:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            module = _importlib.import_module(_ON_FIRST_USE[name], __name__)
        except ModuleNotFoundError as error:
            raise UnavailableError(f"install {error.name} to use {__name__}.{name}") from error
        globals()[name] = module if name == "nn" else getattr(module, name)
        return globals()[name]


_watch_for_compiler()

__version__: str = _VERSION

__all__ = [
    "ArgumentTypeError",
    "CheckpointError",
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
