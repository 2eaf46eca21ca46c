"""`indexer_topk` against DeepGEMM's logits followed by `torch.topk`, on the indexer decode cases.

The peer is given every advantage: its logits are not cleaned first, and torch does not sort.
"""

from __future__ import annotations

import argparse
import importlib
import statistics
import sys
from typing import Any

import torch
from torch import Tensor

import cases
import ferrogemm
import timing
import workloads
from workloads import IndexerDecode, Inputs

CALLS = 8


def check(workload: IndexerDecode, chosen: Tensor) -> None:
    """The keys differ, and their true logits are the largest but for the tensor cores' rounding."""
    for (row, _), logits in workload.expected():
        best = logits.topk(chosen.shape[1]).values
        found = logits[chosen[row].unique().long()].sort(descending=True).values
        if found.shape != best.shape or not (found - best).abs().max() <= 2e-3 * logits.std():
            sys.exit(f"Row {row} has the wrong keys.")


def contest(case: cases.Case, k: int, peer: Any, device: str) -> dict[str, float]:
    workload = workloads.build(case, device)
    assert isinstance(workload, IndexerDecode)
    lengths = workload.int32(workload.lengths).view(-1, workload.next_n)
    peer_logits = workload.bind(peer)

    def ours(x: Inputs) -> Tensor:
        keys = ferrogemm.PagedKeys(x[1], workload.table, lengths)
        return ferrogemm.indexer_topk(x[0], x[2], keys, k)

    def theirs(x: Inputs) -> Tensor:
        logits = peer_logits(x)
        logits = logits if isinstance(logits, Tensor) else torch.from_dlpack(logits)
        return logits.topk(k, sorted=False).indices

    copies = timing.rotation(workload.inputs, workload.input_bytes, device)
    calls = len(copies) * max(1, CALLS // len(copies))
    bursts = {}
    for name, call in (("ours", ours), ("peer", theirs)):
        call(workload.inputs)
        bursts[name] = timing.Burst(call, copies, calls, device)
    bursts["ours"].microseconds_per_call()
    check(workload, bursts["ours"].last_result)
    return timing.take_turns(bursts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", default="deep_gemm", help="where DeepGEMM's calls are")
    parser.add_argument("--dry-run", action="store_true", help="tiny shapes on the CPU")
    arguments = parser.parse_args()
    chosen, k, device = cases.load(["indexer decode"]), 2048, "cuda"
    if arguments.dry_run:
        chosen, k, device = cases.shrink(chosen), 32, "cpu"
    peer = importlib.import_module(arguments.peer)
    print(f"{timing.prepare(device)}, k={k}\n{'':<30}{'ours us':>9}{'peer us':>9}{'ratio':>7}")
    ratios = []
    for case in chosen:
        taken = contest(case, k, peer, device)
        ratios.append(taken["peer"] / taken["ours"])
        print(f"{case.label:<30}{taken['ours']:9.1f}{taken['peer']:9.1f}{ratios[-1]:7.2f}")
    print(f"Geometric mean {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
