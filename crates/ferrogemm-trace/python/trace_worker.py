"""Executes a reference and a solution for `ferrogemm trace run`, which draws the conclusions.

Standard input is a socket. Each line on it names a method of `Worker` and its arguments, and is
answered by one line. Whatever is printed goes to the trace's log.
"""

from __future__ import annotations

import faulthandler
import importlib
import importlib.metadata
import inspect
import json
import os
import platform
import socket
import time
import traceback
from pathlib import Path
from typing import Any, Callable

import torch
import trace_inputs
import trace_measures

L2_FLUSH_BYTES = 256 << 20
TIMING_SECONDS = 1.0
WARM_UP_CALLS = 3


class Worker:
    def open(self, device: str) -> dict[str, Any]:
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        self.device = torch.device(device)
        self.on_gpu = self.device.type == "cuda"
        if not self.on_gpu and self.device.type != "cpu":
            raise ValueError("expected cpu, cuda or cuda:N")
        libs = {"torch": str(torch.__version__), **installed("triton"), **installed("ferrogemm")}
        if self.on_gpu:
            torch.cuda.set_device(self.device.index or 0)
            libs["cuda"] = str(torch.version.cuda)
        no_triton = None
        if "triton" not in libs:
            no_triton = "cannot build triton, which is not installed"
        elif not self.on_gpu and os.environ.get("TRITON_INTERPRET") != "1":
            no_triton = "cannot build triton for the CPU, unless TRITON_INTERPRET=1"
        hardware = torch.cuda.get_device_name() if self.on_gpu else processor_name()
        return {"device": device, "hardware": hardware, "libs": libs, "no_triton": no_triton}

    def load_reference(self) -> None:
        importlib.invalidate_caches()
        self.reference_run = importlib.import_module("trace_reference").run

    def build(self, file: str, function: str, arguments: int, takes_outputs: bool) -> None:
        if not file.endswith(".py"):
            raise ValueError(f"the entry point {file} is not a Python file")
        # As in flashinfer-bench, the sources form a package and import each other relatively.
        module = ".".join(["trace_solution", *Path(file).with_suffix("").parts])
        self.solution = getattr(importlib.import_module(module), function)
        self.takes_outputs = takes_outputs
        try:
            inspect.signature(self.solution).bind(*range(arguments))
        except ValueError:
            pass  # Functions from extension modules may have no signature.
        except TypeError as error:
            style = f"destination_passing_style is {str(takes_outputs).lower()}"
            raise TypeError(f"{function} must take {arguments} arguments, as {style}") from error

    def prepare(self, workload: dict[str, Any], seed: int) -> list[str]:
        """Makes the inputs and the expected outputs. Returns the broken constraints."""
        self.workload = workload
        self.inputs: dict[str, Any] = {}
        self.expected: list[torch.Tensor] = []
        torch.manual_seed(seed)
        measure = workload["judge"]["measure"]
        self.inputs = trace_inputs.make(workload["inputs"], measure, self.device)
        names = {**workload["axes"], **self.inputs}
        broken = [text for text in workload["constraints"] if not holds(text, names)]
        self.reference = in_order(self.reference_run, list(self.inputs))
        self.expected = self.tensors(self.reference(*self.copied_inputs()))
        self.synchronize()
        if len(self.expected) != len(workload["outputs"]):
            raise ValueError(f"it returned {len(self.expected)} outputs")
        return broken

    def check(self) -> dict[str, Any]:
        found = self.call_solution()
        forms = {"found": list(map(form, found)), "expected": list(map(form, self.expected))}
        if forms["found"] != forms["expected"]:
            return forms
        judge = self.workload["judge"]
        trial = trace_measures.Trial(
            self.inputs, found, self.expected, self.call_solution, judge["atol"], judge["rtol"]
        )
        return {**forms, "errors": getattr(trace_measures, judge["measure"])(trial)}

    def time_solution(self, calls: int) -> list[float]:
        return self.time(self.solution, self.copied_inputs() + self.destinations(), calls)

    def time_reference(self, calls: int) -> list[float]:
        return self.time(self.reference, self.copied_inputs(), calls)

    def copied_inputs(self) -> list[Any]:
        """Some operations update an input in place."""
        values = self.inputs.values()
        return [value.clone() if isinstance(value, torch.Tensor) else value for value in values]

    def destinations(self) -> list[torch.Tensor]:
        outputs = self.workload["outputs"] if self.takes_outputs else []
        return [trace_inputs.poisoned(output, self.device) for output in outputs]

    def call_solution(self) -> list[torch.Tensor]:
        outputs = self.destinations()
        result = self.solution(*self.copied_inputs(), *outputs)
        self.synchronize()
        return outputs if self.takes_outputs else self.tensors(result)

    def tensors(self, result: Any) -> list[torch.Tensor]:
        outputs = self.workload["outputs"]
        if isinstance(result, dict):
            result = [result[output["name"]] for output in outputs]
        elif not isinstance(result, (tuple, list)):
            result = [] if result is None else [result]
        dtypes = dict(enumerate(map(trace_inputs.dtype_of, outputs)))
        return [
            value.to(self.device)
            if isinstance(value, torch.Tensor)
            else torch.tensor(value, dtype=dtypes.get(index), device=self.device)
            for index, value in enumerate(result)
        ]

    def synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def time(self, function: Callable[..., Any], arguments: list[Any], calls: int) -> list[float]:
        """Milliseconds for single calls. On a GPU each starts with an idle device and a cold L2."""
        times: list[float] = []
        end = time.monotonic() + TIMING_SECONDS
        while len(times) < WARM_UP_CALLS + calls and (not times or time.monotonic() < end):
            if self.on_gpu:
                before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                torch.zeros(L2_FLUSH_BYTES, dtype=torch.uint8, device=self.device)
                self.synchronize()
                before.record()
                function(*arguments)
                after.record()
                self.synchronize()
                times.append(before.elapsed_time(after))
            else:
                start = time.perf_counter()
                function(*arguments)
                times.append((time.perf_counter() - start) * 1e3)
        return times[WARM_UP_CALLS:] or times


def in_order(function: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
    """Some public references list their parameters in another order than their definitions do."""
    parameters = list(inspect.signature(function).parameters)
    if parameters == names or sorted(parameters) != sorted(names):
        return function
    return lambda *inputs: function(**dict(zip(names, inputs)))


def installed(package: str) -> dict[str, str]:
    try:
        return {package: importlib.metadata.version(package)}
    except importlib.metadata.PackageNotFoundError:
        return {}


def processor_name() -> str:
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return next(filter(None, [*names, platform.machine()]), "CPU")


def holds(constraint: str, names: dict[str, Any]) -> bool:
    try:
        return bool(eval(constraint, dict(names)))
    except Exception:
        return False


def form(tensor: torch.Tensor) -> dict[str, Any]:
    return {"shape": list(tensor.shape), "dtype": str(tensor.dtype).removeprefix("torch.")}


def main() -> None:
    faulthandler.enable()
    torch.set_grad_enabled(False)
    channel = socket.socket(fileno=os.dup(0)).makefile("rwb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    worker = Worker()
    for line in channel:
        method, arguments = json.loads(line)
        try:
            reply = {"result": getattr(worker, method)(**arguments)}
        except BaseException as error:
            traceback.print_exc()
            summary = f"{type(error).__name__}: {error}"[:1000]
            reply = {"error": summary.encode(errors="replace").decode()}
        channel.write(json.dumps(reply).encode() + b"\n")
        channel.flush()


if __name__ == "__main__":
    main()
