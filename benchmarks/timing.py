"""Back-to-back calls in a CUDA graph, timed in turns. On the CPU the calls simply run."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any, Callable

import torch
from torch import Tensor

ROUNDS = 7
# Well past the L2 cache, so that inputs come from memory.
ROTATED_BYTES = 150_000_000
# Long enough to hide the start of a graph, and to bring the card to its power limit.
BURST_MICROSECONDS, HOT_MICROSECONDS = 1000, 100_000
# The GPU spins ahead of a timing, so that the host's launch of the graph is not in it. This is
# 1 ms at an H100's highest clock.
_HEAD_START_CYCLES = 2_000_000
_MARGIN, _LEAST_CALL_MICROSECONDS = 1.1, 0.5


def prepare(device: str) -> str:
    """Seeds torch, moves this thread to a stream that can be captured, and names the device."""
    # On tiny shapes, some draws quantize past the bounds that the scripts check.
    torch.manual_seed(0)
    if device == "cpu":
        return "CPU"
    torch.cuda.set_stream(torch.cuda.Stream())
    return torch.cuda.get_device_name()


def synchronize(device: str) -> None:
    if device != "cpu":
        torch.cuda.synchronize()


def rotation(inputs: Sequence[Tensor], input_bytes: int, device: str) -> list[Sequence[Tensor]]:
    """The inputs, and enough copies of them in the same strides."""

    def copy(x: Tensor) -> Tensor:
        return x.new_empty_strided(x.shape, x.stride()).copy_(x)

    count = 2 if device == "cpu" else -(-ROTATED_BYTES // input_bytes)
    return [inputs, *([copy(x) for x in inputs] for _ in range(count - 1))]


class Burst:
    """`calls` calls that go round the copies. Each kernel must have run once already."""

    def __init__(
        self, call: Callable[[Any], Any], copies: Sequence[Any], calls: int, device: str
    ) -> None:
        self.call, self.copies, self.calls = call, copies, calls
        self.last_result: Any = None
        self.graph = None if device == "cpu" else self._capture()

    def _capture(self) -> torch.cuda.CUDAGraph:
        # `torch.cuda.graph` would also empty the allocator's cache, which takes far longer.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            self._make_calls()
        finally:
            graph.capture_end()
        return graph

    def lengthen(self, microseconds: float) -> None:
        """Adds whole trips round the copies until the graph, if any, takes at least this long."""
        while self.graph is not None:
            # The first replay also uploads the graph.
            each = min(self.microseconds_per_call() for _ in range(2))
            # Calls that escaped capture leave a graph that no count would fill.
            if each * self.calls >= microseconds or each < _LEAST_CALL_MICROSECONDS:
                return
            trips = math.ceil(_MARGIN * microseconds / each / len(self.copies))
            self.calls = trips * len(self.copies)
            # A graph must not be destroyed during the capture of another.
            self.last_result = self.graph = None
            self.graph = self._capture()

    def _make_calls(self) -> None:
        for index in range(self.calls):
            self.last_result = None
            self.last_result = self.call(self.copies[index % len(self.copies)])

    def microseconds_per_call(self) -> float:
        if self.graph is None:
            began = time.perf_counter()
            self._make_calls()
            return (time.perf_counter() - began) * 1e6 / self.calls
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_HEAD_START_CYCLES)
        start.record()
        self.graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / self.calls


def turns(names: Sequence[str], alternate: bool) -> list[str]:
    """The order of all timings. Each round starts with a different contestant."""
    if alternate:
        # A turn inherits the heat of the one before, and rotating never changes who that is.
        return [*names, *reversed(names)] * math.ceil(ROUNDS / 2)
    count = len(names)
    return [names[(round_ + turn) % count] for round_ in range(ROUNDS) for turn in range(count)]


def take_turns(
    bursts: Mapping[str, Burst],
    announce: Callable[[str], None] = lambda name: None,
    alternate: bool = False,
) -> dict[str, float]:
    """Median microseconds per call."""
    times: dict[str, list[float]] = {name: [] for name in bursts}
    for name in turns(list(bursts), alternate):
        announce(name)
        times[name].append(bursts[name].microseconds_per_call())
    return {name: statistics.median(samples) for name, samples in times.items()}
