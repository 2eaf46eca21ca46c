"""vLLM's routed experts on `moe`. Its runner still adds shared experts and reduces over ranks."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ..._errors import UnsupportedError
from .. import calls
from ..interface import check_overrides
from ..tally import first_reason
from ..weights import Shape, Weight
from .schemes import Stored

_PREFIXES = "w13_", "w2_"
_ACTIVATIONS = {
    "silu": "swiglu",
    "gelu": "geglu",
    "gelu_tanh": "geglu_tanh",
    "relu2_no_mul": "relu2",
    "situ": "situ",
    "swigluoai_uninterleave": "swiglu_oai",
}
# The sigmoid's slope, the term beside the up, and the clamp. vLLM's "swigluoai" has them built in.
_GPT_OSS = 1.702, 1.0, 7.0


def check_interface() -> None:
    check_overrides(FusedMoEMethodBase, ExpertsMethod, "apply", "process_weights_after_loading")


def take(runner: MoERunner, block: Module, config: VllmConfig) -> str:
    layer = runner.routed_experts
    if obstacle := _obstacle(runner, block, config):
        raise UnsupportedError(obstacle)
    options = {
        **_activation(layer),
        "first_expert": _first_expert(layer),
        "total_experts": layer.global_num_experts,
        "weights_on_input": layer.apply_router_weight_on_input,
        "settings": calls.SETTINGS[envs.VLLM_BATCH_INVARIANT],
    }
    method = _named(type(layer.quant_method).__name__)(layer.quant_method, options)
    gate_up, down = method.read(layer)
    x = down.tensors[0].new_zeros(1, layer.hidden_size, dtype=config.model_config.dtype)
    calls.rehearse_experts(x, layer.top_k, gate_up, down, **options, **_biases(layer))
    # vLLM's own may be a module, whose place nothing else can take.
    del layer.quant_method
    layer.quant_method = method
    return gate_up.name


def _obstacle(runner: MoERunner, block: Module, config: VllmConfig) -> str | None:
    layer = runner.routed_experts
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    obstacles = {
        # A model's own classes may hand the weights to its own kernels.
        type(runner).__name__: type(runner) is not MoERunner,
        type(layer).__name__: type(layer).__name__ not in ("RoutedExperts", "GptOssRoutedExperts"),
        type(block).__name__: hasattr(block, "process_weights_after_loading"),
        "--moe-backend is set": config.kernel_config.moe_backend != "auto",
        "LoRA is enabled": moe.is_lora_enabled,
        "experts move between ranks": parallel.enable_eplb,
        "tokens move between ranks": max(moe.dp_size, moe.sp_size, moe.pcp_size) > 1,
        "shared experts are among them": layer.expert_map_manager.num_fused_shared_experts,
        "the model sums their results": getattr(moe, "use_deferred_moe_finalize", False),
    }
    return first_reason(obstacles)


def _activation(layer: RoutedExperts) -> dict[str, Any]:
    theirs, name = layer.activation.value, _ACTIVATIONS.get(layer.activation.value)
    constants = slope, term, limit = layer.swiglu_alpha, layer.swiglu_beta, layer.swiglu_limit
    if theirs == "swigluoai" and all(
        given in (None, own) for given, own in zip(constants, _GPT_OSS)
    ):
        return {"activation": "swiglu_oai", "clamp": _GPT_OSS[2], "interleaved": True}
    if name == "swiglu_oai":
        has_our_constants = (slope, term) == _GPT_OSS[:2]
    else:
        has_our_constants = slope in (None, 1) and not term and (limit is None or name == "swiglu")
    if name is None or not has_our_constants:
        raise UnsupportedError(f"the activation {theirs}, or its constants")
    options = {"activation": name, "clamp": limit}
    if name == "situ":
        betas = layer.moe_config.activation_situ_beta, layer.moe_config.activation_situ_linear_beta
        if None in betas:
            raise UnsupportedError("the activation situ without a limit on the up")
        options["situ_betas"] = betas
    return options


def _first_expert(layer: RoutedExperts) -> int:
    if layer.expert_map is None:
        return 0
    places, count = layer.expert_map.cpu(), layer.local_num_experts
    first = int((places >= 0).int().argmax())
    if not torch.equal(places[first : first + count].long(), torch.arange(count, device="cpu")):
        raise UnsupportedError("a rank's experts are not consecutive")
    return first


def _biases(layer: RoutedExperts) -> dict[str, Tensor | None]:
    gate_up, down = (getattr(layer, prefix + "bias", None) for prefix in _PREFIXES)
    return {"gate_up_bias": gate_up, "down_bias": down}


@functools.cache
def _named(name: str) -> type[ExpertsMethod]:
    """When weights are reloaded, the layer tells their layout by the name of its method's class."""
    return type(name, (ExpertsMethod,), {})


class ExpertsMethod(FusedMoEMethodBase):
    def __init__(self, original: FusedMoEMethodBase, options: dict[str, Any]) -> None:
        super().__init__(original.moe)
        self.original, self.options = original, options
        # Loaders ask for these too.
        for name in "uses_weight_scale_2_pattern", "use_global_sf", "weight_dtype":
            if hasattr(original, name):
                setattr(self, name, getattr(original, name))

    def create_weights(self, *arguments: Any, **named: Any) -> None:
        self.original.create_weights(*arguments, **named)

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        return None

    def maybe_make_prepare_finalize(self, routing_tables: object = None) -> None:
        return None

    def read(self, layer: RoutedExperts) -> list[Weight]:
        hidden, intermediate = layer.hidden_size, layer.intermediate_size_per_partition
        widths = [intermediate] * (2 if layer.activation.is_gated else 1)
        shapes = Shape(widths, hidden), Shape([hidden], intermediate)
        return [
            Stored(layer, prefix).read(self.original, shape)
            for prefix, shape in zip(_PREFIXES, shapes)
        ]

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        self.parts = [
            (Stored(layer, prefix).replace(weight), weight.format)
            for prefix, weight in zip(_PREFIXES, self.read(layer))
        ]

    def apply(
        self,
        layer: RoutedExperts,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: object,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        gate_up, down = (
            Weight([getattr(layer, name) for name in names], format) for names, format in self.parts
        )
        return calls.experts(
            x, topk_ids, topk_weights, gate_up, down, **self.options, **_biases(layer)
        )
