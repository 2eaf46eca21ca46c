"""What torch.compile has to know about a native function: what it writes, and what it makes.

The core decides the same for eager calls, but cannot while sizes are symbols.
"""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

if TYPE_CHECKING:
    import torch
    from torch import Tensor

# A call's arguments by name, with None for those that were left out.
Named = Mapping[str, Any]


class Rule(NamedTuple):
    # The parameters whose tensors are written. Where there are results, the first takes them.
    writes: tuple[str, ...]
    # Makes empty results for a call that was given nothing to write.
    results: Callable[[Named], list[Tensor]] | None = None
    refuses_gradients: bool = False


def torch_type(name: str) -> torch.dtype:
    """Releases before 2.8 lack types whose codes then go as plain bytes."""
    module = importlib.import_module("torch")
    dtype: torch.dtype = getattr(module, name, module.uint8)
    return dtype


def fp4_types() -> tuple[torch.dtype, ...]:
    """The types of values that are read as pairs of FP4, unless a format is stated."""
    return torch_type("uint8"), torch_type("float4_e2m1fn_x2")


def values_of(operand: Any) -> Any:
    return operand[0] if isinstance(operand, tuple) else operand


def new(like: Tensor, shape: Sequence[int], type_name: str) -> Tensor:
    return like.new_empty(shape, dtype=torch_type(type_name))


def new_floats(
    named: Named, like: Tensor, shape: Sequence[int], type_name: str | None = None
) -> list[Tensor]:
    """One result of `out_dtype`, else the named type, else that of `like`, or BF16 if quantized."""
    if type_name is None and like.dtype in (torch_type("float16"), torch_type("float32")):
        usual = like.dtype
    else:
        usual = torch_type(type_name or "bfloat16")
    return [like.new_empty(shape, dtype=named["out_dtype"] or usual)]


def product(named: Named) -> list[Tensor]:
    """The result of `a @ b`."""
    a, b = values_of(named["a"]), values_of(named["b"])
    return new_floats(named, a, (*a.shape[:-1], b.shape[-1]))
