"""Runs the PTX that Triton writes for sm_100 on the simulator, and demands exact results.

A kernel and a simulator by one author can share a misreading of the ISA. Triton's code has run on
the hardware, so this tests the simulator's reading. It needs no GPU.
See docs/internals/simulator.md.
"""

import itertools
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import matmuls
import ml_dtypes
import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

ROOT = Path(__file__).parents[3]
SEEDS = 3
# For each format, NumPy's type and Triton's name for what is stored.
FORMATS = {
    "f16": (np.float16, "fp16"),
    "bf16": (ml_dtypes.bfloat16, "bf16"),
    "tf32": (np.float32, "fp32"),
    "e4m3": (ml_dtypes.float8_e4m3fn, "fp8e4nv"),
    "e5m2": (ml_dtypes.float8_e5m2, "fp8e5"),
    "e2m1": (ml_dtypes.float4_e2m1fn, "u8"),
    "e8m0": (ml_dtypes.float8_e8m0fnu, "u8"),
}
VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.5, -1, -1.5, -2, -3, -4, -6]
random = np.random.default_rng(0)


@dataclass
class Case:
    name: str
    kernel: Any
    # Each input with the name of its format.
    inputs: list[tuple[np.ndarray, str]]
    expected: np.ndarray
    constants: dict[str, Any]
    # What the PTX must contain, lest Triton pass by other means.
    words: list[str]
    numbers: list[int] = field(default_factory=list)


