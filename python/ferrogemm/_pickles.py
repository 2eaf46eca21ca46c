"""Keeps classes where release 0.1.0 had them, since pickles and torch's allowlists name modules."""

import sys
from types import ModuleType

from ._ops import indexer, quantize, route

_RELEASED: dict[str, tuple[ModuleType, list[type]]] = {
    "ferrogemm._indexer": (indexer, [indexer.PagedKeys, indexer.RangedKeys]),
    "ferrogemm._quantize": (quantize, [quantize.Quantized, quantize.TensorScaled]),
    "ferrogemm._route": (route, [route.Routing]),
}


def keep_released_modules() -> None:
    for name, (module, classes) in _RELEASED.items():
        sys.modules[name] = module
        for cls in classes:
            cls.__module__ = name
