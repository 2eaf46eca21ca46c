"""How a transformers module of experts lays out its stacks. It is known by its attributes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

DOWN = "down_proj"


@dataclass(frozen=True)
class Stacks:
    has_gate: bool
    # Whether the model's own stacks are [E, K, N].
    is_transposed: bool
    is_interleaved: bool
    experts: int
    hidden: int
    intermediate: int

    @property
    def up(self) -> str:
        return "gate_up_proj" if self.has_gate else "up_proj"

    @property
    def names(self) -> tuple[str, str]:
        return self.up, DOWN

    def pieces(self, name: str) -> int:
        """How many projections the rows of this stack belong to."""
        return 2 if self.has_gate and name != DOWN else 1

    def shape(self, name: str) -> list[int]:
        """As [E, N, K]."""
        if name == DOWN:
            return [self.experts, self.hidden, self.intermediate]
        return [self.experts, self.pieces(name) * self.intermediate, self.hidden]


def is_llama4(module: Any) -> bool:
    """Its experts predate transformers' interface, and each takes a copy of every token."""
    return type(module).__name__ == "Llama4TextExperts"


def stacks_of(module: Any) -> Stacks | None:
    """None unless the module declares transformers' interface, and holds nothing beyond it."""
    if is_llama4(module):
        flags = True, True, False
    elif all(hasattr(module, name) for name in ("has_gate", "is_transposed", "_apply_gate")):
        flags = module.has_gate, module.is_transposed, not getattr(module, "is_concatenated", True)
    else:
        return None
    held = {**module._parameters, **module._buffers}
    down = held.get(DOWN)
    if not isinstance(down, Tensor) or down.ndim != 3:
        return None
    stacks = Stacks(*flags, *(down.mT if flags[1] else down).shape)
    for name in stacks.names:
        stack, bias, shape = (
            held.pop(name, None),
            held.pop(f"{name}_bias", None),
            stacks.shape(name),
        )
        if stack is None or list((stack.mT if stacks.is_transposed else stack).shape) != shape:
            return None
        if bias is not None and list(bias.shape) != shape[:2]:
            return None
    return stacks if all(tensor is None for tensor in held.values()) else None
