"""Compiling a model's kernels in the background.

Without a GPU, the same work is done for a model on the CPU, with an H100 standing in for that.
"""

import copy
import functools
import os
import pickle
from pathlib import Path

import pytest
import torch

import ferrogemm as fg
from ferrogemm import _native
from ferrogemm._models import ahead, fused
from oracle import run_python
from tiny_models import converted, load, tiny

MOST_TOKENS = 160


@pytest.fixture
def in_background(monkeypatch):
    monkeypatch.delenv("FERROGEMM_COMPILE_AHEAD")


@pytest.fixture
def stand_in(monkeypatch, in_background):
    """Its kernels fail at once, which spares the time to compile them."""

    class Backlog:
        rehearse = functools.partial(_native.Backlog.rehearse, most_tokens=MOST_TOKENS, gpu="h100")
        wait = _native.Backlog.wait

    monkeypatch.setenv("FERROGEMM_COMPILER", "none")
    monkeypatch.setattr(ahead, "Backlog", Backlog)
    monkeypatch.setattr(ahead, "_is_on_gpu", lambda layer: True)
    monkeypatch.setattr(fused, "ALLOWS_CPU", True)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)


def reaching_the_compiler():
    return pytest.raises(fg.InvalidArgumentError, match="FERROGEMM_COMPILER")


def layers():
    model = torch.nn.Sequential(torch.nn.Linear(128, 128, dtype=torch.bfloat16))
    fg.optimize_model(model, "int4")
    return model


@torch.no_grad()
def assert_nothing_is_missing(model):
    """The kernels of whole forward passes must all have been queued before."""
    with reaching_the_compiler():
        _native.Backlog.wait()
    count = _native.Backlog.kernel_count()
    for length in 1, 2, 3, 9, 16, 17, 33, MOST_TOKENS // 2:
        call = functools.partial(model, torch.ones(1, length, dtype=torch.int64))
        _native.Backlog.rehearse(call, most_tokens=0, gpu="h100")
    with reaching_the_compiler():
        _native.Backlog.wait()
    assert _native.Backlog.kernel_count() == count


@pytest.mark.parametrize(
    ("kind", "precision", "fields"),
    [
        ("qwen3_moe", "fp8", {}),
        ("qwen3_moe", "mxfp4", {"hidden_act": "tanh"}),
        ("llama4_text", "nvfp4", {}),
        ("gpt_oss", "bf16", {}),
        ("mixtral", "int4", {}),
        ("gpt2", "mxfp8", {}),
        ("llama", "fp8", {}),
    ],
)
def test_optimizing_queues_every_kernel(stand_in, kind, precision, fields):
    model = tiny(kind, **fields).bfloat16()
    fg.optimize_model(model, precision)
    assert_nothing_is_missing(model)


def test_loading_queues_every_kernel(tmp_path, stand_in, native_calls):
    folder, _ = converted(tiny("deepseek_v4"), tmp_path)
    assert_nothing_is_missing(load(folder, dtype=torch.float32))


def test_only_the_wait_reports_a_failure(stand_in):
    model = layers()
    assert model(torch.ones(2, 128, dtype=torch.bfloat16)).isfinite().all()
    for _ in range(2):
        with reaching_the_compiler():
            fg.wait_for_kernels(model)


def test_the_background_can_be_left_out(stand_in, monkeypatch):
    monkeypatch.setenv("FERROGEMM_COMPILE_AHEAD", "0")
    model = layers()
    _native.Backlog.wait()
    with reaching_the_compiler():
        fg.wait_for_kernels(model)


@torch.no_grad()
def test_a_model_that_moves_starts_with_its_first_call(stand_in, monkeypatch):
    monkeypatch.setattr(ahead, "_is_on_gpu", lambda layer: False)
    model, x = pickle.loads(pickle.dumps(layers())), torch.ones(2, 128, dtype=torch.bfloat16)
    assert torch.equal(model(x), torch.compile(model, backend="eager", fullgraph=True)(x))
    _native.Backlog.wait()
    monkeypatch.setattr(ahead, "_is_on_gpu", lambda layer: True)
    model(x)
    assert not model._forward_pre_hooks
    with reaching_the_compiler():
        _native.Backlog.wait()


@torch.no_grad()
def test_a_subclass_is_not_rehearsed(stand_in):
    class Caching(fg.nn.FrozenLinear):
        def forward(self, x):
            return x @ vars(self).setdefault("kept", self.weight).T

    layer = Caching(layers()[0].quantized_weight)
    with reaching_the_compiler():
        fg.wait_for_kernels(torch.nn.Sequential(layer, layers()))
    assert "kept" not in vars(layer)


