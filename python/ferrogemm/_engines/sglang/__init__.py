"""The entry point that SGLang's processes call. Without the switch it imports none of SGLang."""

import logging

from ..._native import VERSION
from ..switch import is_on

logger = logging.getLogger("sglang.ferrogemm")


def register() -> None:
    if not is_on("SGLANG_USE_FERROGEMM"):
        return
    try:
        from .loader import register_hook

        register_hook()
    except (ImportError, AttributeError, TypeError) as misfit:
        report_misfit(misfit)


def report_misfit(misfit: Exception) -> None:
    import sglang

    logger.warning(
        "ferrogemm %s does not fit SGLang %s, which keeps its own kernels: %s",
        *(VERSION, sglang.__version__, misfit),
    )
