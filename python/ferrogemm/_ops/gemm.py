"""Dense and batched products."""

from .._native import gemm
from .._rules import Rule, product

__all__ = ["gemm"]


RULES = {
    "gemm": Rule(("out",), product, refuses_gradients=True),
    "deep_gemm_dense": Rule(("d",)),
}
