"""Moves a model's layers to ferrogemm once SGLang has loaded and prepared them.

Only kernels are replaced. Tensors stay as SGLang laid them out and are looked up at each call, so
whatever reads or updates them works as before, and its own kernel can still take any call.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.model_executor.model_runner_components.load_model_utils import (
    load_model_with_memory_saver,
)
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_exec, get_lora, get_parallel, get_platform
from torch.nn import Module

from ..._native import Backlog
from ..tally import Tally, first_reason
from . import experts, linear, logger, report_misfit, routing


def register_hook() -> None:
    for part in linear, experts:
        part.check_interface()
    load = load_model_with_memory_saver
    HookRegistry.register(f"{load.__module__}.{load.__name__}", _after_loading, HookType.AFTER)


def _after_loading(loaded: Any, *_: object, **__: object) -> None:
    try:
        model, obstacle = loaded.model, _obstacle()
    except AttributeError as misfit:
        report_misfit(misfit)
        return
    if obstacle:
        logger.warning("ferrogemm leaves every layer on SGLang: %s.", obstacle)
        return
    with torch.no_grad():
        tally = _take_layers(model)
    Backlog.wait()
    logger.info("%s", tally)


def _obstacle() -> str | None:
    settings, parallel = get_exec(), get_parallel()
    offload = settings.offload
    fetched = parallel.dwdp_size, parallel.dense_dwdp_size, parallel.shared_experts_dwdp_size
    obstacles = {
        "it is faster only on Hopper GPUs, as far as has been measured": not get_platform().is_sm90,
        "weights are offloaded": offload.cpu_offload_gb > 0 or offload.offload_group_size > 0,
        "weights are fetched from other ranks": any((size or 1) > 1 for size in fetched),
        "LoRA is enabled": get_lora().enable_lora or get_lora().lora_paths,
        # A call's scratch memory would come from that pool too, which ranks must grow in step.
        "results go to symmetric memory": settings.comm.enable_symm_mem,
        "results must match a trainer's bits": settings.deterministic.rl_on_policy_target,
    }
    return first_reason(obstacles)


def _take_layers(model: Module) -> Tally:
    tally = Tally("SGLang")
    taken = [
        layer
        for layer in model.modules()
        if isinstance(layer, FusedMoE) and tally.offer("experts", partial(experts.take, layer))
    ]
    for block in model.modules():
        routers = [part for part in block.children() if isinstance(part, TopK)]
        layers = [part for part in block.children() if part in taken]
        if len(routers) == len(layers) == 1:
            tally.offer("router", partial(routing.take, *routers, *layers))
    for layer in model.modules():
        if isinstance(layer, LinearBase):
            tally.offer("linear", partial(linear.take, layer))
    return tally
