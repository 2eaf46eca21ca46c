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
        from vllm import envs

        from .loader import register_loaders

        # Its value is then part of the key of vLLM's compiled graphs, and reaches Ray's workers.
        envs.environment_variables[SWITCH] = lambda: VERSION
        register_loaders()
    except (ImportError, AttributeError, TypeError) as misfit:
        logger.warning(
            "ferrogemm %s does not fit vLLM %s, which keeps its own kernels: %s",
            *(VERSION, vllm.__version__, misfit),
        )
