"""`route` as a router's own routing function. SGLang still masks padding and records the choice."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import TopK, TopKConfig
from torch import Tensor

from ..._errors import UnsupportedError
from ..._native import Backlog
from ..._ops.route import route
from .settings import refuse_other_fields

# SGLang's routers use `routed_scaling_factor` only for a shared slot, or under a field not listed.
_KNOWN = (
    *("top_k", "scoring_func", "renormalize", "correction_bias", "routed_scaling_factor"),
    *("use_grouped_topk", "num_expert_group", "topk_group", "shared_experts", "torch_native"),
    *("layer_id", "output_format", "runner_backend", "routing_method_type"),
    "allow_routed_experts_capture",
)


def take(router: TopK, layer: FusedMoE) -> str:
    config = router.topk_config
    if type(router) is not TopK:
        raise UnsupportedError(type(router).__name__)
    # SGLang's kernel fills that slot in the same launch.
    if config.num_shared_topk_slots:
        raise UnsupportedError("it adds a slot for the shared expert")
    refuse_other_fields(config, *_KNOWN)
    options = _options(config)
    choose = partial(_choose, config, options)
    for dtype in layer.params_dtype, torch.float32:
        logits = layer.w2_weight.new_zeros(1, layer.num_experts, dtype=dtype)
        Backlog.rehearse(partial(choose, logits, logits, config.top_k, config.renormalize))
    # With groups it would ignore the function.
    config.use_grouped_topk, config.custom_routing_function = False, choose
    return str(options["scores"])


def _options(config: TopKConfig) -> dict[str, Any]:
    scores, has_bias = config.scoring_func, config.correction_bias is not None
    if config.use_grouped_topk:
        # With groups and a bias it takes sigmoids, whatever `scoring_func` says.
        return {
            "scores": "sigmoid" if has_bias else scores,
            "groups": config.num_expert_group,
            "kept_groups": config.topk_group,
            "group_top_k": 2 if has_bias else 1,
        }
    # Its kernels for a softmax differ in whether they add the bias.
    if scores == "sigmoid" or (scores == "softmax" and not has_bias):
        return {"scores": scores}
    raise UnsupportedError(f"{scores} with a bias" if has_bias else scores)


def _choose(
    config: TopKConfig,
    options: dict[str, Any],
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
) -> tuple[Tensor, Tensor]:
    bias = None if config.correction_bias is None else config.correction_bias.detach()
    ids, weights = route(
        gating_output.detach(), topk, bias=bias, renormalize=renormalize, **options
    )
    return weights, ids
