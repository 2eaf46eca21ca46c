"""The entry point that each of vLLM's processes calls. Only the modules beside it import vLLM."""

import logging

from ..._native import VERSION
from ..switch import is_on

SWITCH = "VLLM_USE_FERROGEMM"
# vLLM shows only the records of its own loggers.
logger = logging.getLogger("vllm.ferrogemm")


def register() -> None:
    if not is_on(SWITCH):
        return
    import vllm

    try:
        from .loader import register_loaders

        register_loaders()
    except (ImportError, AttributeError, TypeError, ValueError) as misfit:
        logger.warning(
            "ferrogemm %s does not fit vLLM %s, which keeps its own kernels: %s",
            *(VERSION, vllm.__version__, misfit),
        )
