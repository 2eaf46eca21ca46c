"""Calls in a green context, which has only some of a GPU's multiprocessors."""

import contextlib
import ctypes
import json

import pytest
import torch

import ferrogemm
from oracle import assert_rounds_to, integers, operands, product, transposed

pytestmark = pytest.mark.gpu

SMS = 16
RESOURCE_SM, RESOURCE_BYTES = 1, 144
DEFAULT_STREAM = NON_BLOCKING = 1
# Such a partition may lie anywhere on the GPU, and so allows only small clusters.
IGNORE_COSCHEDULING = 1
# The first fills the GPU many times over. The others have so little output that K is split.
SHAPES = [(2048, 2048, 512), (8, 64, 8192), (16, 256, 7168), (1, 128, 16384)]


def driver(name, *arguments):
    assert getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments) == 0, name


def made_by(name, *arguments):
    handle = ctypes.c_void_p()
    driver(name, ctypes.byref(handle), *arguments)
    return handle


@pytest.fixture(params=[0, IGNORE_COSCHEDULING], ids=["coscheduled", "scattered"])
def green(request):
    if not hasattr(ctypes.CDLL("libcuda.so.1"), "cuGreenCtxStreamCreate"):
        pytest.skip("the driver has no green contexts")
    torch.zeros(1, device="cuda")
    whole, part = (ctypes.create_string_buffer(RESOURCE_BYTES) for _ in range(2))
    driver("cuDeviceGetDevResource", 0, whole, RESOURCE_SM)
    groups = ctypes.byref(ctypes.c_uint(1))
    driver("cuDevSmResourceSplitByCount", part, groups, whole, None, request.param, SMS)
    description = made_by("cuDevResourceGenerateDesc", part, 1)
    # It is never destroyed, since torch's allocator may keep memory for its streams.
    return made_by("cuGreenCtxCreate", description, 0, DEFAULT_STREAM)


def stream_of(green):
    return torch.cuda.ExternalStream(
        made_by("cuGreenCtxStreamCreate", green, NON_BLOCKING, 0).value
    )


@contextlib.contextmanager
def on_its_stream(green):
    torch.cuda.synchronize()
    with torch.cuda.stream(stream_of(green)):
        yield


@contextlib.contextmanager
def as_the_current_context(green):
    torch.cuda.synchronize()
    driver("cuCtxPushCurrent_v2", made_by("cuCtxFromGreenCtx", green))
    try:
        yield
    finally:
        made_by("cuCtxPopCurrent_v2")


WAYS = pytest.mark.parametrize("within", [on_its_stream, as_the_current_context])


@WAYS
@pytest.mark.parametrize("kind", ["fp8", "bf16", "mxfp4"])
def test_products_are_right(green, within, kind):
    for shape in SHAPES:
        a, b = operands("bf16" if kind == "mxfp4" else kind, *shape, "cuda")
        expected = product(a, b)
        b = ferrogemm.quantize(b, kind).T if kind == "mxfp4" else transposed(b)
        with within(green):
            assert_rounds_to(ferrogemm.gemm(a, b, out_dtype=torch.float32), expected)


def launches_of(work, tmp_path):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    return [event for event in events if event.get("cat") == "kernel"]


@WAYS
def test_plans_fit_and_follow_the_callers_work(green, within, tmp_path):
    (a, b), (c, d) = (operands("fp8", *shape, "cuda") for shape in SHAPES[:2])

    def work():
        with within(green):
            ferrogemm.gemm(a, transposed(b))
            ferrogemm.gemm(c, transposed(d)).neg_()

    work()
    large, deep, torchs = launches_of(work, tmp_path)
    assert large["args"]["grid"][0] <= 2 * SMS
    assert "split" in deep["name"] or torch.cuda.get_device_capability()[0] not in (9, 10)
    assert large["args"]["stream"] == deep["args"]["stream"] == torchs["args"]["stream"]


def test_a_graph_is_captured_on_its_stream(green):
    a, b = integers(8, 4096, device="cuda"), integers(72, 4096, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream_of(green)):
        out = ferrogemm.gemm(a, b.T, out_dtype=torch.float32)
    a.neg_()
    graph.replay()
    assert_rounds_to(out, product(a, b))
