"""Between the names in a checkpoint's files and a model's own, by transformers' conversions."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from ..stacks import DOWN, Stacks, stacks_of

# As llm-compressor names the layers of one expert.
USUAL_PIECE_NAMES = {
    "gate_up_proj": ["gate_proj", "up_proj"],
    "up_proj": ["up_proj"],
    DOWN: ["down_proj"],
}
_PIECE_OF_PATTERN = re.compile(r"\*\\?\.(\w+)\\?\.weight\$?$")


class Place(NamedTuple):
    """Where a stored tensor goes."""

    target: str
    # What transformers would do to it on the way.
    operations: Sequence[Any] = ()
    # Its turn among the tensors that are joined, as a gate and an up are.
    piece: int = 0
    # For experts that are stored one by one.
    expert: int | None = None


def of_kind(conversions: Iterable[Any], kind: type) -> list[Any]:
    return [step for step in conversions if isinstance(step, kind)]


def own_piece_names(
    module: str, stack: str, stacks: Stacks, conversions: Iterable[Any]
) -> list[str] | None:
    """What the model's own files call one expert's parts of a stack, such as w1 and w3.

    None if transformers expects the stack whole.
    """
    for converter in of_kind(conversions, WeightConverter):
        found = [_PIECE_OF_PATTERN.search(pattern) for pattern in converter.source_patterns]
        names = [match[1] for match in found if match]
        fits = len(names) == len(found) == stacks.pieces(stack)
        if fits and f"{module}.{stack}".endswith(tuple(converter.target_patterns)):
            return names
    return None


class Places(dict[str, Place]):
    """For each stored tensor that the model has a use for."""

    def __init__(self, names: Iterable[str], model: Any, conversions: list[Any]) -> None:
        # Conversions remember the names that they have seen.
        self.conversions = copy.deepcopy(conversions)
        renamings = of_kind(self.conversions, WeightRenaming)
        converters = of_kind(self.conversions, WeightConverter)
        by_pattern = {pattern: step for step in converters for pattern in step.source_patterns}
        expected, prefix = model.state_dict(), model.base_model_prefix
        singles = _single_experts(model, conversions)
        self.renamed: dict[str, str] = {}
        for name in sorted(names, key=dot_natural_key):
            renamed = self.renamed[name] = rename_source_key(name, renamings, [])[0]
            single = singles.get(rename_source_key(renamed, [], [], prefix, singles)[0])
            if single := single or singles.get(name):
                self[name] = single
                continue
            target, pattern = rename_source_key(renamed, [], converters, prefix, expected)
            if target in expected and pattern is not None:
                step = by_pattern[pattern]
                self[name] = Place(target, step.operations, step.source_patterns.index(pattern))
            elif target in expected or name in expected:
                self[name] = Place(target if target in expected else name)


def _single_experts(model: Any, conversions: list[Any]) -> dict[str, Place]:
    places: dict[str, Place] = {}
    for path, module in model.named_modules():
        if (stacks := stacks_of(module)) is None:
            continue
        for stack in stacks.names:
            targets = {"weight": f"{path}.{stack}"}
            if getattr(module, f"{stack}_bias", None) is not None:
                targets["bias"] = f"{path}.{stack}_bias"
            for names in (
                USUAL_PIECE_NAMES[stack],
                own_piece_names(path, stack, stacks, conversions) or (),
            ):
                places |= {
                    f"{path}.{expert}.{name}.{end}": Place(target, (), piece, expert)
                    for expert in range(stacks.experts)
                    for piece, name in enumerate(names)
                    for end, target in targets.items()
                }
    return places
