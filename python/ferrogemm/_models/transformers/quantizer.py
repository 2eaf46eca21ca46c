"""The quantizer that ferrogemm registers with transformers."""

from __future__ import annotations

import copy
from typing import Any

import torch
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..checkpoint import Checkpoint
from ..experts import FrozenExperts
from .arriving import QuantizeOnArrival
from .layers import FP8Linear, LoadedLinear
from .placement import Placement, place
from .saving import stored_state

METHOD = "ferrogemm"


@register_quantization_config(METHOD)
class Scheme(QuantizationConfigMixin):
    """Any `quantization_config`. While a model loads, it is ours, around the `stated` one."""

    def __init__(self, **fields: Any) -> None:
        self.__dict__.update(fields)


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    is_trainable = False
    is_compileable = True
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
        if tables := scheme.stated.get("modules_to_convert"):
            from transformers.integrations.finegrained_fp8 import replace_with_fp8_embedding

            replace_with_fp8_embedding(
                self.model, tables, scheme.stated.get("modules_to_not_convert")
            )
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
        return model

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        # transformers then saves only the adapters.
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}
        state, scheme = stored_state(model)
        if scheme is not None:
            if tables := self.quantization_config.stated.get("modules_to_convert"):
                scheme["modules_to_convert"] = tables
            model.config.quantization_config = Scheme(**scheme)
            # DeepSeek V4 says apart from its scheme that experts are FP4 under FP8's names.
            if any(
                tensor.dtype == torch.int8 and ".experts." in key for key, tensor in state.items()
            ):
                model.config.expert_dtype = "fp4"
            elif getattr(model.config, "expert_dtype", None) == "fp4":
                model.config.expert_dtype = None
        return state, {}


def quantizer_for(stated: dict[str, Any]) -> Quantizer:
    """For a model that has its quantized weights from elsewhere than `from_pretrained`'s scheme."""
    return Quantizer(Scheme(quant_method=METHOD, stated=stated, dequantize=False))
