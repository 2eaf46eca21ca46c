"""The packed UE8M0 layouts of `deep_gemm`."""

from .._rules import Rule

RULES = {"pack_scales": Rule(("out",))}
