"""The `ferrogemm` command that comes with the wheel."""

import importlib.metadata
import subprocess
import sys

import pytest

import ferrogemm
from oracle import run_python


def test_console_script():
    try:
        files = importlib.metadata.files("ferrogemm")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("ferrogemm is on the path but not installed")
    (script,) = (file.locate() for file in files if file.parts[-2:] == ("bin", "ferrogemm"))
    if not script.exists():
        pytest.skip("the installer moved the script, as pip's --target does")
    assert run_python(script, "--version") == f"ferrogemm {ferrogemm.__version__}\n"


def test_doctor_finds_the_compiler():
    assert "libnvrtc" in run_python("-m", "ferrogemm", "doctor")


def test_wrong_usage():
    command = [sys.executable, "-m", "ferrogemm", b"\xff"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert result.returncode == 2
    assert "Usage: ferrogemm" in result.stderr
