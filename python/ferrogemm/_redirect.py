"""Makes `import deep_gemm` give `ferrogemm.deep_gemm`.

`ferrogemm run` loads this file by its path as each interpreter starts, so it imports little.
"""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

NAME = "deep_gemm"
TARGET = "ferrogemm.deep_gemm"


class Redirect:
    """A finder and its loader. Probing for the name imports nothing."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != NAME:
            return None
        return ModuleSpec(name, self, origin=TARGET, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        alias()


def alias() -> None:
    """Enters the package and its submodules under their other names, so that none loads twice."""
    importlib.import_module(TARGET)
    for name, module in list(sys.modules.items()):
        if name == TARGET or name.startswith(TARGET + "."):
            sys.modules[NAME + name[len(TARGET) :]] = module
