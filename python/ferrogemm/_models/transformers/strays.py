"""A quantized tensor that has no place means a model other than the stored one."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from ..._errors import CheckpointError
from ..checkpoint import Checkpoint
from .names import Places

_LAYER = re.compile(r"(?:^|\.)(?:layers|h)\.(\d+)\.")
# Engines speculate with these, and transformers has no modules for them.
_DRAFT_HEAD = re.compile(r"(?:^|\.)(?:mtp|nextn)\w*\.")
_DRAFT_LAYERS = ("num_nextn_predict_layers", "num_mtp_modules", "mtp_num_hidden_layers")


def check_strays(checkpoint: Checkpoint, model: Any, places: Places) -> None:
    quantized = [name for name, entry in checkpoint.entries.items() if entry.format]
    strays = [name for name in quantized if name not in places]
    if not strays:
        return
    has_any_place = len(strays) < len(quantized)
    ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    unbuilt = _unbuilt_layers(model, Path(checkpoint.entries[strays[0]].path))
    is_other_class = type(model).__name__ not in (model.config.architectures or ())
    # Parts that a class leaves out whole, such as a head or a vision tower.
    blocks = {name[: match.end()] for name in places if (match := _LAYER.search(name))}
    for name in strays:
        layer = _LAYER.search(name)
        is_left_out = (
            is_other_class and has_any_place and not (layer and name[: layer.end()] in blocks)
        )
        if not (
            is_left_out
            or (layer and int(layer[1]) in unbuilt)
            or _DRAFT_HEAD.search(name)
            or any(re.search(text, key) for text in ignored for key in (name, places.renamed[name]))
        ):
            problem = f"it is quantized, and {type(model).__name__} has no place for it"
            raise CheckpointError(f"{checkpoint.entries[name].path}: tensor {name!r}: {problem}")


def _unbuilt_layers(model: Any, shard: Path) -> range:
    """Those that the caller left out by asking for fewer, and those for speculation."""
    config, file = model.config.get_text_config(), shard.with_name("config.json")
    stored = json.loads(file.read_bytes()) if file.is_file() else {}
    stored = stored.get("text_config") or stored
    built = getattr(config, "num_hidden_layers", 0)
    key = getattr(config, "attribute_map", {}).get("num_hidden_layers", "num_hidden_layers")
    drafts = max(stored.get(name) or 0 for name in _DRAFT_LAYERS)
    return range(built, (stored.get(key) or built) + drafts)
