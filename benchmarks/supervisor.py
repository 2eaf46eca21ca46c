"""Runs cases in a child process, so that a faulting or hanging kernel costs only its own entry.

A fault ruins a CUDA context for good. The parent never touches CUDA, and forks a new child, which
skips the import of torch, to run the case again without the culprit.
"""

from __future__ import annotations

import multiprocessing
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Callable

import torch

import heat
import timing
from cases import Case
from report import Result, describe

# What is running before any contestant is.
SETUP = "setup"
# After this many lost processes, a contestant sits out the rest of the family.
_STRIKES = 2
_BRIEF_SECONDS = 3
_CACHED_BYTES = 30 << 30

# Races one case, as `heat.run` does.
Runner = Callable[[Case, heat.Options, Mapping[str, str], Callable[[heat.Step], None]], Result]


class LostWorkerError(Exception):
    def __init__(self, culprit: str, reason: str) -> None:
        self.culprit, self.reason = culprit, reason


class _Worker:
    def __init__(self, options: heat.Options, run: Runner) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        self.process = context.Process(target=_serve, args=(theirs, options, run), daemon=True)
        self.process.start()
        theirs.close()

    def run(self, case: Case, banned: Mapping[str, str], patience: float) -> Result:
        step, wait = heat.Step(SETUP), patience
        try:
            self.connection.send((case, banned))
            while self.connection.poll(wait):
                message = self.connection.recv()
                if isinstance(message, Result):
                    return message
                if isinstance(message, str):
                    raise LostWorkerError(step.contestant, message)
                step = message
                wait = min(patience, _BRIEF_SECONDS) if step.is_brief else patience
        except (EOFError, ConnectionError):
            self.process.join(patience)
            reason = f"died with status {self.process.exitcode}"
            raise LostWorkerError(step.contestant, reason) from None
        raise LostWorkerError(step.contestant, f"no answer in {wait:g} s")

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()


def _serve(connection: Connection, options: heat.Options, run: Runner) -> None:
    """Answers each case with its steps, then its result or the text of a fatal error."""
    try:
        device_name = timing.prepare(options.device)
        while True:
            case, banned = connection.recv()
            result = run(case, options, banned, connection.send)
            result.device = device_name
            connection.send(result)
            # Finished graphs' pools pile up, and cannot be reclaimed during a capture.
            if options.device != "cpu" and torch.cuda.memory_reserved() > _CACHED_BYTES:
                torch.cuda.empty_cache()
    except Exception as error:
        connection.send(describe(error))
        os._exit(1)


def results(
    cases: Sequence[Case], options: heat.Options, patience: float, run: Runner = heat.run
) -> Iterator[Result]:
    """One result for each case, whatever happens."""
    worker = _Worker(options, run)
    strikes: dict[str, Counter[str]] = defaultdict(Counter)
    try:
        for case in cases:
            counts = strikes[case.family]
            banned = {
                name: "skipped after its failures" for name in counts if counts[name] >= _STRIKES
            }
            result = Result(case.family, case.label, op=case.op, problems=banned)
            while SETUP not in banned:
                try:
                    result = worker.run(case, banned, patience)
                    break
                except LostWorkerError as lost:
                    banned[lost.culprit] = lost.reason
                    counts[lost.culprit] += 1
                    worker.stop()
                    worker = _Worker(options, run)
            yield result
    finally:
        worker.stop()
