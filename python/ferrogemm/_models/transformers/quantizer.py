"""The quantizer that ferrogemm registers with transformers."""

from __future__ import annotations

import copy
import sys
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...nn import FrozenLinear
from ..ahead import compile_ahead
from ..checkpoint import Checkpoint
from ..eager import share_inputs
from ..experts import FrozenExperts
from ..fusing import fuse_modules
from .arriving import QuantizeOnArrival
from .layers import FP8Linear, LoadedLinear
from .placement import Placement, place
from .saving import stored_state
from .scheme import complete

METHOD = "ferrogemm"


@register_quantization_config(METHOD)
class Scheme(QuantizationConfigMixin):
    """Any `quantization_config`. While a model loads, it is ours, around the `stated` one."""

    # What transformers' FP8 config has where the files are silent.
    activation_scheme, dequantize, scale_fmt = "dynamic", False, "float"
    modules_to_convert = modules_to_not_convert = weight_block_size = None

    def __init__(self, **fields: Any) -> None:
        self.__dict__.update(fields)


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    is_trainable = False
    is_compileable = True
    # As `patch_transformers` was last told.
    fuses_norms = True
    # Present while a model loads.
    model: Any = None
    placement: Placement | None = None
    on_arrival: QuantizeOnArrival | None = None

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        files = map(str, kwargs.get("checkpoint_files") or ())
        self.model, self.files = model, [file for file in files if file.endswith(".safetensors")]

    def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
        """Layers are swapped here, where the caller's `key_mapping` is known and no device map."""
        if self.model is not None and not self.pre_quantized:
            stated = self.quantization_config.stated
            self.on_arrival = QuantizeOnArrival(self.model, stated, copy.deepcopy(conversions))
        elif self.model is not None and self.files:
            self.follow(self.files, conversions)
        return conversions

    def follow(self, files: list[str], conversions: list[Any]) -> Placement:
        """The tensors say what is quantized more surely than a list in any dialect."""
        checkpoint, scheme = Checkpoint(files, torch.device("cpu")), self.quantization_config
        tables = _keep_tables(self.model, checkpoint, scheme.stated.get("modules_to_convert") or [])
        self.placement = place(checkpoint, self.model, conversions, not scheme.dequantize)
        # With nothing left quantized, the model saves as a plain one.
        scheme.dequantize = not (self.placement.quantized or tables)
        return self.placement

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return self.on_arrival is not None and param_name in self.on_arrival.targets

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        return 1 if self.param_needs_quantization(model, param_name) else param.element_size()

    def get_quantize_ops(self) -> Any:
        return self.on_arrival

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        self.model = self.placement = self.on_arrival = None
        if not self.quantization_config.dequantize:
            model.config.quantization_config = Scheme(**self.quantization_config.stated)
        for module in model.modules():
            if isinstance(module, (FP8Linear, LoadedLinear, FrozenExperts)):
                module.requires_grad_(False)
        share_inputs(model)
        fuse_modules(model, self.fuses_norms)
        give_quantizers(model, self.quantization_config.stated)
        compile_ahead(model)
        return model

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        # transformers then saves only the adapters.
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}
        # transformers drops the state dict that it was given, and does not pass it here.
        given = sys._getframe(1).f_locals.get("state_dict")
        state, scheme = stored_state(model, model.state_dict() if given is None else dict(given))
        if scheme is not None:
            complete(scheme, state, model.config, self.quantization_config.stated)
            model.config.quantization_config = Scheme(**scheme)
        return state, {}


def _keep_tables(model: Any, checkpoint: Checkpoint, listed: list[str]) -> list[str]:
    """FP8 embedding tables, in transformers' own module."""
    unscaled = [
        name
        for name, entry in checkpoint.entries.items()
        if entry.dtype == "float8_e4m3fn" and not entry.format
    ]
    tables = [table for table in listed if any(table in name for name in unscaled)]
    if tables:
        from transformers.integrations.finegrained_fp8 import (
            FP8Embedding,
            replace_with_fp8_embedding,
        )

        dtype = model.dtype
        for module in replace_with_fp8_embedding(model, tables).modules():
            if isinstance(module, FP8Embedding):
                module.weight_scale.data = module.weight_scale.data.to(dtype)
    return tables


def give_quantizers(model: Any, stated: dict[str, Any]) -> None:
    """To each transformers model in this one that has our layers, so that it can be saved."""
    for owner in model.modules():
        is_free = isinstance(owner, PreTrainedModel) and not getattr(owner, "hf_quantizer", None)
        ours = FrozenLinear, FP8Linear, FrozenExperts
        if is_free and any(isinstance(module, ours) for module in owner.modules()):
            owner.hf_quantizer = quantizer_for(stated)


def quantizer_for(stated: dict[str, Any]) -> Quantizer:
    """For a model that has its quantized weights from elsewhere than `from_pretrained`'s scheme."""
    return Quantizer(Scheme(quant_method=METHOD, stated=stated, dequantize=False))
