"""Runs the wheel's `ferrogemm` command."""

import os
import subprocess
import sys

COMMAND = [sys.executable, "-m", "ferrogemm"]


def environment(**variables):
    """Of the caller's own choices, only the way to NVRTC stays."""
    ours = [name for name in os.environ if name.startswith(("FERROGEMM_", "DG_"))]
    kept = {k: v for k, v in os.environ.items() if k not in ours or k == "FERROGEMM_NVRTC"}
    return {**kept, **{name: str(value) for name, value in variables.items()}}


def ferrogemm(*arguments, status=0, **variables):
    """Returns standard output, or after a failure standard error."""
    command, env = [*COMMAND, *map(str, arguments)], environment(**variables)
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stderr if status else result.stdout
