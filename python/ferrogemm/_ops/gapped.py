"""The product behind `deep_gemm.fp8_gemm_nt_skip_head_mid`."""

from .._rules import Rule

RULES = {"deep_gemm_skip_head_mid": Rule(("d",))}
