"""`moe` in the place of the function that SGLang's Triton runner calls.

It keeps that function's contract. Ids are already local to the rank, or -1. A fused shared expert
is one more expert and slot. The sum is multiplied by `routed_scaling_factor`.
"""

from __future__ import annotations

import inspect
from typing import Any

from sglang.srt.layers.moe import MoeRunnerConfig, get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.triton import TritonMoeQuantInfo, fused_experts_none_to_triton
from sglang.srt.layers.moe.token_dispatcher.standard import (
    StandardCombineInput,
    StandardDispatchOutput,
)
from sglang.srt.layers.moe.topk import is_expert_remapping_enabled
from sglang.srt.layers.moe.utils import is_moe_runner_backend_explicit
from sglang.srt.runtime_context import get_exec

from ..._errors import UnsupportedError
from .. import calls, weights
from ..tally import first_reason
from ..weights import Shape, Weight
from .settings import is_batch_invariant, refuse_other_fields

_METHODS = (
    *("UnquantizedFusedMoEMethod", "Fp8MoEMethod"),
    *("CompressedTensorsW8A8Fp8MoE", "W8A8FP8MoEMethod"),
)
_KNOWN_TENSORS = (
    *("w13_weight", "w2_weight", "w13_scale", "w2_scale", "b13", "b2"),
    *("use_fp8_w8a8", "per_channel_quant", "block_shape", "w2_block_shape"),
    "fuse_swiglu_interleaved",
)
_KNOWN_CONFIG = (
    *("num_experts", "num_local_experts", "num_fused_shared_experts", "top_k", "params_dtype"),
    *("hidden_size", "intermediate_size_per_partition", "layer", "layer_id", "runner_backend"),
    *("activation", "is_gated", "gemm1_alpha", "gemm1_clamp_limit", "gate_up_interleaved"),
    *("routing_method_type", "routed_scaling_factor", "apply_router_weight_on_input", "inplace"),
)
# Ours for each of SGLang's: its name, whether it has a gate, and the slope of its sigmoid.
_ACTIVATIONS = {
    ("silu", True, None): "swiglu",
    ("silu", True, 1.702): "swiglu_oai",
    ("gelu", True, None): "geglu",
    ("gelu_tanh", True, None): "geglu_tanh",
    ("relu2", False, None): "relu2",
}


def check_interface() -> None:
    arguments = list(inspect.signature(fused_experts_none_to_triton).parameters)
    if len(arguments) != 3:
        raise TypeError(f"the Triton runner's function takes ({', '.join(arguments)})")
    expected = "hidden_states", "hidden_states_scale", "topk_output", "hidden_states_pre_quant"
    if StandardDispatchOutput._fields != expected:
        raise TypeError(f"StandardDispatchOutput holds {', '.join(StandardDispatchOutput._fields)}")


def take(layer: FusedMoE) -> str:
    method = layer.scheme or layer.quant_method
    if obstacle := _obstacle(layer, method):
        raise UnsupportedError(obstacle)
    config, tensors = method.runner.config, method.get_triton_quant_info(layer)
    refuse_other_fields(config, *_KNOWN_CONFIG)
    refuse_other_fields(tensors, *_KNOWN_TENSORS)
    gate_up, down = _read(tensors, config)
    kernel = _Kernel(gate_up.format, _options(tensors, config))
    x = down.tensors[0].new_zeros(1, config.hidden_size, dtype=config.params_dtype)
    calls.rehearse_experts(x, config.top_k, gate_up, down, **kernel.options(tensors))
    method.runner.fused_func = kernel.run
    return gate_up.name


def _obstacle(layer: FusedMoE, method: Any) -> str | None:
    moe = get_exec().moe
    function = getattr(getattr(method, "runner", None), "fused_func", None)
    obstacles = {
        "tokens move between ranks": not get_moe_a2a_backend().is_none(),
        "experts move between ranks": is_expert_remapping_enabled() or moe.elastic_ep_backend,
        "--ep-dispatch-algorithm is set": moe.ep_dispatch_algorithm,
        "--moe-runner-backend is set": is_moe_runner_backend_explicit(get_moe_runner_backend()),
        type(layer).__name__: type(layer) is not FusedMoE,
        type(method).__name__: type(method).__name__ not in _METHODS,
        "their runner is not Triton's": function is not fused_experts_none_to_triton,
    }
    return first_reason(obstacles)


def _read(tensors: TritonMoeQuantInfo, config: MoeRunnerConfig) -> tuple[Weight, Weight]:
    hidden, intermediate = config.hidden_size, config.intermediate_size_per_partition
    gate_up = Shape([intermediate] * (2 if config.is_gated else 1), hidden)
    down = Shape([hidden], intermediate)
    if not tensors.use_fp8_w8a8:
        return weights.plain(tensors.w13_weight, gate_up), weights.plain(tensors.w2_weight, down)
    down_block = tensors.w2_block_shape or tensors.block_shape
    return (
        weights.fp8(tensors.w13_weight, tensors.w13_scale, gate_up, tensors.block_shape),
        weights.fp8(tensors.w2_weight, tensors.w2_scale, down, down_block),
    )


def _options(tensors: TritonMoeQuantInfo, config: MoeRunnerConfig) -> dict[str, Any]:
    name = _ACTIVATIONS.get((config.activation, config.is_gated, config.gemm1_alpha))
    # With any other activation, SGLang's limit is not our clamp.
    if name is None or (config.gemm1_clamp_limit is not None) != (name == "swiglu_oai"):
        raise UnsupportedError(f"the activation {config.activation}, or its constants")
    # We would weigh the input ahead of the bias, and SGLang behind it.
    if config.apply_router_weight_on_input and tensors.b13 is not None:
        raise UnsupportedError("biases with routing weights on the input")
    return {
        "activation": name,
        "clamp": config.gemm1_clamp_limit,
        "interleaved": tensors.fuse_swiglu_interleaved
        or (name == "swiglu_oai" and config.gate_up_interleaved),
        "weights_on_input": config.apply_router_weight_on_input,
        "total_experts": config.num_experts,
        "settings": calls.SETTINGS[is_batch_invariant()],
    }


class _Kernel:
    def __init__(self, format: str, options: dict[str, Any]) -> None:
        self._format, self._options = format, options

    def options(self, tensors: TritonMoeQuantInfo) -> dict[str, Any]:
        return {**self._options, "gate_up_bias": tensors.b13, "down_bias": tensors.b2}

    def run(
        self, inputs: StandardDispatchOutput, tensors: TritonMoeQuantInfo, config: MoeRunnerConfig
    ) -> StandardCombineInput:
        x, x_scales, (factors, ids, _), quantized = inputs
        # Beside a quantized input, `x` may have only the tokens' shape and not their values.
        if quantized is not None or x_scales is not None:
            return fused_experts_none_to_triton(inputs, tensors, config)
        gate_up, down = (
            Weight([values, scales] if self._format else [values], self._format)
            for values, scales in [
                (tensors.w13_weight, tensors.w13_scale),
                (tensors.w2_weight, tensors.w2_scale),
            ]
        )
        scale = 1 if config.routed_scaling_factor is None else config.routed_scaling_factor
        if scale != 1 and not config.apply_router_weight_on_input:
            factors, scale = factors * scale, 1
        # `inplace` allows a runner to overwrite `x`. Models take the result that is returned.
        y = calls.experts(x.detach(), ids, factors.detach(), gate_up, down, **self.options(tensors))
        return StandardCombineInput(y if scale == 1 else y * scale)
