"""Linear layers in low precision."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor

from . import _native
from ._errors import ArgumentTypeError, InvalidArgumentError, UnsupportedError
from ._models.eager import EagerLayer
from ._models.linear import linear as _linear
from ._models.precision import (
    FLOAT_TYPES,
    FP4_TYPES,
    Precision,
    check_precision,
    frozen_weight,
    holds_int4,
    obstacle,
    precision_of,
)
from ._models.state import mismatch, newer_version, take_stored_parts
from ._models.weights import keeping_bits
from ._ops.quantize import QuantizedInt4, quantize

__all__ = ["FrozenLinear", "Linear"]

_PARTS = ("weight_values", "weight_scales", "weight_tensor_scale")
_ZERO_POINTS = "weight_zero_points"
# Before torch 2.3, nothing of ours is compiled.
_is_compiling = getattr(torch.compiler, "is_compiling", lambda: False)


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` with its products in `precision`, over the same trainable parameters.

    Each call quantizes the weight anew. For inference, `frozen()` does that once.
    """

    # GPT-2's Conv1D stores its weight as [K, N], and a layer that replaces one keeps it so.
    _is_transposed = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        precision: Precision = "fp8",
    ) -> None:
        check_precision("precision", precision)
        if problem := obstacle(precision, in_features):
            raise InvalidArgumentError(f"in_features: {problem}, got {in_features}")
        super().__init__(in_features, out_features, bias, device, dtype)
        self.precision = precision

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight.T if self._is_transposed else self.weight
        return _linear(input, weight, self.bias, precision=self.precision)

    # Tensors made in inference mode could neither be loaded into nor used outside `no_grad`.
    @torch.inference_mode(False)
    def frozen(self) -> Linear:
        """A layer with the same results and bias, which holds the weight only in `precision`."""
        master = self.weight.detach()
        weight = frozen_weight(master.T if self._is_transposed else master, self.precision)
        layer: Linear
        if self.precision == "bf16":
            layer = Linear(self.in_features, self.out_features, device="meta", precision="bf16")
            weight = weight.T if self._is_transposed else weight
            layer.weight, layer.bias = torch.nn.Parameter(weight, requires_grad=False), self.bias
        else:
            layer = FrozenLinear(weight, self.bias, dtype=master.dtype)
        layer._is_transposed = self._is_transposed
        return layer.train(self.training)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, precision={self.precision}"


