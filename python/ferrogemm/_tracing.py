"""Loads the support for torch.compile once something imports torch's compiler.

That import takes seconds, so a program that never compiles must not pay for it.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
import warnings
from importlib.machinery import ModuleSpec
from typing import Any

_COMPILER = "torch._dynamo"


def _load_support() -> None:
    try:
        importlib.import_module("._compiled", __package__).register()
    except Exception as error:
        # This runs inside somebody else's import, which has to succeed.
        warnings.warn(f"torch.compile will not trace ferrogemm's calls: {error!r}", stacklevel=2)


class _Watcher:
    """Finds the compiler through the other finders, and stands in for its loader until it runs."""

    def __init__(self) -> None:
        self.is_searching = False
        self.loader: Any = None

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != _COMPILER or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is None:
            return None
        self.loader, spec.loader = spec.loader, self
        return spec  # type: ignore[no-any-return]

    def create_module(self, spec: ModuleSpec) -> Any:
        return self.loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        _load_support()


def watch_for_compiler() -> None:
    if _COMPILER in sys.modules:
        _load_support()
    else:
        sys.meta_path.insert(0, _Watcher())
