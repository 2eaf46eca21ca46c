"""vLLM's routers on `route`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router import fused_topk_router
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ..._errors import UnsupportedError
from ..._native import Backlog
from ..._ops.route import route
from ..interface import check_overrides


def check_interface() -> None:
    check_overrides(BaseRouter, _Choice, "_compute_routing")


def take(runner: MoERunner) -> str:
    router = runner.router
    choice = _Choice(router)
    device = next(runner.routed_experts.parameters()).device
    logits = torch.zeros(1, router.global_num_experts, device=device)
    Backlog.rehearse(lambda: choice.route(logits))
    router._compute_routing = choice._compute_routing
    return str(router.scoring_func)


def _options(router: Any) -> dict[str, Any]:
    if type(router) is fused_topk_router.FusedTopKRouter:
        return {}
    if type(router) is GroupedTopKRouter and router.global_num_experts > router.num_expert_group:
        return {
            "groups": router.num_expert_group,
            "kept_groups": router.topk_group,
            "group_top_k": 1 if router.e_score_correction_bias is None else 2,
            "scale": router.routed_scaling_factor,
        }
    if type(router) is not FusedTopKBiasRouter:
        raise UnsupportedError(type(router).__name__)
    if router._hash_indices_table is not None or getattr(router, "bias_vl", None) is not None:
        raise UnsupportedError("the choice depends on the token's id")
    return {"scale": router.routed_scaling_factor}


class _Choice:
    def __init__(self, router: BaseRouter) -> None:
        self._router = router
        self._options = {**_options(router), "renormalize": router.renormalize}

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        router = self._router
        bias = getattr(router, "e_score_correction_bias", None)
        bias = None if bias is None else bias.data
        return route(logits, router.top_k, router.scoring_func, bias=bias, **self._options)

    def _compute_routing(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        indices_type: torch.dtype | None,
        *,
        input_ids: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        ids, weights = self.route(router_logits)
        # The rows that fill a CUDA graph's batch should fetch no expert.
        if getattr(self._router, "masks_padding", False):
            is_padding = fused_topk_router.get_moe_padding_mask(len(ids))
            if is_padding is not None:
                ids.masked_fill_(is_padding.unsqueeze(1), -1)
        return weights, ids