class _WeightCopy(Tensor):
    """Refuses the usual ways to edit a weight, since the layer would never see the edit."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        # torch.nn.init passes its tensor by name.
        first = args[0] if args else kwargs.get("tensor")
        is_in_place = name.endswith("_") and not name.endswith(("__", "requires_grad_"))
        data: Any = Tensor.data
        is_edit = is_in_place or func in (data.__set__, Tensor.__setitem__)
        if (is_edit and _is_guarded(first)) or _is_guarded(kwargs.get("out")):
            advice = "Change it before the layer is frozen, load a state dict, or clone it"
            raise UnsupportedError(f"A frozen layer's weight is a read-only copy. {advice}")
        with torch._C.DisableTorchFunctionSubclass():
            # These treat subclasses differently.
            if name in ("__deepcopy__", "__format__", "__reduce_ex__"):
                args = (first.as_subclass(Tensor), *args[1:])
            result = func(*args, **kwargs)
            is_view = (
                _is_guarded(first)
                and type(result) is Tensor
                and torch._C._is_alias_of(result, first)  # type: ignore[attr-defined]
            )
        return result.as_subclass(cls) if is_view else result


def _is_guarded(tensor: object) -> bool:
    """One that was made a parameter belongs to another module."""
    return isinstance(tensor, _WeightCopy) and not isinstance(tensor, torch.nn.Parameter)


class FrozenLinear(EagerLayer, Linear):
    """A linear layer over a weight that is quantized already. Gradients reach its input and bias.

    Casts such as `half()` leave the quantized buffers alone. `weight` is a dequantized copy in
    `dtype`, for code that reads it. Writing to that is refused.
    """

    _version = 1
    # Only INT4 needs its format stated.
    _format: _native.Format | None = None

    def __init__(
        self,
        weight: Sequence[Tensor | _native.Format | None],
        bias: Tensor | None = None,
        *,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        torch.nn.Module.__init__(self)
        parts: Sequence[Any] = weight if isinstance(weight, (tuple, list)) else ()
        names = _PARTS
        if len(parts) in (3, 4) and holds_int4(parts):
            self._format, names = parts[-1], (*_PARTS[:2], _ZERO_POINTS)
            parts = parts[:2] if len(parts) == 3 or parts[2] is None else parts[:3]
        if len(parts) not in (2, 3) or not all(isinstance(part, Tensor) for part in parts):
            found = type(weight).__name__
            raise ArgumentTypeError(f"weight: expected a result of quantize, got {found}")
        values = parts[0]
        if values.ndim != 2:
            raise InvalidArgumentError(f"weight: expected shape [N, K], got {list(values.shape)}")
        if bias is not None and not isinstance(bias, Tensor):
            raise ArgumentTypeError(f"bias: expected a torch.Tensor, got {type(bias).__name__}")
        if dtype not in FLOAT_TYPES:
            raise ArgumentTypeError(f"dtype: expected bf16 or f16 or f32, got {dtype!r}")
        self.precision = precision_of(weight)
        self.out_features = values.shape[0]
        self.in_features = values.shape[1] * (2 if values.dtype in FP4_TYPES else 1)
        self._names = names[: len(parts)]
        for name, part in zip(self._names, parts):
            self.register_buffer(name, part.detach())
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(bias, requires_grad=bias.requires_grad)
        self.register_parameter("bias", bias)
        self._dtype = dtype

    @property
    def quantized_weight(self) -> tuple[Any, ...]:
        """The values and scales, as `quantize` returned them."""
        parts = self._tensors()
        if self._format is None:
            return parts
        return QuantizedInt4(
            parts[0], parts[1], parts[2] if len(parts) == 3 else None, self._format
        )

    def _tensors(self) -> tuple[Any, ...]:
        return tuple([self._buffers[name] for name in self._names])

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self._dequantized()

    def _dequantized(self) -> Tensor:
        weight = _native.dequantize(self.quantized_weight, out_dtype=self._dtype)
        weight = weight.T if self._is_transposed else weight
        return weight if _is_compiling() else weight.as_subclass(_WeightCopy)

    def _general_forward(self, input: Tensor) -> Tensor:
        return _linear(input, self.quantized_weight, self.bias)

    def frozen(self) -> Linear:
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        parts = self._tensors()
        self._dtype = fn(parts[0].new_empty(0, dtype=self._dtype)).dtype
        return super()._apply(keeping_bits(fn, parts), recurse)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        """Quantizes a plain weight. Other formats are refused, where torch would cast them."""
        errors = rest[-1]
        if problem := newer_version(metadata, self._version, prefix):
            errors.append(problem)
            return
        stored = take_stored_parts(state, prefix, self._tensors(), self._is_transposed)
        state.update({prefix + name: part for name, part in zip(_PARTS, stored)})
        master = state.get(prefix + "weight")
        if isinstance(master, Tensor) and master.dtype in FLOAT_TYPES and master.ndim == 2:
            master = state.pop(prefix + "weight").detach()
            master = master.T if self._is_transposed else master
            parts = (
                quantize(master, self._format)
                if self._format
                else frozen_weight(master, self.precision)
            )
            state.update({prefix + name: part for name, part in zip(self._names, parts)})
        # Codes mean other numbers under other zero points, which a lenient load would let pass.
        has_zero_points = _ZERO_POINTS in self._names
        if prefix + _PARTS[0] in state and (prefix + _ZERO_POINTS in state) != has_zero_points:
            wanted = "a tensor" if has_zero_points else "none"
            errors.append(
                f"{prefix}{_ZERO_POINTS}: expected {wanted} for {self._format or self.precision}"
            )
            return
        own = {prefix + name: part for name, part in zip(self._names, self._tensors())}
        if problem := mismatch(state, own, self.precision):
            errors.append(problem)
            return
        super()._load_from_state_dict(state, prefix, metadata, *rest)
