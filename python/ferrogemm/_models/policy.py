"""Which precision each layer of a model gets."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from .. import _native
from .._errors import ArgumentTypeError, InvalidArgumentError
from .precision import INFERENCE_ONLY, Precision, check_precision


@dataclasses.dataclass(frozen=True)
class Policy:
    """A precision for all linear layers, and others by name. None leaves a layer as it is.

    The keys of `overrides` are patterns, such as "layers.0", "*.down_proj" or "re:.*\\\\.mlp", and
    the last one that matches counts. With `training`, layers keep their master weights.
    Otherwise RMSNorm modules and gated MLPs are fused on a GPU, unless `fuse_norms` is false.
    """

    precision: Precision | None = "fp8"
    overrides: Mapping[str, Precision | None] = dataclasses.field(default_factory=dict)
    training: bool = False
    fuse_norms: bool = True

    def __post_init__(self) -> None:
        for name in ("training", "fuse_norms"):
            if not isinstance(flag := getattr(self, name), bool):
                raise ArgumentTypeError(f"{name}: expected a bool, got {flag!r}")
        if not isinstance(self.overrides, Mapping) or not all(
            isinstance(pattern, str) for pattern in self.overrides
        ):
            raise ArgumentTypeError("overrides: expected a mapping from patterns to precisions")
        object.__setattr__(self, "overrides", dict(self.overrides))
        self._check("precision", self.precision)
        for pattern, precision in self.overrides.items():
            _native.LayerPattern(pattern)
            self._check(f"overrides[{pattern!r}]", precision)

    def _check(self, name: str, precision: Precision | None) -> None:
        if precision is not None:
            check_precision(name, precision)
        if self.training and precision in INFERENCE_ONLY:
            raise InvalidArgumentError(f"{name}: {precision} is for inference only, not training")


def as_policy(config: Any) -> Policy:
    if isinstance(config, Policy):
        return config
    if isinstance(config, str):
        check_precision("config", config)
        config = {"precision": config}
    if not isinstance(config, Mapping):
        expected = "a Policy, a mapping of its fields or a precision"
        raise ArgumentTypeError(f"config: expected {expected}, got {type(config).__name__}")
    fields = [field.name for field in dataclasses.fields(Policy)]
    if unknown := [key for key in config if key not in fields]:
        raise InvalidArgumentError(f"config: expected keys among {fields}, got {unknown[0]!r}")
    return Policy(**config)


def overridden(policy: Policy, layers: list[list[str]]) -> dict[str, Precision | None]:
    """The precisions of those layers that a pattern picks by any name, under their first names."""
    chosen: dict[str, Precision | None] = {}
    for text, precision in policy.overrides.items():
        matches = _native.LayerPattern(text).matches
        picked = [names[0] for names in layers if any(map(matches, names))]
        if not picked:
            expected = "patterns that each match a linear layer"
            raise InvalidArgumentError(f"overrides: expected {expected}, got {text!r}")
        chosen.update(dict.fromkeys(picked, precision))
    return chosen
