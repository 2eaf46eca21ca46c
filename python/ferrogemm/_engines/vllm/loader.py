"""Moves a model's layers to ferrogemm once vLLM has loaded them, and before it repacks them.

vLLM's own methods thus make, shard and fill every tensor, and a layer that stays is untouched.
"""

from __future__ import annotations

import logging
from functools import partial
from typing import Any

from torch.nn import Module
from vllm import envs
from vllm.config import LoadConfig, VllmConfig
from vllm.model_executor import model_loader
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearBase
from vllm.platforms import current_platform

from ..._native import VERSION
from ..tally import Tally, first_reason
from . import SWITCH, experts, fusion, linear, logger, rotary, routing

# Those that give each tensor as the checkpoint has it.
_LOAD_FORMATS = (
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor"),
    *("pt", "npcache", "mistral", "runai_streamer", "dummy"),
)

# The log's line for each model that this process has loaded.
_tallies: list[str] = []


def register_loaders() -> None:
    for part in linear, experts, routing, fusion:
        part.check_interface()
    loaders = {name: model_loader.get_model_loader(LoadConfig(name)) for name in _LOAD_FORMATS}
    # Its value becomes part of the key of vLLM's compiled graphs, and it reaches Ray's workers.
    envs.environment_variables[SWITCH] = lambda: " ".join([VERSION, *_tallies])
    # It would log two lines for each format.
    registry_log = logging.getLogger(model_loader.__name__)
    level = registry_log.level
    registry_log.setLevel(logging.ERROR)
    for name, loader in loaders.items():
        if not isinstance(loader, _TakingLayers):
            taking = type(type(loader).__name__, (_TakingLayers, type(loader)), {})
            model_loader.register_model_loader(name)(taking)
    registry_log.setLevel(level)


class _TakingLayers(model_loader.BaseModelLoader):
    _vllm_config: VllmConfig | None = None

    def load_model(self, vllm_config: VllmConfig, *arguments: Any, **named: Any) -> Any:
        if obstacle := _obstacle(vllm_config):
            logger.warning("ferrogemm leaves every layer on vLLM: %s.", obstacle)
            return super().load_model(vllm_config, *arguments, **named)
        fusion.add_pass(vllm_config)
        self._vllm_config = vllm_config
        model = super().load_model(vllm_config, *arguments, **named)
        # With this record, vLLM would reload weights straight into tensors that we have replaced.
        vars(model).pop("_ckpt_param_names", None)
        return model

    def load_weights(self, model: Module, *arguments: Any, **named: Any) -> None:
        super().load_weights(model, *arguments, **named)
        # A later call only brings new values.
        config, self._vllm_config = self._vllm_config, None
        if config is not None:
            _tallies.append(str(_take_layers(model, config)))
            logger.info("%s", _tallies[-1])


def _obstacle(config: VllmConfig) -> str | None:
    try:
        is_hopper = current_platform.is_cuda() and current_platform.is_device_capability(90)
        offload = config.offload_config
        obstacles = {
            "it is faster only on Hopper GPUs, as far as has been measured": not is_hopper,
            "weights are offloaded": offload.uva.cpu_offload_gb
            or offload.prefetch.offload_group_size,
            "--monokernel is set": getattr(config.kernel_config, "monokernel", False),
        }
    except AttributeError as missing:
        return f"this version does not fit: {missing}"
    return first_reason(obstacles)


def _take_layers(model: Module, config: VllmConfig) -> Tally:
    tally, gates = Tally("vLLM"), []
    parents = {child: parent for parent in model.modules() for child in parent.children()}
    for runner in (module for module in parents if isinstance(module, MoERunner)):
        if tally.offer("experts", partial(experts.take, runner, parents[runner], config)):
            tally.offer("router", partial(routing.take, runner))
            gates.append(runner.gate)
    for layer in (module for module in parents if isinstance(module, LinearBase)):
        tally.offer("linear", partial(linear.take, layer, config, layer in gates))
    fusion.expose_activations(model)
    rotary.expose_ropes(model)
    return tally
