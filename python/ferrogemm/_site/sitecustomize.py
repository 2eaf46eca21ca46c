"""What Python runs at start-up under `ferrogemm run`, which puts this folder on PYTHONPATH."""

import importlib
import importlib.util
import os
import sys


def _redirect_deep_gemm(package: str) -> None:
    path = os.path.join(package, "_redirect.py")
    spec = importlib.util.spec_from_file_location("_ferrogemm_redirect", path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.meta_path.insert(0, module.Redirect())


def _run_hidden_sitecustomize(folder: str) -> None:
    """Python loads only the first module of this name, and the environment may have its own."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    own = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__) is not None:
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, own)


if __name__ == "sitecustomize":
    _folder = os.path.dirname(os.path.abspath(__file__))
    _redirect_deep_gemm(os.path.dirname(_folder))
    _run_hidden_sitecustomize(_folder)
