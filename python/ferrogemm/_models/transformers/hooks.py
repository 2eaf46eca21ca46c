"""Two of transformers' functions are wrapped, for want of a public way to do either job.

One hands other tools' schemes to our quantizer. The other lets our reader load the weights.
"""

from __future__ import annotations

import functools
import json
import tempfile
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from transformers import modeling_utils
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.integrations.accelerate import get_device
from transformers.quantizers.auto import get_hf_quantizer
from transformers.utils import cached_file

from ... import _native
from .checks import refuse_unread_weights
from .loading import load
from .quantizer import METHOD, Quantizer, Scheme, quantizer_for

_SCHEME_FIELDS = ("quantization_config", "compression_config")
_OWN_FILE = "hf_quant_config.json"


def install() -> bool:
    """False if it was done already."""
    was_installed = modeling_utils.get_hf_quantizer is _get_quantizer
    vars(modeling_utils).update(
        get_hf_quantizer=_get_quantizer, convert_and_load_state_dict_in_model=_load
    )
    return not was_installed


def uninstall() -> None:
    vars(modeling_utils).update(
        get_hf_quantizer=get_hf_quantizer,
        convert_and_load_state_dict_in_model=convert_and_load_state_dict_in_model,
    )


def _fields(scheme: Any) -> dict[str, Any]:
    fields = scheme.to_dict() if hasattr(scheme, "to_dict") else scheme
    return fields if isinstance(fields, dict) else {}


@functools.wraps(get_hf_quantizer)
def _get_quantizer(config: Any, asked: Any, *rest: Any, **named: Any) -> Any:
    parts = config, config.get_text_config(decoder=True)
    schemes = (getattr(part, field, None) for field in _SCHEME_FIELDS for part in parts)
    stored, wishes = _fields(next(filter(None, schemes), None)), _fields(asked)
    # Another tool's config asks for that tool.
    if (asked is not None and wishes.get("quant_method") not in ("fp8", "mxfp8")) or named.get(
        "gguf_file"
    ):
        return get_hf_quantizer(config, asked, *rest, **named)
    if stored:
        is_ours = _native.Checkpoint.is_known_scheme(json.dumps(stored, default=str))
    else:
        is_ours = bool(config.name_or_path) and Path(config.name_or_path, _OWN_FILE).is_file()
    if is_ours:
        for part in parts:
            for field in _SCHEME_FIELDS:
                vars(part).pop(field, None)
        widens = bool(wishes.get("dequantize") or stored.get("dequantize"))
        stated = stored or {"quant_method": "modelopt"}
        config.quantization_config = {
            "quant_method": METHOD,
            "stated": stated,
            "dequantize": widens,
        }
        asked = None
    elif asked is not None:
        ours = Scheme(quant_method=METHOD, stated=wishes, dequantize=False)
        asked = None if wishes.get("dequantize") else ours
    return get_hf_quantizer(config, asked, *rest, **named)


@functools.wraps(convert_and_load_state_dict_in_model)
def _load(
    model: Any, state_dict: dict[str, Any], load_config: Any, disk_offload_index: Any = None
) -> Any:
    quantizer, conversions = load_config.hf_quantizer, load_config.weight_mapping or []
    if quantizer is None and (folder := _folder_with_own_scheme(state_dict, load_config)):
        model.hf_quantizer = quantizer = quantizer_for({"quant_method": "modelopt"})
        quantizer.preprocess_model(model)
        placement = quantizer.follow([folder], conversions)
        result = load(model, state_dict, placement, load_config, disk_offload_index)
        quantizer.postprocess_model(model)
        return result
    # An adapter's tensors come later, through the same function.
    is_ours = isinstance(quantizer, Quantizer) and quantizer.model is model
    if is_ours and quantizer.placement is not None:
        return load(model, state_dict, quantizer.placement, load_config, disk_offload_index)
    if is_ours and quantizer.pre_quantized:
        # Our reader takes only safetensors files.
        with tempfile.TemporaryDirectory() as folder:
            config = {
                **model.config.to_dict(),
                _SCHEME_FIELDS[0]: quantizer.quantization_config.stated,
            }
            Path(folder, "config.json").write_text(json.dumps(config, default=str))
            copies = {name: t.contiguous().to("cpu", copy=True) for name, t in state_dict.items()}
            save_file(copies, Path(folder, "model.safetensors"))
            placement = quantizer.follow([folder], conversions)
            return load(model, copies, placement, load_config, disk_offload_index)
    if is_ours:
        # What stays on disk is read from the files as it is.
        targets, homes = quantizer.on_arrival.targets, load_config.device_map
        targets -= {target for target in targets if get_device(homes, target) == "disk"}
    info, offloaded = convert_and_load_state_dict_in_model(
        model, state_dict, load_config, disk_offload_index
    )
    if quantizer is None or is_ours:
        refuse_unread_weights(state_dict, info, load_config)
    return info, offloaded


def _folder_with_own_scheme(state: dict[str, Any], options: Any) -> str | None:
    """ModelOpt may state its scheme only in a file that transformers does not fetch."""
    model = options.pretrained_model_name_or_path
    if not model or not any(name.endswith(".weight_scale") for name in state):
        return None
    how = {**(options.download_kwargs or {}), "_raise_exceptions_for_missing_entries": False}
    file = cached_file(model, _OWN_FILE, **how)
    return str(Path(file).parent) if file else None
