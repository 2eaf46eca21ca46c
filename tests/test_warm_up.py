"""Precompiled kernels and the choice of compiler, as a process on a GPU meets them."""

import os
import subprocess
import sys

import pytest

from oracle import run_python

pytestmark = pytest.mark.gpu

SWEEP = """
    import os, sys, torch
    from ferrogemm import _native, deep_gemm
    os.environ["DG_JIT_CACHE_DIR"] = sys.argv[1]
    most, n, k = int(sys.argv[2]), 512, 256
    a, b = (torch.ones(rows, k).to(torch.float8_e4m3fn).cuda() for rows in (most, n))
    a_scales, b_scales = torch.ones(most, 2).cuda(), torch.ones(4, 2).cuda()
    d = torch.empty(most, n, dtype=torch.bfloat16, device="cuda")
    for m in range(1, most + 1):
        deep_gemm.fp8_gemm_nt((a[:m], a_scales[:m]), (b, b_scales), d[:m])
    print(_native.compile_count(), d.cpu().unique().tolist())
"""


def test_a_sweep_after_precompiling_compiles_nothing(tmp_path):
    run_python("-m", "ferrogemm", "precompile", "512x256", "--output", tmp_path)
    assert run_python("-c", SWEEP, tmp_path, 16384, FERROGEMM_CACHE_DIR="") == "0 [256.0]\n"


def test_nvcc(tmp_path):
    choice = {"FERROGEMM_COMPILER": "nvcc", "FERROGEMM_CACHE_DIR": str(tmp_path / "probe")}
    command = [sys.executable, "-m", "ferrogemm", "explain", "1x512x256"]
    probe = subprocess.run(command, env={**os.environ, **choice}, capture_output=True, text=True)
    if "nvcc was not found" in probe.stderr:
        pytest.skip("no nvcc")
    assert probe.returncode == 0, probe.stderr
    choice["FERROGEMM_CACHE_DIR"] = ""
    assert run_python("-c", SWEEP, tmp_path, 1, **choice) == "1 [256.0]\n"
