"""What the compiler has to know about each native function: what it writes, and what it makes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from .._native import LOGITS_ROW_STEP

# A call's arguments by name, with None for those that were left out.
Named = Mapping[str, Any]


class Operation(NamedTuple):
    # The parameters whose tensors are written.
    writes: tuple[str, ...]
    # Makes empty results for a call that was given nothing to write. Sizes may be symbols.
    results: Callable[[Named], list[Tensor]] | None = None
    refuses_gradients: bool = False


def _values(operand: Any) -> Any:
    return operand if isinstance(operand, Tensor) else operand[0]


def _new(named: Named, like: Tensor, shape: Sequence[int], default: torch.dtype) -> list[Tensor]:
    return [like.new_empty(shape, dtype=named["out_dtype"] or default)]


def _float_type(tensor: Tensor) -> torch.dtype:
    return tensor.dtype if tensor.dtype in (torch.float16, torch.float32) else torch.bfloat16


def _product(named: Named) -> list[Tensor]:
    a, b = _values(named["a"]), _values(named["b"])
    return _new(named, a, (*a.shape[:-1], b.shape[-1]), _float_type(a))


def _linear(named: Named) -> list[Tensor]:
    x = named["x"]
    return _new(named, x, (x.shape[0], _values(named["weight"]).shape[0]), x.dtype)


def _k_grouped(named: Named) -> list[Tensor]:
    a, b = _values(named["a"]), _values(named["b"])
    (form,) = (form for form in ("sizes", "ends", "offsets") if named[form] is not None)
    groups = named[form].shape[0] - (1 if form == "offsets" else 0)
    return _new(named, a, (groups, a.shape[0], b.shape[1]), torch.float32)


def _einsum(named: Named) -> list[Tensor]:
    a, b = _values(named["a"]), _values(named["b"])
    inputs, output = "".join(named["expr"].split()).split("->")
    sizes = dict(zip(inputs.replace(",", ""), (*a.shape, *b.shape)))
    return _new(named, a, [sizes[axis] for axis in output], _float_type(a))


def _like(name: str) -> Callable[[Named], list[Tensor]]:
    def results(named: Named) -> list[Tensor]:
        values = _values(named[name])
        return _new(named, values, values.shape, _float_type(values))

    return results


_E8M0 = getattr(torch, "float8_e8m0fnu", torch.uint8)
_FP4 = (torch.uint8, getattr(torch, "float4_e2m1fn_x2", torch.uint8))
# The rows and columns of a block, where None is a whole row, and the types of values and scales.
_FORMATS = {
    "token": (1, 128, torch.float8_e4m3fn, torch.float32),
    "channel": (128, 1, torch.float8_e4m3fn, torch.float32),
    "block": (128, 128, torch.float8_e4m3fn, torch.float32),
    "row": (1, None, torch.float8_e4m3fn, torch.float32),
    "mxfp8": (1, 32, torch.float8_e4m3fn, _E8M0),
    "mxfp8_e5m2": (1, 32, torch.float8_e5m2, _E8M0),
    "mxfp4": (1, 32, torch.uint8, _E8M0),
    "nvfp4": (1, 16, torch.uint8, torch.float8_e4m3fn),
}


def _quantize(named: Named) -> list[Tensor]:
    x = named["x"]
    *batch, rows, cols = x.shape
    height, width, value_type, scale_type = _FORMATS[named["block"]]
    blocks = (rows + height - 1) // height, (cols + width - 1) // width if width else 1
    results = [
        x.new_empty((*batch, rows, cols // 2 if value_type in _FP4 else cols), dtype=value_type),
        x.new_empty((*batch, *blocks), dtype=scale_type),
    ]
    if named["block"] == "nvfp4" and named["tensor_scale"] is None:
        results.append(x.new_empty(batch, dtype=torch.float32))
    return results


def _dequantize(named: Named) -> list[Tensor]:
    values, scales, *_ = named["x"]
    shape = list(values.shape)
    if values.dtype in _FP4:
        blocks = scales.shape[-2:]
        runs_down = len(blocks) == 2 and blocks[0] != shape[-2] and blocks[1] == shape[-1]
        shape[-2 if runs_down else -1] *= 2
    return _new(named, values, shape, torch.bfloat16)


def _route(named: Named) -> list[Tensor]:
    shape = named["logits"].shape[0], named["top_k"]
    return [named["logits"].new_empty(shape, dtype=dtype) for dtype in (torch.int32, torch.float32)]


def _attention(named: Named) -> list[Tensor]:
    query = named["query"]
    lse = [query.new_empty(query.shape[:-1], dtype=torch.float32)] if named["return_lse"] else []
    return [query.new_empty(query.shape), *lse]


def _capacity(named: Named) -> Any:
    is_paged, (keys, table, *_) = named["keys"]
    return keys.shape[1] * table.shape[1] if is_paged else keys.shape[0]


def _logits(named: Named) -> list[Tensor]:
    cols = _capacity(named) if named["max_keys"] is None else named["max_keys"]
    return _new(named, _values(named["q"]), (named["weights"].shape[0], cols), torch.float32)


def _padded_logits(named: Named) -> list[Tensor]:
    rows, cols, is_paged = named["weights"].shape[0], named["cols"], named["keys"][0]
    cols = cols if is_paged or cols > 0 else _capacity(named)
    stride = (cols + LOGITS_ROW_STEP - 1) // LOGITS_ROW_STEP * LOGITS_ROW_STEP
    q = _values(named["q"])
    return [q.new_empty_strided((rows, cols), (stride, 1), dtype=named["logits_dtype"])]


def _top_k(named: Named) -> list[Tensor]:
    return _new(named, _values(named["q"]), (named["weights"].shape[0], named["k"]), torch.int32)


OPERATIONS = {
    "attention": Operation(("out",), _attention, refuses_gradients=True),
    "gemm": Operation(("out",), _product, refuses_gradients=True),
    "grouped_gemm": Operation(("out",), _product, refuses_gradients=True),
    "k_grouped_gemm": Operation(("out",), _k_grouped, refuses_gradients=True),
    "einsum": Operation(("out",), _einsum, refuses_gradients=True),
    "quantize": Operation(("out",), _quantize, refuses_gradients=True),
    "dequantize": Operation(("out",), _dequantize, refuses_gradients=True),
    "linear": Operation((), _linear, refuses_gradients=True),
    "moe": Operation(("out",), _like("tokens"), refuses_gradients=True),
    "route": Operation((), _route, refuses_gradients=True),
    "indexer_logits": Operation(("out",), _logits, refuses_gradients=True),
    "indexer_topk": Operation(("out",), _top_k),
    "pack_scales": Operation(("out",)),
    "deep_gemm_dense": Operation(("d",)),
    "deep_gemm_einsum": Operation(("d",)),
    "deep_gemm_k_grouped": Operation(("d",)),
    "deep_gemm_logits": Operation((), _padded_logits),
    "deep_gemm_m_grouped": Operation(("d",)),
    "deep_gemm_prenorm": Operation(("d", "sqr_sum")),
    "deep_gemm_skip_head_mid": Operation(("d",)),
}
