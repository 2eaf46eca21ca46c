"""Which objects count as tensors, through both ways of reading them."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import ferrogemm
from oracle import assert_rounds_to, each, integers, operands, product, transposed


class WithoutExchangeApi(torch.Tensor):
    """Read attribute by attribute, as every tensor is before torch 2.10."""

    __dlpack_c_exchange_api__ = None


@pytest.fixture(params=[torch.Tensor, WithoutExchangeApi])
def cast(request):
    return lambda tensor: tensor.as_subclass(request.param)


@pytest.mark.parametrize("kind", ["fp8", "bf16", "fp16"])
def test_views_are_read_in_place(device, cast, kind):
    a, b = operands(kind, 145, 272, 384, device)
    a = each(a, lambda tensor: tensor[1:])
    out = torch.empty(144, 272, dtype=torch.bfloat16, device=device)
    ferrogemm.gemm(each(a, cast), each(transposed(b), cast), out=cast(out))
    assert_rounds_to(out, product(a, b))


@pytest.mark.gpu
def test_current_stream_is_used(cast):
    a, b = operands("bf16", 144, 272, 384, "cuda")
    late = torch.zeros_like(a)
    ferrogemm.gemm(late, b.T)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        late.copy_(a)
        result = ferrogemm.gemm(cast(late), b.T)
    torch.cuda.synchronize()
    assert_rounds_to(result, product(a, b))


def freed(x):
    view = x.clone()[1:]
    view.untyped_storage().resize_(0)
    return view


def fake(x):
    return FakeTensorMode().from_tensor(x)[1:]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (fake, "with memory|dense"),
        (freed, "with memory"),
        (lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype), "with memory"),
        (torch._neg_view, "negated"),
        (lambda x: x.to("meta"), "on meta"),
        (lambda x: x.to_sparse(), "dense"),
        (lambda x: torch.nested.nested_tensor([x, x[:2]]), "dense"),
        (lambda x: x.view(1, 1, 1, 1, 4, 8), "axes"),
    ],
)
def test_tensors_that_cannot_be_read(spoil, complaint):
    x = integers(4, 8)
    with pytest.raises(ferrogemm.InvalidArgumentError, match=f"^a: .*({complaint})"):
        ferrogemm.gemm(spoil(x), x.T)


@pytest.mark.parametrize("thing", [None, 1.0, "ab", b"ab", {0: 1, 1: 2}, (1, 2), torch.Tensor])
def test_other_objects(thing):
    with pytest.raises(ferrogemm.ArgumentTypeError, match=r"^b: expected a torch\.Tensor"):
        ferrogemm.gemm(integers(4, 8), thing)


@pytest.mark.parametrize(
    ("dtype", "error"),
    [
        (torch.float64, TypeError),
        (torch.bool, TypeError),
        (torch.float32, ValueError),
        (torch.float8_e5m2fnuz, NotImplementedError),
        (torch.int8, NotImplementedError),
    ],
)
def test_other_dtypes(cast, dtype, error):
    x = cast(integers(4, 4, dtype=dtype))
    with pytest.raises(error, match=r"^a: ") as caught:
        ferrogemm.gemm(x, x)
    assert isinstance(caught.value, ferrogemm.Error)


def test_gradients_are_never_dropped_silently():
    x, weights = integers(4, 8), torch.nn.Parameter(integers(6, 8))
    with pytest.raises(ferrogemm.InvalidArgumentError, match=r"^b: .*requires grad"):
        ferrogemm.gemm(x, weights.T)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_rounds_to(ferrogemm.gemm(x, weights.T), product(x, weights))
