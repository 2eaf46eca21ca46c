"""Products whose rows come in groups."""

from .._native import grouped_gemm
from .._rules import Rule, product

__all__ = ["grouped_gemm"]


RULES = {
    "grouped_gemm": Rule(("out",), product, refuses_gradients=True),
    "deep_gemm_m_grouped": Rule(("d",)),
}