def stored(values: np.ndarray, name: str) -> np.ndarray:
    codes = np.ascontiguousarray(values).astype(FORMATS[name][0]).view(np.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4 if name == "e2m1" else codes


def plain(name: str, m: int, n: int, depth: int, k_major: tuple[bool, bool], kind: str) -> Case:
    steps = 1 if m == 256 else 5
    a, b = (random.choice(VALUES, (rows, steps * depth)) for rows in (m, n))
    inputs = [(x if is_k_major else x.T, name) for x, is_k_major in zip((a, b), k_major)]
    constants = {"m": m, "n": n, "k": steps * depth}
    constants |= {"a_is_k_major": k_major[0], "b_is_k_major": k_major[1]}
    title = f"{name} {m}x{n}x{depth} " + "/".join("k" if k else "mn" for k in k_major)
    words = [f"mma.cta_group::{1 + (m == 256)}.kind::{kind}"]
    if m == 256:
        return Case(f"pair {title}", matmuls.pair, inputs, a @ b.T, constants, words)
    constants["depth"] = depth
    return Case(f"dot {title}", matmuls.plain, inputs, a @ b.T, constants, words, [steps])


def scaled(formats: str, m: int, n: int, k: int, kind: str, load_shape: str = "") -> Case:
    a_format, b_format, scale_format = formats.split()
    block, choices = (32, [0.5, 1, 2, 4]) if scale_format == "e8m0" else (16, [0.5, 1, 1.5, 3])
    a, b = (random.choice(VALUES, (rows, k)) for rows in (m, n))
    a_scales, b_scales = (random.choice(choices, (rows, k // block)) for rows in (m, n))
    expected = (a * a_scales.repeat(block, 1)) @ (b * b_scales.repeat(block, 1)).T
    inputs = [(a, a_format), (b, b_format), (a_scales, scale_format), (b_scales, scale_format)]
    constants = {"m": m, "n": n, "a_format": a_format, "b_format": b_format}
    constants |= {"a_row": stored(a, a_format).shape[1], "b_row": stored(b, b_format).shape[1]}
    constants["scale_row"] = k // block
    words = [f"mma.cta_group::{1 + (m == 256)}.kind::{kind}.block_scale"]
    title = f"{formats} {m}x{n}x{k}"
    if not load_shape:
        constants["steps"] = 2
        return Case(f"dot_scaled {title}", matmuls.scaled, inputs, expected, constants, words)
    constants["load_shape"] = load_shape
    words += ["tcgen05.cp", f"tcgen05.ld.sync.aligned.{load_shape}"]
    title = f"copied scales {title} {load_shape}"
    return Case(title, matmuls.copied_scales, inputs, expected, constants, words)


def cases() -> Iterator[Case]:
    for k_major in itertools.product([True, False], repeat=2):
        yield plain("bf16", 128, 128, 64, k_major, "f16")
        yield plain("bf16", 256, 256, 64, k_major, "f16")
        yield plain("e4m3", 128, 256, 128, k_major, "f8f6f4")
    yield plain("f16", 64, 32, 32, (True, False), "f16")
    yield plain("f16", 128, 16, 16, (True, True), "f16")
    yield plain("tf32", 128, 64, 32, (True, True), "tf32")
    yield plain("e5m2", 256, 128, 128, (True, True), "f8f6f4")

    yield scaled("e4m3 e4m3 e8m0", 128, 256, 256, "mxf8f6f4")
    yield scaled("e5m2 e4m3 e8m0", 128, 64, 256, "mxf8f6f4")
    yield scaled("e4m3 e2m1 e8m0", 128, 128, 256, "mxf8f6f4")
    yield scaled("e2m1 e4m3 e8m0", 128, 128, 256, "mxf8f6f4")
    yield scaled("e2m1 e2m1 e8m0", 128, 256, 512, "mxf4")
    yield scaled("e2m1 e2m1 e4m3", 128, 256, 512, "mxf4nvf4")

    for load_shape in ["32x32b", "16x64b", "16x128b", "16x256b"]:
        yield scaled("e4m3 e4m3 e8m0", 128, 128, 128, "mxf8f6f4", load_shape)
    yield scaled("e4m3 e4m3 e8m0", 256, 256, 128, "mxf8f6f4", "16x256b")
    yield scaled("e4m3 e2m1 e8m0", 256, 128, 128, "mxf8f6f4", "16x256b")
    yield scaled("e2m1 e2m1 e8m0", 256, 256, 256, "mxf4", "16x256b")


def compile_case(case: Case) -> Any:
    types = [f"*{FORMATS[name][1]}" for _, name in case.inputs] + ["*fp32"]
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(types))}
    types += ["i64"] * len(case.numbers) + ["constexpr"] * len(case.constants)
    source = GluonASTSource if case.kernel.is_gluon() else ASTSource
    return triton.compile(
        source(case.kernel, dict(zip(case.kernel.arg_names, types)), case.constants, aligned),
        target=GPUTarget("cuda", 100, 32),
        options={"enable_fp_fusion": False, "num_ctas": 1 + (case.constants["m"] == 256)},
    )


def failure(case: Case, runner: Path, folder: Path) -> str:
    """Empty if the case passes."""
    compiled = compile_case(case)
    ptx, facts = compiled.asm["ptx"], compiled.metadata
    if missing := [word for word in case.words if word not in ptx]:
        return f"Triton wrote {sorted(set(re.findall(r'tcgen05[^ ;]+', ptx)))}, not {missing}"
    (folder / "kernel.ptx").write_text(ptx)
    arrays = [stored(*pair) for pair in case.inputs] + [np.full_like(case.expected, np.nan, "f4")]
    files = [folder / f"buffer{index}" for index in range(len(arrays))]
    launch = [facts.num_ctas, 32 * facts.num_warps, facts.num_ctas, facts.shared]
    unused_scratch = [0, 0]
    for seed in range(SEEDS):
        for array, file in zip(arrays, files):
            # Triton's empty copies name addresses past its inputs, which ours must not.
            file.write_bytes(
                array.tobytes() + (b"" if file == files[-1] else b"\xff" * array.nbytes)
            )
        command = [runner, folder / "kernel.ptx", facts.name, seed, *launch, *files]
        command += case.numbers + unused_scratch
        run = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        if run.returncode != 0:
            return f"seed {seed}: {run.stderr}"
        if wrong := np.sum(np.fromfile(files[-1], "f4") != case.expected.ravel()):
            return f"seed {seed}: {wrong} of {case.expected.size} outputs are wrong"
    return ""


def main() -> int:
    build = ["cargo", "build", "--quiet", "--package", "ferrogemm-sim", "--example", "run_ptx"]
    subprocess.run(build, cwd=ROOT, check=True)
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        for case in cases():
            if all(word in case.name for word in sys.argv[1:]):
                problem = failure(case, ROOT / "target/debug/examples/run_ptx", Path(folder))
                print(f"{case.name}: {problem or 'ok'}", flush=True)
                failures += bool(problem)
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
