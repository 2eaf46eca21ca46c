"""What a saved model's config says beyond the layouts of its weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def complete(
    scheme: dict[str, Any], state: dict[str, Tensor], config: Any, stated: dict[str, Any]
) -> None:
    """`stated` is the scheme that the model was loaded under."""
    if tables := stated.get("modules_to_convert"):
        scheme["modules_to_convert"] = tables
    # DeepSeek V4 says apart from its scheme that experts are FP4 under FP8's names.
    has_fp4 = any(t.dtype == torch.int8 and ".experts." in key for key, t in state.items())
    if has_fp4 or getattr(config, "expert_dtype", None) == "fp4":
        config.expert_dtype = "fp4" if has_fp4 else None
    # Under this word loaders round the scales, so it must still be true.
    scales = (t for key, t in state.items() if key.endswith("_scale_inv"))
    if stated.get("scale_fmt") == "ue8m0" and all(map(_has_only_powers_of_two, scales)):
        scheme["scale_fmt"] = "ue8m0"


def _has_only_powers_of_two(scales: Tensor) -> bool:
    """Offloaded ones are as they were loaded."""
    if scales.is_meta or scales.element_size() == 1:
        return True
    return bool((scales.frexp().mantissa == 0.5).all())
