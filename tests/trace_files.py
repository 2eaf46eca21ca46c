"""Builds FlashInfer-Trace folders for the tests, and reads what the command wrote."""

import json
import subprocess
import sys

COMMAND = [sys.executable, "-m", "ferrogemm", "trace"]


def trace(*arguments, status=0):
    """Runs `ferrogemm trace`, and returns all that it printed."""
    command = [*COMMAND, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def write(path, *records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def add_definition(folder, name, op_type, signature, reference, constraints=(), **constants):
    """`signature` reads like `a float16 M K, scale float32 -> out float16 M`."""
    sides = [[tensor.split() for tensor in side.split(",")] for side in signature.split("->")]
    axes = {axis: {"type": "var"} for side in sides for tensor in side for axis in tensor[2:]}
    axes.update({axis: {"type": "const", "value": size} for axis, size in constants.items()})
    inputs, outputs = (
        {name: {"shape": shape or None, "dtype": dtype} for name, dtype, *shape in side}
        for side in sides
    )
    record = {"name": name, "op_type": op_type, "axes": axes, "inputs": inputs, "outputs": outputs}
    record.update(reference=f"import torch\n{reference}", constraints=constraints)
    write(folder / f"definitions/{name}.json", record)


def add_workloads(folder, definition, all_axes, inputs=None):
    workloads = [{"uuid": str(axes), "axes": axes, "inputs": inputs or {}} for axes in all_axes]
    records = [{"definition": definition, "workload": workload} for workload in workloads]
    write(folder / f"workloads/{definition}.jsonl", *records)


def add_solution(folder, definition, name, source, others=(), **spec):
    spec = {"language": "python", "target_hardware": ["cpu"], "entry_point": "main.py::run", **spec}
    sources = {"main.py": source, **dict(others)}
    record = {"name": name, "definition": definition, "author": "tests", "spec": spec}
    record["sources"] = [{"path": path, "content": text} for path, text in sources.items()]
    write(folder / f"solutions/{name}.json", record)


def traces(folder):
    paths = sorted(folder.glob("traces/**/*.jsonl"))
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def statuses(folder):
    return [record["evaluation"]["status"] for record in traces(folder)]
