"""What SGLang's settings ask of a kernel."""

from __future__ import annotations

import dataclasses
from typing import Any

from sglang.srt.runtime_context import get_exec

from ..._errors import UnsupportedError


def is_batch_invariant() -> bool:
    return bool(get_exec().deterministic.enable_deterministic_inference)


def refuse_other_fields(record: Any, *known: str) -> None:
    """Any other field that is in use, such as one of a later version, might change the result."""
    if not dataclasses.is_dataclass(record):
        raise UnsupportedError(f"this version's {type(record).__name__} does not fit")
    for field in dataclasses.fields(record):
        if field.init and field.name not in known:
            value = getattr(record, field.name)
            if type(value) is not type(field.default) or value != field.default:
                raise UnsupportedError(f"{field.name} is set")
