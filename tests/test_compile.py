"""Every operation under torch.compile."""

import itertools

import pytest
import torch
from torch.utils._pytree import tree_flatten

import ferrogemm
from calls import calls
from ferrogemm import _native, deep_gemm
from oracle import assert_same_bits, integers, run_python

pytestmark = pytest.mark.skipif(
    not hasattr(torch.compiler, "substitute_in_graph"), reason="needs torch 2.5"
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def seeded_call(name, m, device):
    torch.manual_seed(m)
    return calls(m, device)[name]


def traced_size(size):
    return size if isinstance(size, int) else size.node.hint


def checking_predictions(graph, inputs):
    """The `aot_eager` back end, which would not notice a wrongly predicted result by itself."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    class Checker(torch.fx.Interpreter):
        def run_node(self, node):
            result = super().run_node(node)
            if "ferrogemm.produce" in str(node.target):
                for actual, fake in zip(result, node.meta["val"]):
                    assert actual.dtype == fake.dtype
                    # Sizes hold the values that they were traced with.
                    if self.is_first_run:
                        assert actual.shape == tuple(map(traced_size, fake.shape))
                        assert actual.stride() == tuple(map(traced_size, fake.stride()))
            return result

    def interpret(graph, _):
        checker, runs = Checker(graph), itertools.count()

        def run(*args):
            checker.is_first_run = next(runs) == 0
            return checker.run(*args)

        return make_boxed_func(run)

    return aot_autograd(fw_compiler=interpret, keep_inference_input_mutations=True)(graph, inputs)


def check(name, device, backend):
    """One graph serves two sizes, and gives what the eager call gives."""
    function, _ = seeded_call(name, 21, device)
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    for m, is_traced in ((21, False), (37, True)):
        with torch._dynamo.config.patch(error_on_recompile=is_traced):
            results = tree_flatten(compiled(*seeded_call(name, m, device)[1]))[0]
        expected = tree_flatten(function(*seeded_call(name, m, device)[1]))[0]
        assert len(results) == len(expected)
        for actual, wanted in zip(results, expected):
            assert_same_bits(actual, wanted)


@pytest.mark.parametrize("name", calls(4, "cpu"))
def test_every_operation(device, name):
    check(name, device, checking_predictions)


@pytest.mark.parametrize("name", ["route and moe", "dg fp8", "dg logits"])
def test_inductor(device, name):
    check(name, device, "inductor")


def test_every_native_operation_is_listed():
    from ferrogemm._compiled.operations import OPERATIONS

    functions = {name for name, value in vars(_native).items() if type(value) is type(len)}
    assert functions - OPERATIONS.keys() == {
        "attention_tilings",
        "call_layer",
        "call_mlp",
        "call_norm",
        "compile_count",
        "moe_step",
        "run_command",
        "run_layer",
        "stored_layout",
        # The engines trace it as an operator of their own.
        "sublayer",
    }


def test_changed_switches_reach_a_compiled_call(monkeypatch):
    seen, real = [], _native.deep_gemm_dense
    a, d = integers(4, 8), integers(4, 4)
    compiled = torch.compile(deep_gemm.bf16_gemm_nt, backend="aot_eager", fullgraph=True)
    monkeypatch.setattr(
        _native, "deep_gemm_dense", lambda *args: seen.append(args[-1]) or real(*args)
    )
    try:
        for limit in (0, 112, 131):
            deep_gemm.set_num_sms(limit)
            compiled(a, a, d)
    finally:
        deep_gemm.set_num_sms(0)
    assert [settings.sm_limit for settings in seen] == [None, 112, 131]


def test_mistakes_are_still_refused():
    def compiled(function):
        return torch.compile(function, backend="aot_eager", fullgraph=True)

    x = integers(4, 8)
    with pytest.raises(ferrogemm.InvalidArgumentError, match=r"^b: expected shape"):
        compiled(lambda a: ferrogemm.gemm(a, a))(x)
    with pytest.raises(ferrogemm.InvalidArgumentError, match=r"^expr: "):
        compiled(lambda a: ferrogemm.einsum("'),\\\n\"", a, a, out=a.clone()))(x)
    with pytest.raises(Exception, match="need no gradient"):
        compiled(lambda a: ferrogemm.gemm(a, a.T))(torch.nn.Parameter(x))


COMPILER_FIRST = """
    import torch._dynamo
    import ferrogemm
    square = torch.compile(lambda x: ferrogemm.gemm(x, x.T), backend="eager", fullgraph=True)
    print(square(torch.ones(1, 8, dtype=torch.bfloat16)).item())
"""


def test_the_compiler_may_be_imported_first():
    assert run_python("-c", COMPILER_FIRST) == "8.0\n"
