"""Timing calls on a GPU. Times are in seconds."""

from __future__ import annotations

import os
import warnings
from typing import Any, Callable, cast

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from ..._errors import UnavailableError
from ._launches import launches_in, mean_times

__all__ = ["bench", "bench_kineto"]

# Several times any GPU's L2 cache.
_EVICTING_BYTES = 256 << 20
# Some milliseconds, in which the host gets ahead of the GPU.
_HEAD_START_CYCLES = 20_000_000
# About one millisecond.
_SETTLING_CYCLES = 2_000_000


def _evicting_buffer() -> Tensor:
    if not torch.cuda.is_available():
        raise UnavailableError("this times work on a GPU, and torch finds none")
    return torch.empty(_EVICTING_BYTES, dtype=torch.uint8, device="cuda")


def bench(
    fn: Callable[[], object],
    num_warmups: int = 5,
    num_tests: int = 10,
    high_precision: bool = False,
) -> float:
    """The mean time of back-to-back calls. `high_precision` hides the host's time to launch."""
    _evicting_buffer().zero_()
    for _ in range(num_warmups):
        fn()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    if high_precision:
        torch.cuda._sleep(_HEAD_START_CYCLES)
    start.record()
    for _ in range(num_tests):
        fn()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e-3 / num_tests


def bench_kineto(
    fn: Callable[[], object],
    kernel_names: str | tuple[str, ...],
    num_tests: int = 30,
    suppress_kineto_output: bool = False,
    trace_path: str | None = None,
    flush_l2: bool = True,
    with_multiple_kernels: bool = False,
    barrier: Callable[[], object] | None = None,
) -> float | tuple[float, ...]:
    """For each name, the mean time of the kernels whose names contain it, or zero without any.

    The first name of one of DeepGEMM's kernels, or of a cuBLASLt kernel that did not run, stands
    for all of ferrogemm's in one call of `fn`. Several kernels may always match. Under
    `DG_USE_NVIDIA_TOOLS=1` nothing is profiled, and times are 1.
    """
    names = [kernel_names] if isinstance(kernel_names, str) else kernel_names
    times = tuple(1.0 for _ in names)
    if os.environ.get("DG_USE_NVIDIA_TOOLS", "").strip() in ("", "0"):
        buffer = _evicting_buffer()
        fn()
        with warnings.catch_warnings():
            if suppress_kineto_output:
                warnings.simplefilter("ignore")
            with profile(activities=[ProfilerActivity.CUDA]) as profiler:
                # Launches right after the start can be stamped as before it, and are then dropped.
                torch.cuda._sleep(_SETTLING_CYCLES)
                for _ in range(num_tests):
                    if flush_l2:
                        buffer.zero_()
                    if barrier is not None:
                        torch.cuda._sleep(_HEAD_START_CYCLES)
                        barrier()
                    fn()
                torch.cuda.synchronize()
        if trace_path is not None:
            profiler.export_chrome_trace(trace_path)
        # torch is slow to turn these into its events.
        records = cast(Any, profiler.profiler).kineto_results.events()
        times = mean_times(names, launches_in(records), num_tests)
    return times[0] if isinstance(kernel_names, str) else times
