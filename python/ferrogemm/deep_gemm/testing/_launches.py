"""Which of a profile's launches a kernel's name stands for, and how long they took."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.profiler import DeviceType

_OWN_PREFIX = "ferrogemm_"
# One of these is in the name of each of DeepGEMM's main kernels.
_DEEP_GEMM_WORDS = ("gemm", "mqa_logits", "ue8m0")
# In the names of the kernels behind DeepGEMM's `cublaslt_` calls.
_CUBLAS_WORD = "nvjet"
# DeepGEMM has a kernel to transpose scales, for which we use torch's copy.
_TORCH_STAND_INS = {"transpose": "direct_copy", "transpose_fp32": "direct_copy"}


class Launch(NamedTuple):
    """A kernel's run on the GPU, in seconds."""

    name: str
    start: float
    end: float


def launches_in(records: Sequence[Any]) -> list[Launch]:
    """From the profiler's raw records, which count microseconds in older releases of torch."""
    spans = [
        (record.name(), record.start_ns(), record.duration_ns())
        if hasattr(record, "start_ns")
        else (record.name(), record.start_us() * 1000, record.duration_us() * 1000)
        for record in records
        if record.device_type() == DeviceType.CUDA
    ]
    # Times since 1970 have more digits than a float.
    first = min((start for _, start, _ in spans), default=0)
    return [
        Launch(name, (start - first) * 1e-9, (start - first + length) * 1e-9)
        for name, start, length in spans
    ]


def mean_times(names: Sequence[str], launches: Sequence[Launch], calls: int) -> tuple[float, ...]:
    """A time for each name. Callers add them up, so our kernels stand in for one name only."""
    own = [launch for launch in launches if launch.name.startswith(_OWN_PREFIX)]
    others = [launch for launch in launches if not launch.name.startswith(_OWN_PREFIX)]
    times, unclaimed = [], own
    for name in names:
        is_peers = not name.startswith(_OWN_PREFIX) and any(w in name for w in _DEEP_GEMM_WORDS)
        is_missing_cublas = _CUBLAS_WORD in name and not _named(name, others)
        if unclaimed and (is_peers or is_missing_cublas):
            times.append(_time_of_a_call(unclaimed, calls))
            unclaimed = []
            continue
        found = _named(name, others if is_peers else launches)
        found = found or _named(_TORCH_STAND_INS.get(name, name), others)
        times.append(sum(end - start for _, start, end in found) / max(len(found), 1))
    return tuple(times)


def _named(name: str, launches: Sequence[Launch]) -> list[Launch]:
    return [launch for launch in launches if name in launch.name]


def _time_of_a_call(launches: Sequence[Launch], calls: int) -> float:
    """While any of them runs: a dependent launch starts before the one that it waits for ends."""
    busy, reached = 0.0, float("-inf")
    for _, start, end in sorted(launches, key=lambda launch: launch.start):
        busy += max(end - max(start, reached), 0.0)
        reached = max(reached, end)
    # The profiler may lose launches at the start of a profile.
    launches_per_call = -(-len(launches) // calls)
    return busy / len(launches) * launches_per_call
