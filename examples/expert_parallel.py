"""One MoE layer with its experts spread over processes, checked against a single process.

Each rank has some of the tokens and some of the experts. A token travels once, in FP8, to every
rank that has one of its experts, and the partial results travel back. The ranks use a GPU each if
there are enough, and the CPU otherwise.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.spawn import spawn

import ferrogemm
from ferrogemm import Quantized, Routing

EXPERTS_PER_RANK, TOP_K, HIDDEN, INTERMEDIATE = 4, 3, 256, 128


def exchange(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    """Sends consecutive runs of rows to the ranks. They go as bytes, which every back end takes."""
    outgoing = rows.view(torch.uint8)
    incoming = outgoing.new_empty(sum(received), outgoing.shape[1])
    dist.all_to_all_single(incoming, outgoing, received, sent)
    return incoming.view(rows.dtype)


def parallel_moe(x: Tensor, routing: Routing, gate_up: Quantized, down: Quantized) -> Tensor:
    """The layer's result for this rank's tokens, given this rank's experts."""
    rank, ranks, local = dist.get_rank(), dist.get_world_size(), len(down.values)
    owners = routing.ids // local
    goes_to = torch.stack([(owners == other).any(dim=1) for other in range(ranks)])
    travellers = goes_to.nonzero()[:, 1]
    counts = goes_to.sum(dim=1)
    their_counts = torch.empty_like(counts)
    dist.all_to_all_single(their_counts, counts)
    sent, received = counts.tolist(), their_counts.tolist()

    values, scales, ids, weights = (
        exchange(part.view(torch.uint8)[travellers], sent, received).view(part.dtype)
        for part in (*ferrogemm.quantize(x), *routing)
    )
    partial = ferrogemm.moe(
        (values, scales),
        ids,
        weights,
        gate_up,
        down,
        first_expert=rank * local,
        total_experts=ranks * local,
        out_dtype=torch.float32,
    )

    total = torch.zeros_like(x, dtype=torch.float32)
    # Adding one rank's results at a time keeps the order of the sum, so that results repeat.
    for tokens, results in zip(
        travellers.split(sent), exchange(partial, received, sent).split(sent)
    ):
        total[tokens] += results
    return total


def work(rank: int, ranks: int, meeting_place: str) -> None:
    on_gpus = torch.cuda.device_count() >= ranks
    device = torch.device("cuda", rank) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if on_gpus else "gloo", meeting_place, world_size=ranks, rank=rank
    )

    # Every rank draws the whole model, but only so that it can check its result.
    torch.manual_seed(0)
    experts = ranks * EXPERTS_PER_RANK
    gate_up, down = (
        ferrogemm.quantize(torch.randn(experts, rows, cols).to(device) / cols**0.5, "block")
        for rows, cols in ((2 * INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE))
    )
    router = torch.randn(experts, HIDDEN).to(device, torch.bfloat16) / HIDDEN**0.5

    torch.manual_seed(1 + rank)
    x = torch.randn(20 + 7 * rank, HIDDEN).to(device, torch.bfloat16)
    routing = ferrogemm.route(ferrogemm.gemm(x, router.T, out_dtype=torch.float32), TOP_K)

    def own(weights: Quantized) -> Quantized:
        return Quantized(*(part.chunk(ranks)[rank] for part in weights))

    spread = parallel_moe(x, routing, own(gate_up), own(down))
    alone = ferrogemm.moe(x, *routing, gate_up, down, out_dtype=torch.float32)
    difference = (spread - alone).norm() / alone.norm()
    report = (
        f"rank {rank}, {len(x)} tokens on {device}: differs from one process by {difference:.1e}"
    )
    print(f"{report}\n", end="", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, help="processes to start (default: 2)")
    ranks = parser.parse_args().ranks
    with tempfile.TemporaryDirectory() as folder:
        spawn(work, (ranks, Path(folder, "ranks").as_uri()), nprocs=ranks)
