"""What holds for the tensors of every operation: version counters, odd addresses and int64."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import ferrogemm
from calls import calls
from oracle import assert_rounds_to, assert_same_bits, exact, integers, run_python

NAMES = list(calls(5, "cpu"))
WITH_INDICES = [
    name
    for name, (_, inputs) in calls(5, "cpu").items()
    if any(tensor.dtype == torch.int32 for tensor in tree_leaves(inputs))
    # Its int32 tensor holds packed scales.
    and name != "dg quantized einsum"
]


def copied(inputs, copy=torch.clone):
    return tree_map_only(torch.Tensor, lambda tensor: copy(tensor.detach()), inputs)


def assert_same_results(call, inputs, others):
    found, expected = tree_leaves(call(*others)), tree_leaves(call(*inputs))
    assert len(found) == len(expected) > 0
    for pair in zip(found, expected):
        assert_same_bits(*pair)


def bytes_of(tensor):
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).clone()


@pytest.mark.parametrize("name", NAMES)
def test_exactly_the_written_tensors_advance_their_version(device, name):
    call, inputs = calls(5, device)[name]
    tensors = tree_leaves(inputs)
    before = [(bytes_of(tensor), tensor._version) for tensor in tensors]
    call(*inputs)
    for tensor, (held, version) in zip(tensors, before):
        assert (tensor._version > version) == (not torch.equal(bytes_of(tensor), held))


@pytest.mark.parametrize("backend", [None, "eager", "aot_eager"])
def test_overwriting_a_saved_tensor_fails_the_backward_pass(device, backend):
    if backend and not hasattr(torch.compiler, "substitute_in_graph"):
        pytest.skip("needs torch 2.5")
    a, saved = integers(4, 8, device=device), integers(4, 4, device=device)
    loss = (torch.ones_like(saved, requires_grad=True) * saved).sum()

    def overwrite(a, out):
        ferrogemm.gemm(a, a.T, out=out)

    if backend:
        torch.compiler.reset()
        overwrite = torch.compile(overwrite, backend=backend, fullgraph=True)
    overwrite(a, saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_refused_call_leaves_the_version():
    out = integers(4, 4)
    with pytest.raises(ferrogemm.InvalidArgumentError):
        ferrogemm.gemm(out, out, out=out)
    assert out._version == 0


def test_inference_tensors_have_no_version_to_advance(device):
    a = integers(4, 8, device=device)
    with torch.inference_mode():
        inside, outside = a.new_zeros(4, 4), a.new_zeros(4, 4)
        ferrogemm.gemm(a, a.T, out=inside)
    ferrogemm.gemm(a, a.T, out=outside)
    for out in (inside, outside):
        assert_rounds_to(out, exact(a) @ exact(a).T)


def test_versions_before_torch_2_5():
    """Its function took a single tensor, and refused one from inference mode."""
    script = """
        import torch
        import ferrogemm

        seen = []

        def increment(tensor):
            if not isinstance(tensor, torch.Tensor) or tensor.is_inference():
                raise RuntimeError
            seen.append(tensor)

        torch._C._increment_version = increment
        a = torch.ones(2, 2, dtype=torch.bfloat16)
        with torch.inference_mode():
            frozen = a.clone()
        ferrogemm.gemm(a, a, out=frozen)
        out = ferrogemm.gemm(a, a, out=a.clone())
        print([tensor is out for tensor in seen])
    """
    assert run_python("-c", script).strip() == "[True]"


def at_odd_address(tensor):
    """As the tensors of a mapped file can lie."""
    memory = bytearray(1) + bytes_of(tensor).numpy().tobytes()
    moved = torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)
    assert moved.data_ptr() % 2 == 1
    return moved


@pytest.mark.parametrize("indices", [torch.int32, torch.int64])
@pytest.mark.parametrize("name", WITH_INDICES)
def test_indices_at_odd_addresses(name, indices):
    def moved(tensor):
        return at_odd_address(tensor.to(indices) if tensor.dtype == torch.int32 else tensor)

    call, inputs = calls(5, "cpu")[name]
    assert_same_results(call, inputs, copied(inputs, moved))


@pytest.mark.parametrize("name", [name for name in NAMES if name not in WITH_INDICES])
def test_host_tensors_at_odd_addresses(name):
    call, inputs = calls(5, "cpu")[name]
    assert_same_results(call, inputs, copied(inputs, at_odd_address))


def test_half_and_integer_outputs_at_odd_addresses():
    a = integers(5, 40, dtype=torch.float16)
    out = ferrogemm.gemm(at_odd_address(a), a.T, out=at_odd_address(a.new_zeros(5, 5)))
    assert_rounds_to(out, exact(a) @ exact(a).T)
    _, (q, weights, *keys) = calls(5, "cpu")["indexer_topk"]
    inputs = q, weights, ferrogemm.PagedKeys(*keys), 8
    expected = ferrogemm.indexer_topk(*inputs)
    chosen = ferrogemm.indexer_topk(*inputs, out=at_odd_address(torch.zeros_like(expected)))
    assert_same_bits(chosen, expected)


@pytest.mark.parametrize("precision", ["bf16", "fp8", "mxfp8", "mxfp4", "nvfp4"])
def test_a_model_at_odd_addresses(precision):
    aligned, moved = (torch.nn.Sequential(torch.nn.Linear(64, 16)) for _ in range(2))
    moved.load_state_dict(copied(aligned.state_dict(), at_odd_address), assign=True)
    for model in (aligned, moved):
        ferrogemm.optimize_model(model, precision)
    assert type(moved[0]) is not torch.nn.Linear
    x = torch.randn(3, 64)
    assert_same_bits(moved(x), aligned(x))


@pytest.mark.parametrize("name", WITH_INDICES)
def test_int64_indices(device, name):
    def widened(tensor):
        return tensor.long() if tensor.dtype == torch.int32 else tensor.clone()

    call, inputs = calls(5, device)[name]
    assert_same_results(call, inputs, copied(inputs, widened))


def test_ids_that_differ_only_past_32_bits(device):
    _, (q, weights, cache, table, lengths) = calls(5, device)["indexer_topk"]
    table[1::2] = 1
    ids = (torch.arange(5, device=device) + 1) << 32
    found, expected = (
        ferrogemm.indexer_logits(
            q[:, :1], weights[:5], ferrogemm.PagedKeys(cache, table, lengths, given)
        )
        for given in (ids, None)
    )
    assert_same_bits(found, expected)
