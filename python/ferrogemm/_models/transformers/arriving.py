"""Quantizes a plain checkpoint while it loads, as `FineGrainedFP8Config` asks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from ... import _native
from ..._errors import UnsupportedError
from ..._ops.quantize import Quantized, quantize
from ..experts import FrozenExperts, frozen_stack
from ..precision import BLOCK, frozen_weight
from ..stacks import stacks_of
from ..weights import parts_of
from .layers import layer_for
from .readers import layers_read_directly

_SENSITIVE = ("router", "state-space projection")
_MX_BLOCK = 32


class QuantizeOnArrival(ConversionOps):
    """A layer is swapped only once its weight has come, so one that never comes stays plain."""

    def __init__(self, model: Any, asked: dict[str, Any], conversions: list[Any]) -> None:
        self.block = rows, cols = tuple(asked.get("weight_block_size") or (BLOCK, BLOCK))
        if rows not in (1, _MX_BLOCK, BLOCK) or cols not in (_MX_BLOCK, BLOCK):
            raise UnsupportedError(f"weight_block_size: no kernel takes {rows}x{cols} blocks")
        self.rounds_up = asked.get("scale_fmt") == "ue8m0"
        listed: Any = asked.get("modules_to_not_convert")
        for step in conversions if listed else ():
            listed = [*{*listed, *(step.rename_source_key(name)[0] for name in listed)}]
        skipped = HfQuantizer.get_modules_to_not_convert(model, listed, model._keep_in_fp32_modules)
        tied, read = model.all_tied_weights_keys, layers_read_directly(model)
        self.targets: set[str] = set()
        for path, module in model.named_modules():
            if module in read or not should_convert_module(path, skipped):
                continue
            if stacks := stacks_of(module):
                self.targets.update(f"{path}.{stack}" for stack in stacks.names)
            elif isinstance(module, torch.nn.Linear) and f"{path}.weight" not in tied:
                role = _native.LayerPattern.role(path, module.out_features, module.in_features)
                self.targets.update([] if role in _SENSITIVE else [f"{path}.weight"])

    def __deepcopy__(self, memo: object) -> QuantizeOnArrival:
        return self

    def convert(self, input_dict: dict[str, Any], model: Any, **_: Any) -> dict[str, Tensor]:
        converted: dict[str, Tensor] = {}
        for target, given in input_dict.items():
            master = given[0] if isinstance(given, list) else given
            fits = target in self.targets and model.get_parameter(target).shape == master.shape
            self.targets.discard(target)
            converted.update(self._swap(model, target, master) if fits else {target: master})
        return converted

    def _swap(self, model: Any, target: str, master: Tensor) -> dict[str, Tensor]:
        path, _, name = target.rpartition(".")
        module: Any = model.get_submodule(path)
        if name == "weight":
            weight = self._quantized(master)
            if (module := layer_for(module, weight)) is None:
                return {target: master}
            keys = module.part_names()
        else:
            if stacks := stacks_of(module):
                module = FrozenExperts(module, stacks, module._parameters)
            weight = frozen_stack(master, name, module.stacks, self._quantized)
            module.hold(name, weight)
            keys = module.part_names(name)
        model.set_submodule(path, module)
        return {f"{path}.{keys[part]}": tensor for part, tensor in parts_of(weight).items()}

    def _quantized(self, master: Tensor) -> Quantized:
        """Blocks that `quantize` lacks become single rows."""
        if self.block[1] == _MX_BLOCK:
            values, scales = frozen_weight(master, "mxfp8")
            return Quantized(values, (scales.view(torch.uint8).float() - 127).exp2())
        if self.block[0] == BLOCK and not self.rounds_up:
            return frozen_weight(master, "fp8")  # type: ignore[no-any-return]
        name = "block" if self.block[0] == BLOCK else "token"
        return quantize(master, name, power_of_two=self.rounds_up)  # type: ignore[call-overload, no-any-return]