@torch.no_grad()
def test_layers_without_parameters_of_their_own_are_passed_over(in_background, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    normed = torch.nn.utils.parametrizations.weight_norm(fg.nn.Linear(128, 128, bias=False))
    model, x = torch.nn.Sequential(normed, torch.nn.Linear(128, 128)), torch.ones(2, 128)
    fg.optimize_model(model, "bf16")
    expected = model(x)
    # As DataParallel leaves a replica.
    vars(model[1]).update(model[1]._parameters, _parameters={})
    assert torch.equal(model(x), expected)


def test_the_cpu_has_nothing_to_wait_for(in_background, monkeypatch):
    monkeypatch.setenv("FERROGEMM_COMPILER", "none")
    assert fg.wait_for_kernels(layers()) is None
    with pytest.raises(fg.ArgumentTypeError, match=r"model: expected a torch\.nn\.Module"):
        fg.wait_for_kernels("model")


BUSY = """
    import os, signal, sys, threading, time
    import numpy as np
    from ferrogemm import _native

    # A shell's background job starts with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    x = np.ones((1, 4096), np.float16)
    call = lambda: _native.linear(x, np.ones((512, 4096), np.float16), None, None, None, None)
    _native.Backlog.rehearse(call, gpu="h100")
    while not _native.compile_count():
        time.sleep(0.01)
    if os.fork() == 0:
        _native.Backlog.wait()
        sys.exit(3)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
    threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        _native.Backlog.wait()
    except KeyboardInterrupt:
        print("interrupted")
"""


def test_fork_interrupt_and_exit_under_compiles(tmp_path):
    assert run_python("-c", BUSY, FERROGEMM_CACHE_DIR=str(tmp_path)) == "3\ninterrupted\n"
    assert {path.suffix for path in tmp_path.iterdir()} == {".kernel"}


HANDLING = """
    import signal, time
    import numpy as np
    from ferrogemm import _native

    x, weight = np.ones((1, 256), np.float16), np.ones((64, 256), np.float16)
    _native.Backlog.rehearse(lambda: _native.linear(x, weight, None, None, None, None), 1, "h100")
    # Until NVRTC catches SIGTERM, which is the worst moment, or is past that.
    caught = lambda: int(open("/proc/self/status").read().split("SigCgt:")[1].split()[0], 16)
    while not (caught() >> signal.SIGTERM - 1 & 1 or _native.compile_count()):
        time.sleep(0.001)
    signal.signal(signal.SIGTERM, lambda *_: print("handled"))
    _native.Backlog.wait()
    signal.raise_signal(signal.SIGTERM)
"""


def test_a_signal_handler_that_is_set_after_optimizing_stays():
    assert run_python("-c", HANDLING, FERROGEMM_CACHE_DIR=os.devnull) == "handled\n"


OVERTAKING = """
    import numpy as np
    from ferrogemm import _native

    x, weight = np.ones((1, 256), np.float16), np.ones((64, 256), np.float16)
    _native.Backlog.rehearse(lambda: _native.linear(x, weight, None, None, None, None), 1, "h100")
    for _ in range(2):
        assert not _native.run_command("fg explain 1x64x256 --op fp16 --gpu h100".split(), "")
        _native.Backlog.wait()
    print(_native.Backlog.kernel_count(), _native.compile_count())
"""


def test_a_kernel_is_compiled_once_whoever_comes_first():
    # No folder can be made there, so the kernel must stay in memory.
    assert run_python("-c", OVERTAKING, FERROGEMM_CACHE_DIR=os.devnull).endswith("\n1 1\n")


SERVING = """
    import sys, torch, ferrogemm as fg
    sys.path.append(sys.argv[1])
    from tiny_models import tiny

    torch.set_grad_enabled(False)
    model = tiny(hidden_size=512).bfloat16()
    fg.optimize_model(model, sys.argv[2])
    model.cuda()
    lengths = *range(1, 70), 77, 300, 513, 1500, 4099, 9001
    prompts = [torch.randint(96, (1, length), device="cuda") for length in lengths]
    early = [model(prompt).logits for prompt in prompts[::14]]
    is_started = fg._native.Backlog.kernel_count() > 0
    fg.wait_for_kernels(model)
    compiles = fg._native.compile_count()
    late = [model(prompt).logits for prompt in prompts]
    print(is_started, compiles - fg._native.Backlog.kernel_count())
    print(fg._native.compile_count() - compiles, all(map(torch.equal, early, late[::14])))
"""


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp8", "nvfp4"])
def test_no_prompt_length_compiles_after_the_wait(in_background, precision):
    output = run_python(
        "-c", SERVING, Path(__file__).parent, precision, FERROGEMM_CACHE_DIR=os.devnull
    )
    assert output == "True 0\n0 True\n"


@pytest.mark.gpu
@torch.no_grad()
def test_a_graph_is_captured_while_kernels_compile(tmp_path, in_background, monkeypatch):
    monkeypatch.setenv("FERROGEMM_CACHE_DIR", str(tmp_path))
    model = torch.nn.Sequential(torch.nn.Linear(640, 384, dtype=torch.bfloat16, device="cuda"))
    x, graph = torch.zeros(700, 640, dtype=torch.bfloat16, device="cuda"), torch.cuda.CUDAGraph()
    fg.optimize_model(model, "mxfp8")
    with torch.cuda.graph(graph):
        y = model(x)
    x.normal_()
    graph.replay()
    fg.wait_for_kernels(model)
    assert torch.equal(y, copy.deepcopy(model)(x))
