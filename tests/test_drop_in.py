"""Standing in for an installed DeepGEMM: its name, its switches and its helpers."""

import functools
import os
import subprocess
import sys
import textwrap

import pytest
import torch

import ferrogemm
from ferrogemm import deep_gemm
from ferrogemm._native import compile_count
from ferrogemm.deep_gemm import testing
from oracle import assert_rounds_to, assert_same_bits, integers, operands, product, run_python


@pytest.fixture
def site(tmp_path):
    """A folder with another DeepGEMM in it, and a PYTHONPATH that has the folder."""
    (tmp_path / "deep_gemm").mkdir()
    for name in ("__init__", "mega"):
        (tmp_path / "deep_gemm" / f"{name}.py").write_text("IS_THE_OTHER = True\n")
    return tmp_path, os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))


INSTALL = """
    import importlib.util, os, sys
    import ferrogemm.deep_gemm as ours
    import deep_gemm
    assert deep_gemm.IS_THE_OTHER
    try:
        ours.install()
    except RuntimeError as error:
        print("already imported" in str(error))
    del sys.modules["deep_gemm"]

    ours.install()
    ours.install()
    import deep_gemm.testing.bench, deep_gemm.utils.layout
    from deep_gemm.utils.math import ceil_div
    assert deep_gemm is ours and ceil_div is ours.ceil_div and callable(deep_gemm.testing.bench)
    assert importlib.util.find_spec("deep_gemm") and not importlib.util.find_spec("deep_gemm.mega")
    deep_gemm.use_deterministic_algorithms(False)
    print(deep_gemm.get_deterministic_algorithms())
"""


def test_install_under_vllm_batch_invariance(site):
    assert run_python("-c", INSTALL, PYTHONPATH=site[1], VLLM_BATCH_INVARIANT="1") == "True\nTrue\n"


PARENT = """
    import importlib.util, subprocess, sys
    assert importlib.util.find_spec("deep_gemm") and "torch" not in sys.modules
    import sitecustomize
    print(sitecustomize.IS_THE_OTHER, sys.argv[1:], flush=True)
    child = "import deep_gemm.utils.math as m, deep_gemm as d; print(d.__name__, m.__name__)"
    sys.exit(subprocess.run([sys.executable, "-c", child]).returncode + 7)
"""


def test_run_covers_a_process_tree(site):
    folder, search_path = site
    (folder / "sitecustomize.py").write_text("IS_THE_OTHER = True\n")
    words = ["--help", "$HOME; `x`", ""]
    program = [sys.executable, "-B", "-c", textwrap.dedent(PARENT), *words]
    command = [sys.executable, "-m", "ferrogemm", "run", "--"] * 2 + program
    environment = {**os.environ, "PYTHONPATH": search_path}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (7, "")
    assert result.stdout == f"True {words}\nferrogemm.deep_gemm ferrogemm.deep_gemm.utils.math\n"
    assert sorted(os.listdir(folder / "deep_gemm")) == ["__init__.py", "mega.py"]


