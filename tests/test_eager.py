"""Frozen layers' native call, and the quantized input that siblings share."""

import copy
import gc
import io
import sys
import threading
import weakref
from collections import OrderedDict

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

import ferrogemm as fg
from ferrogemm import _native
from ferrogemm.nn import FrozenLinear
from oracle import assert_same_bits
from tiny_models import IDS, load, tiny

PRECISIONS = ["fp8", "mxfp8", "mxfp4", "nvfp4", "int4"]
# More tokens than Hopper's GEMM quantizes itself.
TOKENS, K = 72, 128


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def general_calls(monkeypatch):
    calls, linear = [], _native.linear
    monkeypatch.setattr(_native, "linear", lambda *args: calls.append(1) or linear(*args))
    return calls


def frozen(device, precision="fp8", bias=True):
    return fg.nn.Linear(K, 48, bias, device, torch.bfloat16, precision=precision).frozen()


def random(device, *shape):
    return torch.randn(shape or (2, TOKENS // 2, K), dtype=torch.bfloat16, device=device)


def assert_computes(layer, x, y=None):
    assert_same_bits(layer(x) if y is None else y, fg.linear(x, layer.quantized_weight, layer.bias))


class Projections(torch.nn.Module):
    """Its `forward` takes steps: a layer with its input, or something to call."""

    def __init__(self, device):
        super().__init__()
        for name, width in ("q_proj", 64), ("k_proj", 32), ("v_proj", 32), ("o_proj", 16):
            setattr(self, name, torch.nn.Linear(K, width, device=device, dtype=torch.bfloat16))
        fg.optimize_model(self, "fp8")

    def forward(self, *steps):
        """After each layer, which of the kept inputs the frame holds, counted from 1."""
        found, kept = [], [None]
        for step in steps:
            if callable(step):
                step()
                continue
            layer = getattr(self, f"{step[0]}_proj")
            assert_computes(layer, step[1], layer(step[1]))
            if (held := sys._getframe().f_trace) not in kept:
                kept.append(held)
            found.append(kept.index(held))
        return found


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("bias", [False, True])
def test_a_usual_call_is_native_and_gives_a_fresh_tensor(device, precision, bias, general_calls):
    layer = frozen(device, precision, bias)
    inputs = [random(device, *shape, K) for shape in [(), (3,), (2, 1), (2, 0, 3), (1, 2, 1, 9)]]
    inputs += [random(device, 2, 3, 2 * K)[..., :K], random(device, 3, 4, K)[:, -1:]]
    inputs += [random(device, K).expand(2, 3, K), random(device, 3, K).half()]
    results = [(x, call(x)) for x in inputs for call in (layer, layer.forward)]
    assert not general_calls
    for x, y in results:
        assert_computes(layer, x, y)
        assert (y.stride(), y._base, y._version) == (torch.empty(y.shape).stride(), None, 0)


@pytest.mark.parametrize("precision", ["fp8", "nvfp4"])
def test_any_other_call_takes_the_general_path(device, precision):
    layer, x = frozen(device, precision), random(device, 2, 3, K)
    for other in x.transpose(0, 1), x.view(1, 1, 1, 2, 3, K), x.float(), torch.nn.Parameter(x):
        assert_computes(layer, other)
    assert_computes(layer, x, layer(input=x))
    with torch.autocast(device, torch.float16):
        assert layer(x).dtype == torch.float16
    with torch.inference_mode():
        assert layer(x).is_inference()
    for wrong, error in (x[..., 1:], "128 features"), (x.int(), "type bf16"), (x.sum(), "a scalar"):
        with pytest.raises(fg.Error, match=error):
            layer(wrong)
    with pytest.raises(fg.InvalidArgumentError, match="negated"):
        layer(torch._neg_view(x))
    with pytest.raises(TypeError, match="positional"):
        layer(x, x)


def test_gradients_reach_the_input_and_the_bias(device):
    layer, x = frozen(device), random(device)
    with torch.enable_grad():
        assert layer(x).requires_grad
        layer.requires_grad_(False)
        assert not layer(x).requires_grad
        assert layer(x.requires_grad_()).requires_grad


CHANGES = {
    "assigned": lambda layer, new: setattr(layer, "weight_values", new.weight_values),
    "new data": lambda layer, new: setattr(layer.weight_values, "data", new.weight_values),
    "new storage": lambda layer, new: layer.weight_scales.set_(new.weight_scales * 2),
    "swapped table": lambda layer, new: setattr(layer, "_buffers", new._buffers),
    "loaded": lambda layer, new: layer.load_state_dict(new.state_dict()),
    "loaded by assignment": lambda layer, new: layer.load_state_dict(new.state_dict(), assign=True),
    "no bias": lambda layer, _: setattr(layer, "bias", None),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_call_reads_the_tensors_that_the_layer_has_now(device, change):
    layer, x = frozen(device), random(device)
    before = layer(x)
    CHANGES[change](layer, frozen(device))
    assert_computes(layer, x)
    assert not torch.equal(layer(x), before)


def test_a_weight_whose_memory_is_gone_is_refused(device):
    layer, x = frozen(device), random(device)
    layer(x)
    layer.weight_values.untyped_storage().resize_(0)
    with pytest.raises(fg.InvalidArgumentError, match="weight: expected a tensor with memory"):
        layer(x)
    with pytest.raises(fg.InvalidArgumentError, match="meta"):
        frozen(device).to("meta")(x)


def test_hooks_wrappers_and_overrides_run(device, monkeypatch):
    layer, x = frozen(device), random(device)
    plain = layer(x)
    for register in layer.register_forward_hook, register_module_forward_hook:
        with register(lambda _, __, y: -y):
            assert_same_bits(layer(x), -plain)
    with layer.register_forward_pre_hook(lambda _, args: args[0][:1]):
        assert len(layer(x)) == 1
    layer.forward = lambda _: "the instance's"
    assert layer(x) == "the instance's"
    del layer.forward
    monkeypatch.setattr(FrozenLinear, "forward", lambda *_: "the class's")
    assert layer(x) == "the class's"


def test_hooks_run_from_a_table_that_was_replaced(device, monkeypatch):
    layer, x = frozen(device), random(device)
    plain = layer(x)
    monkeypatch.setattr(torch.nn.modules.module, "_global_forward_hooks", OrderedDict())
    with register_module_forward_hook(lambda _, __, y: -y):
        assert_same_bits(layer(x), -plain)


def test_a_subclass_has_its_say(device):
    class Negating(torch.nn.Module):
        def __call__(self, x):
            return -super().__call__(x)

    class Doubled(FrozenLinear, Negating):
        @property
        def quantized_weight(self):
            return self.weight_values, 2 * self.weight_scales

    layer, x = frozen(device, bias=False), random(device)
    assert_same_bits(Doubled(layer.quantized_weight)(x), -2 * layer(x))


def test_fx_records_a_layer_whose_input_is_a_buffer(device):
    class Tracer(torch.fx.Tracer):
        def is_leaf_module(self, *_):
            return True

    class Model(torch.nn.Module):
        def forward(self):
            return self.layer(self.x)

    model = Model()
    model.layer = frozen(device)
    model.register_buffer("x", random(device))
    traced = torch.fx.GraphModule(model, Tracer().trace(model))
    assert_computes(model.layer, model.x.neg_(), traced())


@pytest.mark.skipif(not hasattr(torch.compiler, "substitute_in_graph"), reason="needs torch 2.5")
def test_compiled_layers_are_one_graph_with_their_hooks(device):
    layer, x, graphs = frozen(device), random(device), []
    layer.register_forward_hook(lambda _, __, y: -y)
    expected = layer(x)

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for module in layer, torch.nn.Sequential(layer):
        torch.compiler.reset()
        assert_same_bits(torch.compile(module, backend=backend, fullgraph=True)(x), expected)
    layer = frozen(device)
    layer.compile(backend=backend, fullgraph=True)
    assert_computes(layer, x)
    assert len(graphs) == 3


def test_siblings_keep_one_input_until_the_last_has_run(device):
    model, x = Projections(device), random(device)
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    for each in model, copy.deepcopy(model), torch.load(file, weights_only=False):
        assert each(("q", x), ("o", x), ("v", x), ("k", x), ("o", x)) == [1, 1, 1, 0, 0]


def test_siblings_quantize_once(device):
    """A write that torch does not count shows which numbers the second layer read."""
    model, x = Projections(device), random(device)
    expected = model.k_proj(x)

    def forward():
        model.q_proj(x)
        x.data.zero_()
        return model.k_proj(x)

    assert_same_bits(forward(), expected)


def test_a_changed_or_other_input_is_quantized_anew(device):
    model, x, other = Projections(device), random(device), random(device)
    assert model(("q", x), ("k", other), ("v", other)) == [1, 2, 2]
    assert model(("q", x), lambda: x[0].mul_(2), ("k", x), ("v", x)) == [1, 2, 2]
    model(("q", x), lambda: setattr(x, "data", other), ("k", x))
    model(("q", x), lambda: setattr(x, "data", other[:1]), ("k", x))
    model(("q", x), lambda: model.k_proj.weight_scales.mul_(2), ("k", x))
    with torch.inference_mode():
        x = x.clone()
        assert model(("q", x), lambda: x.mul_(2), ("k", x)) == [0, 0]


def test_a_loop_may_refill_its_buffer_while_a_sibling_stays_idle(device):
    model, x = Projections(device), random(device)
    model(*[("q", x), ("k", x), x.data.neg_] * 3)
    model(*[("v", x), x.data.neg_] * 3)


def test_nothing_is_shared_beyond_one_run_of_a_forward(device):
    model, x = Projections(device), random(device)
    model(("q", x))
    x.data.mul_(2)
    model(("k", x))
    model.q_proj(x)
    x.data.mul_(2)
    assert_computes(model.k_proj, x, model.k_proj(x))


def test_neither_an_input_nor_a_model_is_kept_alive(device):
    model, inputs = Projections(device), [random(device)]
    alive = [weakref.ref(it) for it in (inputs[0], model.q_proj.weight_values)]

    def forward(layer):
        layer(inputs.pop())
        return alive[0]()

    gc.disable()
    try:
        assert forward(model.q_proj) is None
        del model
        assert alive[1]() is None
    finally:
        gc.enable()


def test_threads_that_take_turns_keep_their_own_inputs(device):
    model, turn, found = Projections(device), threading.Barrier(2, timeout=60), []

    def run(x):
        found.append(
            model.requires_grad_(False)(("q", x), turn.wait, ("k", x), turn.wait, ("v", x))
        )

    threads = [threading.Thread(target=run, args=(random(device),)) for _ in range(2)]
    for step in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            step(thread)
    assert found == [[1, 1, 0]] * 2


@pytest.mark.parametrize("traces_the_frame", [False, True])
def test_a_debugger_keeps_its_place(traces_the_frame):
    model, x, previous = Projections("cpu"), random("cpu"), sys.gettrace()

    def tracer(*_):
        return tracer if traces_the_frame else None

    sys.settrace(tracer)
    try:
        found = model(("q", x), ("k", x), ("v", x))
    finally:
        sys.settrace(previous)
    assert found == [1, 1, int(traces_the_frame)]


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_model_has_the_general_path_s_logits(
    device, is_loaded, native_calls, monkeypatch, tmp_path
):
    model = tiny("qwen3").to(device, torch.bfloat16)
    fg.optimize_model(model, "fp8")
    if is_loaded:
        model.save_pretrained(tmp_path)
        model = load(tmp_path, device_map=device)
    layer = model.model.layers[0]
    assert layer.self_attn.v_proj._siblings == ("q_proj", "k_proj", "v_proj")
    assert layer.mlp.up_proj._siblings == ("gate_proj", "up_proj")
    with monkeypatch.context() as patch:
        patch.delattr(_native, "linear")
        logits = model(IDS.to(device)).logits
    for name in "call_layer", "run_layer":
        monkeypatch.setattr(_native, name, lambda *_: None)
    assert_same_bits(logits, model(IDS.to(device)).logits)


@pytest.mark.gpu
def test_a_kept_input_serves_only_its_stream_and_then_goes_back():
    model, x, side = Projections("cuda"), random("cuda"), torch.cuda.Stream()
    model(("q", x), ("k", x))
    gc.collect()
    before = torch.cuda.memory_allocated()

    def forward():
        torch.cuda._sleep(100_000_000)
        model.q_proj(x)
        with torch.cuda.stream(side):
            return model.k_proj(x).cpu()

    x.mul_(-1)
    torch.cuda.synchronize()
    assert_same_bits(forward(), model.k_proj(x).cpu())
    assert torch.cuda.memory_allocated() == before


@pytest.mark.gpu
def test_a_graph_replays_shared_projections():
    model, x, graph = Projections("cuda"), random("cuda"), torch.cuda.CUDAGraph()

    def forward():
        return model.q_proj(x), model.k_proj(x), model.v_proj(x)

    with torch.cuda.graph(graph):
        results = forward()
    x.copy_(random("cuda"))
    graph.replay()
    for layer, y in zip(model.children(), results):
        assert_computes(layer, x, y)
