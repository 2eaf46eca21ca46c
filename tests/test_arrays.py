"""Arrays of other libraries, through DLPack."""

import pytest
import torch

import ferrogemm
from oracle import assert_rounds_to, each, integers, operands, product, run_python, transposed

np = pytest.importorskip("numpy")


class Opaque:
    """Offers nothing but DLPack, in its form from before version 1."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__(stream=stream)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


@pytest.fixture
def library(device):
    return np if device == "cpu" else pytest.importorskip("cupy")


def test_results_belong_to_the_first_array(library):
    a, b = operands("fp16", 33, 72, 200, "cpu")
    x, w = (library.asarray(tensor.numpy()) for tensor in (a, b))
    result = ferrogemm.gemm(x[1:], w.T, out_dtype=library.float32)
    assert (type(result), result.dtype) == (library.ndarray, np.float32)
    assert result.tolist() == product(a[1:], b).tolist()
    assert ferrogemm.gemm(x[1:], w.T, c=result, out=result) is result
    assert result.tolist() == (2 * product(a[1:], b)).tolist()


def test_fp8_through_ml_dtypes():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    a, b = operands("bf16", 33, 136, 200, "cpu")
    x, w = (tensor.float().numpy().astype(ml_dtypes.bfloat16) for tensor in (a, b))
    x = ferrogemm.quantize(x, power_of_two=True)
    result = ferrogemm.gemm(x, ferrogemm.quantize(w, "block", power_of_two=True).T)
    assert (x.values.dtype, result.dtype) == (ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16)
    assert result.astype(np.float32).tolist() == product(a, b).bfloat16().tolist()


def test_any_dlpack_object_with_out(device):
    a, b = operands("bf16", 144, 272, 384, device)
    for wrap_a, wrap_b in ((Opaque, Opaque), (Opaque, torch.clone), (torch.clone, Opaque)):
        out = integers(144, 272, device=device)
        ferrogemm.gemm(each(a, wrap_a), each(transposed(b), wrap_b), out=Opaque(out))
        assert_rounds_to(out, product(a, b))
    with pytest.raises(ferrogemm.ArgumentTypeError, match=r"^out: expected an array"):
        ferrogemm.gemm(Opaque(a), Opaque(b.T))


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    ("name", "spoil", "error"),
    [
        ("a", lambda x: x[::-1], ValueError),
        ("a", lambda x: x.astype(">f2"), ValueError),
        ("a", lambda x: x.astype(np.float64), TypeError),
        ("a", lambda x: x.astype(object), ValueError),
        ("a", lambda x: x.astype(np.int8), NotImplementedError),
        ("a", lambda x: x.reshape(1, 1, 1, 1, 4, 4), ValueError),
        ("out", read_only, ValueError),
        ("out", lambda x: np.broadcast_to(x[0].copy(), (4, 4)), ValueError),
        ("out_dtype", lambda x: np.int32, ValueError),
    ],
)
def test_refusals(name, spoil, error):
    x = np.ones((4, 4), np.float16)
    with pytest.raises(error, match=f"^{name}: ") as caught:
        ferrogemm.gemm(**{"a": x, "b": x, name: spoil(x)})
    assert isinstance(caught.value, ferrogemm.Error)


def test_torch_is_not_needed():
    script = """
        import sys
        sys.modules["torch"] = None
        import ferrogemm, numpy
        x = numpy.ones((1, 8), "float16")
        references = sys.getrefcount(x)
        print(ferrogemm.gemm(x, x.T), sys.getrefcount(x) - references)
    """
    assert run_python("-c", script) == "[[8.]] 0\n"


def test_an_array_at_an_odd_address():
    x = np.arange(16, dtype=np.float16).reshape(4, 4)
    moved = np.frombuffer(b"\0" + x.tobytes(), np.float16, offset=1).reshape(4, 4)
    assert (ferrogemm.gemm(moved, moved) == x @ x).all()
