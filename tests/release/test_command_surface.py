"""Command lines and environment variables that were written for a release keep working."""

import pytest

from .command import ferrogemm
from .command_surface import breaks, parse, surface
from .stored import listings

GPUS = "h100 h100-pcie h200 h800 h20 a100 a10 l4 l40s rtx4090 b200 b300 rtx5090"
OLD = "f run:\nf run #1: required\nf run --op: value -o default=a accepts=a accepts=b"


def kernels(folder, *arguments, **variables):
    """Plans a large weight's kernels, which `--list` does without compiling."""
    line = ["precompile", "4096x4096", "--max-m", 256, "--list", *arguments]
    return ferrogemm(*line, FERROGEMM_CACHE_DIR=folder, **variables)


def test_the_surface_has_only_grown():
    now = surface()
    found = [why for path in listings("command") for why in breaks(parse(path.read_text()), now)]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("before", "after", "reasons"),
    [
        ("--op", "--kind", ["f run --op is gone"]),
        (" -o ", " ", ["f run --op lost -o"]),
        ("value", "switch", ["f run --op lost value"]),
        ("default=a", "default=b", ["f run --op lost default=a"]),
        (" accepts=b", "", ["f run --op lost accepts=b"]),
        ("value", "required value", ["f run --op is newly required"]),
        ("required", "required\nf run #2: required", ["f run #2 is newly required"]),
        ("required", "repeats\nf run #2:\nf run --new: switch", []),
        ("accepts=b", "accepts=c accepts=b\nf new:\nf new #1: required", []),
    ],
)
def test_breaks_are_told_from_growth(before, after, reasons):
    assert list(breaks(parse(OLD), parse(OLD.replace(before, after)))) == reasons


@pytest.mark.parametrize("gpu", GPUS.split())
def test_gpu_models_which_the_help_does_not_list(tmp_path, gpu):
    assert "gemm" in kernels(tmp_path, "--gpu", gpu)


def test_lists_are_separated_by_commas(tmp_path):
    joined = ["--op", "fp8,bf16", "--sm-limit", "64,112"]
    apart = ["--op", "fp8", "--op", "bf16", "--sm-limit", "64", "--sm-limit", "112"]
    assert kernels(tmp_path, *joined) == kernels(tmp_path, *apart)


def test_the_cache_folder_variable(tmp_path):
    assert ferrogemm("cache", "path", FERROGEMM_CACHE_DIR=tmp_path) == f"{tmp_path}\n"


@pytest.mark.parametrize(
    ("name", "value"),
    [("PORTABLE", 1), ("SM_COUNT", 48), ("SHARED_KIB", 99), ("CAPABILITY", "8.0")],
)
def test_limit_variables_change_the_kernels(tmp_path, name, value):
    limited = kernels(tmp_path, "--gpu", "h100", **{f"FERROGEMM_{name}": value})
    assert limited != kernels(tmp_path, "--gpu", "h100")


@pytest.mark.parametrize(
    "choices",
    [
        {"FERROGEMM_NVRTC": "missing-compiler"},
        {"FERROGEMM_COMPILER": "nvcc", "FERROGEMM_NVCC": "missing-compiler"},
    ],
    ids=["nvrtc", "nvcc"],
)
def test_compiler_variables_choose_the_compiler(tmp_path, choices):
    line = ["explain", "16x128x128", "--gpu", "h100"]
    assert "missing-compiler" in ferrogemm(*line, status=1, FERROGEMM_CACHE_DIR=tmp_path, **choices)
