"""One case of the race: every contestant is checked, then timed."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Callable

import torch
from torch.utils.dlpack import from_dlpack

import timing
import workloads
from cases import Case
from report import (
    CUBLAS,
    HEADINGS,
    MISSING,
    OURS,
    OURS_HIGH_HINT,
    OURS_INVARIANT,
    OURS_LOW_HINT,
    OURS_ROW_MAJOR,
    PEER,
    PEER_PDL,
    Result,
    describe,
)
from workloads import Inputs, Masked, Workload

# Rounding to BF16 alone gives a row 1.7e-3.
TOLERANCE = 5e-3
HINT_FACTORS = {OURS_LOW_HINT: 1 / 4, OURS_HIGH_HINT: 4}


@dataclass(frozen=True)
class Options:
    device: str
    peer: str  # The module that offers DeepGEMM's interface.
    contestants: Sequence[str]


@dataclass(frozen=True)
class Step:
    """What is about to run. A brief step only waits for a fraction of a second on the GPU."""

    contestant: str
    is_brief: bool = False


def run(
    case: Case, options: Options, banned: Mapping[str, str], announce: Callable[[Step], None]
) -> Result:
    """Races everyone but the `banned`. An exception means that the process may be beyond use."""
    workload = workloads.build(case, options.device)
    expected = list(workload.expected())
    copies = timing.rotation(workload.inputs, workload.input_bytes, options.device)
    calls = _call_count(case, workload, len(copies)) if options.device != "cpu" else 2
    timing.synchronize(options.device)
    result = Result(case.family, case.label, workload.flops, op=case.op)
    result.bytes = workload.input_bytes + workload.output_bytes
    # Shared, so that every contestant follows the very same kernel.
    other = workload.gaussian(16, 4096) if case.after_other else None
    bursts = {}
    for name in _entrants(workload, options):
        if name in banned:
            result.problems[name] = banned[name]
            continue
        announce(Step(name))
        own_copies = copies
        if name == OURS_ROW_MAJOR:
            own_copies = [[x.contiguous() for x in inputs] for inputs in copies]
        try:
            call = _bind(name, workload, options)
            if other is not None:
                call = _after_other(call, other)
            call(own_copies[0])
        except Exception as error:
            result.problems[name] = describe(error)
        announce(Step(name, is_brief=True))
        timing.synchronize(options.device)
        if name in result.problems:
            continue
        announce(Step(name))
        burst = timing.Burst(call, own_copies, calls, options.device)
        burst.lengthen(timing.HOT_MICROSECONDS if case.hot else timing.BURST_MICROSECONDS)
        off_by = workloads.worst_error(_output_of(burst, workload), expected)
        if off_by <= TOLERANCE:
            bursts[name], result.errors[name] = burst, off_by
        else:
            result.problems[name] = f"wrong result, off by {off_by:.1e}"
    result.microseconds = timing.take_turns(
        bursts,
        lambda name: announce(Step(name, is_brief=options.device != "cpu")),
        alternate=case.hot,
    )
    return result


def _after_other(call: Callable[[Inputs], Any], other: torch.Tensor) -> Callable[[Inputs], Any]:
    """As in an engine, the call follows a kernel that does not let it start early."""

    def both(inputs: Inputs) -> Any:
        other.mul_(1.0)
        return call(inputs)

    return both


def _output_of(burst: timing.Burst, workload: Workload) -> torch.Tensor:
    """Runs the very graph that is timed, so that work which escaped capture is noticed."""
    if workload.out is not None:
        workload.out.fill_(0 if workload.accumulates else torch.nan)
    burst.microseconds_per_call()
    if workload.out is None:
        logits = burst.last_result
        return logits if isinstance(logits, torch.Tensor) else from_dlpack(logits)
    return workload.out / burst.calls if workload.accumulates else workload.out


def warm(case: Case, options: Options) -> str | None:
    """Has the contestants compile the case's kernels. Returns what went wrong, if anything."""
    try:
        workload = workloads.build(case, options.device)
        for name in _entrants(workload, options):
            if name != CUBLAS:
                _bind(name, workload, options)(workload.inputs)
        timing.synchronize(options.device)
    except Exception as error:
        return describe(error)
    return None


def _entrants(workload: Workload, options: Options) -> Iterator[str]:
    applies = {
        CUBLAS: workload.cublas is not None,
        OURS_ROW_MAJOR: workload.has_row_scales,
        **dict.fromkeys((PEER, PEER_PDL), workload.is_in_deep_gemm),
        **dict.fromkeys(HINT_FACTORS, isinstance(workload, Masked)),
    }
    return (name for name in options.contestants if applies.get(name, True))


def _bind(name: str, workload: Workload, options: Options) -> Callable[[Inputs], Any]:
    if name == CUBLAS and workload.cublas is not None:
        return workload.cublas
    if not workload.is_in_deep_gemm:
        return workload.bind(_own_api(workload.function, name == OURS_INVARIANT))
    ours = name == OURS or name in HEADINGS
    api = importlib.import_module("ferrogemm.deep_gemm" if ours else options.peer)
    if not hasattr(api, workload.function):
        raise NotImplementedError(f"{workload.function} {MISSING}")
    if ours:
        api.use_deterministic_algorithms(name == OURS_INVARIANT)
    elif name == PEER_PDL or hasattr(api, "set_pdl"):
        api.set_pdl(name == PEER_PDL)
    if isinstance(workload, Masked):
        return workload.bind(api, HINT_FACTORS.get(name, 1))
    return workload.bind(api)


def _own_api(function: str, batch_invariant: bool) -> SimpleNamespace:
    """One of ferrogemm's own calls, which the drop-in's global settings do not reach."""
    library = importlib.import_module("ferrogemm")
    settings = library.Settings(batch_invariant=batch_invariant)
    call = functools.partial(getattr(library, function), settings=settings)
    return SimpleNamespace(**{function: call})


def _call_count(case: Case, workload: Workload, copies: int) -> int:
    """Whole trips round the copies that should fill a burst on an H100 at the first try."""
    flops_per_microsecond = 0.8e9 if case.op == "bf16" else 1.5e9
    moving = (workload.input_bytes + workload.output_bytes) / 3e6
    estimate = 1 + max(moving, workload.flops / flops_per_microsecond)
    return copies * math.ceil(timing.BURST_MICROSECONDS / estimate / copies)
