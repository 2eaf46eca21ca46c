"""The product behind `deep_gemm.tf32_hc_prenorm_gemm`."""

from .._rules import Rule

RULES = {
    "deep_gemm_prenorm": Rule(("d", "sqr_sum")),
    "deep_gemm_dual_prenorm": Rule(("d", "d2", "sqr_sum")),
}
