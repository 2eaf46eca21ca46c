"""`ferrogemm.patch_transformers`."""

from __future__ import annotations

from ..._errors import ArgumentTypeError, UnavailableError

_OLDEST, _NEWEST = (5, 17), (5, 27)


def patch_transformers(*, fuse_norms: bool = True) -> None:
    """Makes transformers run FP8 and four-bit models, dense and MoE, on ferrogemm's kernels.

    Call it before `from_pretrained`. It holds for the rest of the process, on a GPU or the CPU.
    A release of transformers that it cannot work with raises `UnavailableError`. `fuse_norms` is
    as in `Policy`, for the models that are loaded from now on.
    """
    if not isinstance(fuse_norms, bool):
        raise ArgumentTypeError(f"fuse_norms: expected a bool, got {fuse_norms!r}")
    known = "{}.{} to {}.{}".format(*_OLDEST, *_NEWEST)
    try:
        import transformers
        from packaging.version import Version

        from . import hooks, quantizer, trial
    except ImportError as error:
        message = f"patch_transformers needs transformers, tested from {known} ({error})"
        raise UnavailableError(message) from error
    quantizer.Quantizer.fuses_norms = fuse_norms
    if not hooks.install() or _OLDEST <= Version(transformers.__version__).release[:2] <= _NEWEST:
        return
    try:
        trial.run()
    except Exception as error:
        hooks.uninstall()
        problem = f"patch_transformers does not work with transformers {transformers.__version__}"
        raise UnavailableError(f"{problem}. Install one from {known} ({error!r})") from error
