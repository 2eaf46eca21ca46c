"""`ferrogemm.patch_transformers`."""

from __future__ import annotations

from ..._errors import UnavailableError


def patch_transformers() -> None:
    """Makes transformers run its FP8 models, dense and MoE, on ferrogemm's kernels.

    Call it before `from_pretrained`. It holds for the rest of the process, on a GPU or the CPU.
    """
    try:
        from . import layers, loading
    except ImportError as error:
        message = f"patch_transformers is written for transformers 5.17; install that ({error})"
        raise UnavailableError(message) from error
    layers.install()
    loading.install()
