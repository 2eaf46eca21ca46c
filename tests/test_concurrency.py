"""Threads, streams, CUDA graphs and forks."""

import contextlib
import ctypes
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ferrogemm
from oracle import (
    assert_rounds_to,
    column_major,
    each,
    integers,
    operands,
    product,
    run_python,
    transposed,
)

M, N, K = 144, 272, 384


def test_threads_on_their_own_streams(device):
    jobs = [operands("fp8", M, N, K, device) for _ in range(8)]
    # On a GPU this layout needs scratch memory, which streams must not share.
    jobs = [(a, each(b, column_major)) for a, b in jobs]
    start = threading.Barrier(len(jobs), timeout=60)

    def work(job):
        on_gpu = device == "cuda"
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext():
            start.wait()
            results = [ferrogemm.gemm(job[0], transposed(job[1])) for _ in range(4)]
            return [result.cpu() for result in results]

    with ThreadPoolExecutor(len(jobs)) as pool:
        for job, results in zip(jobs, pool.map(work, jobs)):
            for result in results:
                assert_rounds_to(result, product(*job))


def test_a_thread_that_torch_never_ran_on(device):
    a, b = operands("fp8", M, N, K, device)
    out = integers(M, N, device=device)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ferrogemm.gemm, a, transposed(b), out=out).result()
    assert_rounds_to(out, product(a, b))


def test_other_threads_run_during_cpu_work():
    """If a call held the interpreter, no other thread could see its output half written."""
    a, out = torch.ones(1024, 1024, dtype=torch.bfloat16), torch.empty(1024, 1024)
    elements = (ctypes.c_float * out.numel()).from_address(out.data_ptr())
    with ThreadPoolExecutor(1) as pool:
        for _ in range(100):
            call = pool.submit(ferrogemm.gemm, a, a, out=out.zero_())
            while not call.done():
                if len(set(elements[:: 1024 * 63])) > 1:
                    return
            call.result()
    pytest.fail("the output always went from zeros to the result in one step")


@pytest.mark.gpu
def test_warm_aligned_calls_allocate_nothing():
    for kind in ("fp8", "bf16"):
        a, b = operands(kind, M, N, K, "cuda")
        out = ferrogemm.gemm(a, transposed(b))
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        ferrogemm.gemm(a, transposed(b), out=out)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


@pytest.mark.gpu
def test_scratch_memory_is_given_back():
    a, b = operands("fp8", M, N, K, "cuda")
    b = transposed(each(b, column_major))
    out = ferrogemm.gemm(a, b)
    before = torch.cuda.memory_allocated()
    ferrogemm.gemm(a, b, out=out)
    assert torch.cuda.memory_allocated() == before


def capture_cold_and_replay():
    """The process's first calls happen during capture, one of them with scratch memory."""
    x = torch.zeros(M, K, dtype=torch.bfloat16, device="cuda")
    _, weights = operands("fp8", M, N, K, "cuda")
    layouts = [transposed(weights), transposed(each(weights, column_major))]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        a = ferrogemm.quantize(x, power_of_two=True)
        results = [ferrogemm.gemm(a, b) for b in layouts]
    for _ in range(2):
        x.copy_(integers(M, K))
        graph.replay()
        for result in results:
            assert_rounds_to(result, product(x, weights))


@pytest.mark.gpu
def test_graph_capture_with_a_cold_cache(tmp_path):
    assert run_python(__file__, FERROGEMM_CACHE_DIR=str(tmp_path)) == "replayed\n"


FORK = """
    import os, sys
    import ferrogemm
    assert "torch" not in sys.modules
    assert "libcuda" not in open("/proc/self/maps").read()

    import torch
    from ferrogemm import deep_gemm
    assert not torch.cuda.is_initialized() and "torch._dynamo" not in sys.modules

    torch.set_num_threads(1)
    x = torch.ones(512, 384, dtype=torch.bfloat16)
    ferrogemm.gemm(x, x.T)  # Starts the CPU back end's threads, which the child will lack.
    if os.fork() == 0:
        import signal
        signal.alarm(60)
        x = x.to(sys.argv[1])
        print(ferrogemm.gemm(x, x.T).cpu().unique().tolist(), flush=True)
        os._exit(0)
    sys.exit(os.wait()[1] != 0)
"""


def test_import_then_fork(device):
    assert run_python("-c", FORK, device) == "[384.0]\n"


if __name__ == "__main__":
    capture_cold_and_replay()
    sys.stdout.write("replayed\n")