def test_run_names_a_missing_program():
    command = [sys.executable, "-m", "ferrogemm", "run", "--", "no such program"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert 'cannot run "no such program"' in result.stderr


@pytest.fixture
def _restored_switches():
    yield
    deep_gemm.set_num_sms(0)
    deep_gemm.set_tc_util(0)
    deep_gemm.set_compile_mode(0)
    deep_gemm.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("_restored_switches")
@pytest.mark.parametrize(
    ("name", "value", "wrong"), [("num_sms", 131, -1), ("tc_util", 80, 101), ("compile_mode", 1, 2)]
)
def test_switches_keep_their_values(name, value, wrong):
    getattr(deep_gemm, f"set_{name}")(value)
    for mistake in (wrong, "1", None):
        with pytest.raises(ferrogemm.InvalidArgumentError, match=f"^new_{name}: "):
            getattr(deep_gemm, f"set_{name}")(mistake)
    deep_gemm.use_deterministic_algorithms(True)
    deep_gemm.set_ignore_compile_dims(True)
    deep_gemm.set_block_size_multiple_of((64, 128))
    assert getattr(deep_gemm, f"get_{name}")() == value
    assert deep_gemm.get_deterministic_algorithms()


@pytest.mark.gpu
@pytest.mark.usefixtures("_restored_switches")
def test_compile_mode_compiles_without_launching():
    a, b = operands("fp8", 200, 1000, 384, "cuda")
    d = torch.ones(200, 1000, dtype=torch.float16, device="cuda")
    x = integers(4, 128, device="cuda")
    expected = deep_gemm.per_token_cast_to_fp8(x)
    deep_gemm.set_compile_mode(1)
    deep_gemm.fp8_gemm_nt(a, b, d)
    assert d.cpu().eq(1).all()
    assert_same_bits(deep_gemm.per_token_cast_to_fp8(x)[0], expected[0])
    deep_gemm.set_compile_mode(0)
    compiles = compile_count()
    deep_gemm.fp8_gemm_nt(a, b, d)
    assert compile_count() == compiles
    assert_rounds_to(d, product(a, b))


@pytest.mark.usefixtures("_restored_switches")
def test_a_row_has_the_same_bits_in_any_batch(device):
    n, k, most = (4096, 7168, 4096) if device == "cuda" else (136, 1024, 300)
    x, w = (torch.randn(rows, k, device=device) for rows in (most, n))
    (values, scales), b = ferrogemm.quantize(x), ferrogemm.quantize(w, "block")
    invariant = ferrogemm.Settings(batch_invariant=True)
    first = ferrogemm.gemm((values, scales), b.T, out_dtype=torch.float32, settings=invariant)[0]
    deep_gemm.use_deterministic_algorithms(True)
    for m, sms in ((1, 0), (7, 112), (33, 0), (129, 131), (most, 112)):
        deep_gemm.set_num_sms(sms)
        d = torch.empty(m, n, device=device)
        deep_gemm.fp8_gemm_nt((values[:m], scales[:m]), b, d)
        assert_same_bits(d[0], first)


def test_numeric_helpers():
    x = torch.tensor([[3.0, 4.0], [0.0, torch.nan]])
    assert [testing.calc_diff(x[0], y) for y in (x[0], -x[0], 0 * x[0], 2 * x[0])] == [0, 2, 1, 0.2]
    assert testing.calc_diff(x[1, :1], x[1, :1]) == 0
    assert testing.count_bytes(x, None, [(x.half(), x[:, 0])]) == 32
    for view in (x.T, x[:1, 1], x[0, 0], x[:0]):
        testing.assert_bitwise_equal(view, view.clone())
    with pytest.raises(AssertionError, match=r"^zeros: 1 of 4 .* at \[1, 0\]"):
        testing.assert_bitwise_equal(x, x.where(x != 0, -0.0), "zeros")
    with pytest.raises(AssertionError, match="float16"):
        testing.assert_bitwise_equal(x, x.half())


def test_decorators(monkeypatch):
    def read():
        return os.environ.get("A_SWITCH")

    monkeypatch.setenv("A_SWITCH", "on")
    hidden, shown = (testing.ignore_env("A_SWITCH", lambda h=h: h)(read) for h in (True, False))
    assert [hidden(), hidden(), shown()] == [None, None, "on"]
    assert [testing.test_filter(lambda r=r: r)(read)() for r in (True, False)] == ["on", None]


@pytest.mark.gpu
def test_timing_helpers_find_our_kernels():
    a, b = operands("fp8", 144, 272, 384, "cuda")
    d = integers(144, 272, device="cuda")

    def call():
        deep_gemm.fp8_gemm_nt(a, b, d)

    assert testing.bench(call, high_precision=True) > 0
    ours, absent = testing.bench_kineto(call, ("fp8_gemm", "nvjet"), num_tests=3)
    assert (ours > 0, absent, testing.get_arch_major()) == (True, 0, 9)
    unscaled = functools.partial(deep_gemm.cublaslt_gemm_nt, a[0], b[0], d)
    ours, *absent = testing.bench_kineto(unscaled, ("nvjet", "gemv", "gemm"), num_tests=3)
    assert (ours > 0, absent) == (True, [0, 0])
    transpose = functools.partial(deep_gemm.get_mn_major_tma_aligned_tensor, a[1])
    assert testing.bench_kineto(transpose, "transpose", num_tests=3) > 0
