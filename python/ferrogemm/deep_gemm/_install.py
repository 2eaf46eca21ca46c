"""Taking DeepGEMM's place in this process."""

import sys

from .._errors import Error
from .._redirect import NAME, TARGET, alias

__all__ = ["install"]


def install() -> None:
    """Makes `import deep_gemm` give this package, here and in forked children. No file changes.

    Processes that are spawned start afresh; `ferrogemm run` covers those too.
    """
    present = sys.modules.get(NAME)
    if present is not None and present is not sys.modules[TARGET]:
        raise Error(f"{present!r} is already imported. Call install() first, or use ferrogemm run")
    alias()
