"""What an installer or a package index is told about the wheel."""

import importlib.metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def distribution():
    try:
        return importlib.metadata.distribution("ferrogemm")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("ferrogemm is on the path but not installed")


def test_summary_and_readme(distribution):
    assert distribution.metadata["Summary"].startswith("Tensor-core kernels")
    assert distribution.metadata["Description-Content-Type"].startswith("text/markdown")
    # Only the title, so that editing the README needs no new install.
    title = (ROOT / "README.md").read_text(encoding="utf-8").splitlines()[0]
    assert f"\n\n{title}\n" in distribution.read_text("METADATA")


def test_licence(distribution):
    assert distribution.metadata["License-Expression"] == "MIT"
    assert distribution.read_text("licenses/LICENSE") == (ROOT / "LICENSE").read_text()
