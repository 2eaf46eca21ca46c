"""Moves a model's layers to ferrogemm once vLLM has loaded them, and before it repacks them.

vLLM's own methods thus make, shard and fill every tensor, and a layer that stays is untouched.
"""

from __future__ import annotations

import functools
import logging
from typing import Any

from torch.nn import Module
from vllm.config import LoadConfig, VllmConfig
from vllm.model_executor import model_loader
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearBase
from vllm.platforms import current_platform

from ..tally import Tally
from . import experts, fusion, linear, logger, routing

# Those that give each tensor as the checkpoint has it.
_LOAD_FORMATS = (
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor"),
    *("pt", "npcache", "mistral", "runai_streamer", "dummy"),
)


def register_loaders() -> None:
    for part in linear, experts, routing:
        part.check_interface()
    loaders = {name: model_loader.get_model_loader(LoadConfig(name)) for name in _LOAD_FORMATS}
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
        else:
            fusion.add_pass(vllm_config)
            self._vllm_config = vllm_config
        return super().load_model(vllm_config, *arguments, **named)

    def load_weights(self, model: Module, *arguments: Any, **named: Any) -> None:
        super().load_weights(model, *arguments, **named)
        # A later call only brings new values.
        config, self._vllm_config = self._vllm_config, None
        if config is not None:
            logger.info("%s", _take_layers(model, config))


def _obstacle(config: VllmConfig) -> str | None:
    if not (current_platform.is_cuda() and current_platform.is_device_capability(90)):
        return "it is faster only on Hopper GPUs, as far as has been measured"
    offload = config.offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        return "weights are offloaded"
    return None


def _take_layers(model: Module, config: VllmConfig) -> Tally:
    tally, gates = Tally("vLLM"), set()
    for runner in model.modules():
        if isinstance(runner, MoERunner) and tally.offer(
            "experts", functools.partial(experts.take, runner, config)
        ):
            tally.offer("router", functools.partial(routing.take, runner))
            gates.add(runner.gate)
    for layer in model.modules():
        if isinstance(layer, LinearBase):
            tally.offer("linear", functools.partial(linear.take, layer, config, layer in gates))
    fusion.expose_activations(model)
    return tally
