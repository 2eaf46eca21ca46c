import os
from collections import Counter

import pytest
import torch

import ferrogemm
from ferrogemm import _native

# Tests that count compiles or choose a compiler must not meet another test's background work.
os.environ["FERROGEMM_COMPILE_AHEAD"] = "0"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def capability(request, monkeypatch):
    """Makes torch report a GPU of this major compute capability, or none. Kernels do not notice."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: request.param is not None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _=None: (request.param, 0))
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture
def native_calls(monkeypatch):
    """Patches transformers for one test, and counts our operations."""
    from ferrogemm._models.transformers import hooks

    counts = Counter()

    def counted(name, call):
        return lambda *args, **kwargs: counts.update([name]) or call(*args, **kwargs)

    for name in ("linear", "moe", "grouped_gemm"):
        monkeypatch.setattr(_native, name, counted(name, getattr(_native, name)))

    def counted_layer(call):
        def count(*args):
            output = call(*args)
            counts.update(["linear"] * (output is not None))
            return output

        return count

    for name in ("call_layer", "run_layer"):
        monkeypatch.setattr(_native, name, counted_layer(getattr(_native, name)))
    ferrogemm.patch_transformers()
    yield counts
    hooks.uninstall()
