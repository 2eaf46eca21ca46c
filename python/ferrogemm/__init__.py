"""Tensor-core kernels for large language models, on torch tensors and other DLPack arrays.

Importing this package touches neither CUDA nor torch.
"""

# ruff: noqa: F403

import importlib as _importlib
import types as _types
import typing as _typing

from ._errors import ArgumentTypeError as ArgumentTypeError
from ._errors import CheckpointError as CheckpointError
from ._errors import CompileError as CompileError
from ._errors import Error as Error
from ._errors import InvalidArgumentError as InvalidArgumentError
from ._errors import OutOfMemoryError as OutOfMemoryError
from ._errors import UnavailableError as UnavailableError
from ._errors import UnsupportedError as UnsupportedError
from ._native import VERSION as _VERSION
from ._native import Format as Format
from ._native import Settings as Settings
from ._ops.activate import *
from ._ops.attention import *
from ._ops.delta_net import *
from ._ops.dequantize import *
from ._ops.einsum import *
from ._ops.embedding import *
from ._ops.gemm import *
from ._ops.grouped import *
from ._ops.indexer import *
from ._ops.k_grouped import *
from ._ops.moe import *
from ._ops.quantize import *
from ._ops.rms_norm import *
from ._ops.rope import *
from ._ops.route import *
from ._ops.sampling import *
from ._page_table import PageTable as PageTable
from ._pickles import keep_released_modules as _keep_released_modules
from ._tracing import watch_for_compiler as _watch_for_compiler

if _typing.TYPE_CHECKING:
    from . import nn as nn
    from ._models.ahead import wait_for_kernels as wait_for_kernels
    from ._models.checkpoint import load_checkpoint as load_checkpoint
    from ._models.linear import linear as linear
    from ._models.optimize import optimize_model as optimize_model
    from ._models.policy import Policy as Policy
    from ._models.repack import repack as repack
    from ._models.report import LayerReport as LayerReport
    from ._models.report import ModelReport as ModelReport
    from ._models.transformers import patch_transformers as patch_transformers
else:
    # Type checkers cannot follow this, and read the imports instead.
    __all__ = sorted(
        name
        for name, value in globals().items()
        if not name.startswith("_") and not isinstance(value, _types.ModuleType)
    )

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
        "repack": "._models.repack",
        "wait_for_kernels": "._models.ahead",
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


_keep_released_modules()
_watch_for_compiler()

__version__: str = _VERSION
