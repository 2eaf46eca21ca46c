"""The layouts that DeepGEMM wants its scales in. Our kernels take scales in any layout.

Packing is exact for powers of two. Zero becomes code 0, and any other value becomes NaN (0xFF),
never a nearby number. Only `transform_sf_into_required_layout` reads anything back from the device.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor

from ..._errors import ArgumentTypeError, InvalidArgumentError, UnsupportedError
from ..._native import pack_scales
from .. import _alignment, _settings
from .._alignment import *  # noqa: F403
from .._device import arch_major, is_compiling, may_read_back
from .math import align, ceil_div

__all__ = [
    "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_mn_major_tma_aligned_tensor",
    "get_tma_aligned_size",
    "transform_sf_into_required_layout",
]
__all__ += _alignment.__all__

_TMA_BYTES = 16
_PER_WORD = 4
_NAN_CODE = 0xFF
_ARCHES_THAT_PACK = (10, 12)


def get_tma_aligned_size(x: int, element_size: int) -> int:
    """`x` elements, rounded up to a multiple of 16 bytes."""
    if element_size not in (1, 2, 4, 8, 16):
        raise InvalidArgumentError(f"element_size: expected a divisor of 16, got {element_size!r}")
    return align(x, _TMA_BYTES // element_size)


def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    """Scales `[mn, k]` or `[groups, mn, k]`, column-major with columns padded to 16 bytes.

    It is `sf` itself if that already has the layout.
    """
    _check_scales(sf, (2, 3))
    *_, mn, k = sf.shape
    column = get_tma_aligned_size(mn, sf.element_size())
    # A compiled graph cannot know where a tensor starts, so it always copies.
    starts_aligned = (
        not is_compiling() and sf.storage_offset() * sf.element_size() % _TMA_BYTES == 0
    )
    if starts_aligned and sf.stride() == (column * k, 1, column)[-sf.dim() :]:
        return sf
    return _empty_mn_major(sf, mn, k, sf.dtype).copy_(sf.detach())


def get_mn_major_tma_aligned_packed_ue8m0_tensor(
    sf: Tensor, psum_layout: Tensor | None = None
) -> Tensor:
    """The same layout in int32, with the exponents of four scales along k in each entry.

    Rows in the gaps of a prefix-sum layout become zeros, whatever they hold.
    """
    _check_scales(sf, (2, 3))
    return _packed_by_row(sf, 1, sf.shape[-2], psum_layout)


def get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(
    sf: Tensor,
    grouped_layout: Tensor,
    ks_cpu: Sequence[int] | None,
    gran_k: int = 128,
    k_alignment: int = 128,
    use_psum_layout: bool = False,
) -> Tensor:
    """Packs the groups' scales `[k blocks, mn]` along k, so that each group starts a new row.

    `grouped_layout` has each group's K, or its end. `ks_cpu` only sets the rows of the result;
    without it there is room for any groups. Spare rows are zeros.
    """
    _check_scales(sf, (2,))
    if not isinstance(grouped_layout, Tensor):
        found = type(grouped_layout).__name__
        raise ArgumentTypeError(f"grouped_layout: expected a torch.Tensor, got {found}")
    _check_sizes("gran_k", [gran_k], least=1)
    _check_sizes("k_alignment", [k_alignment], least=1)
    (blocks, mn), groups = sf.shape, grouped_layout.numel()
    rows = (blocks + (_PER_WORD - 1) * groups) // _PER_WORD
    if ks_cpu is not None and _check_sizes("ks_cpu", ks_cpu):
        counts = [ceil_div(k, gran_k) for k in ks_cpu]
        if len(counts) != groups or not (use_psum_layout or sum(counts) == blocks):
            raise InvalidArgumentError(
                f"ks_cpu: expected {groups} sizes with {blocks} blocks of {gran_k} in all, "
                f"got {len(counts)} with {sum(counts)}"
            )
        rows = sum(ceil_div(count, _PER_WORD) for count in counts)
    out = sf.new_empty((rows, mn), dtype=torch.int32)
    alignment = k_alignment if use_psum_layout else None
    pack_scales(sf.T, out.T, grouped_layout, gran_k, alignment, None, _settings.launching)
    return out


def transform_sf_into_required_layout(
    sf: Tensor,
    mn: int,
    k: int,
    recipe: Sequence[int],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: Tensor | None = None,
) -> Tensor:
    """Checks the scales of an `[mn, k]` operand, and gives them DeepGEMM's layout for this GPU.

    `recipe` is (rows, k), or (m, n, k) with `is_sfa` to choose. Scales for single rows become
    column-major. Scales for blocks, and packed ones, come back as they are.

    On compute capability 10 and 12, FP32 scales are repeated for each row and packed instead,
    unless `disable_ue8m0_cast`. If one is no power of two, all stay FP32, with a warning. A graph
    cannot wait to see that, so there it becomes NaN. None is ever rounded.
    """
    if _check_sizes("recipe", recipe, least=1) not in (2, 3):
        raise InvalidArgumentError(f"recipe: expected 2 or 3 block sizes, got {recipe!r}")
    gran_mn, gran_k = recipe[0] if is_sfa else recipe[-2], recipe[-1]
    if gran_mn not in (1, 32, 128) or gran_k not in (32, 128):
        raise UnsupportedError(f"recipe: no kernel takes {gran_mn}x{gran_k} blocks")
    is_packed = isinstance(sf, Tensor) and sf.dtype == torch.int32
    if not is_packed:
        _check_scales(sf, (2, 3))
    shape = [ceil_div(mn, gran_mn), ceil_div(k, gran_k * (_PER_WORD if is_packed else 1))]
    shape = shape if num_groups is None else [num_groups, *shape]
    is_own_result = is_packed and list(sf.shape) == [*shape[:-2], mn, shape[-1]]
    if list(sf.shape) != shape and not is_own_result:
        raise InvalidArgumentError(
            f"sf: expected shape {shape} for the recipe's {gran_mn}x{gran_k} blocks, "
            f"got shape {list(sf.shape)}"
        )
    if is_packed:
        return sf
    if not disable_ue8m0_cast and arch_major(sf) in _ARCHES_THAT_PACK:
        packed = _packed_by_row(sf, gran_mn, mn, psum_layout)
        if not (may_read_back(sf) and _holds_nan(packed)):
            return packed
        message = "sf: not all scales are powers of two, so they stay FP32 instead of being packed"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return get_mn_major_tma_aligned_tensor(sf) if gran_mn == 1 else sf


def _packed_by_row(sf: Tensor, height: int, mn: int, psum_layout: Tensor | None) -> Tensor:
    out = _empty_mn_major(sf, mn, ceil_div(sf.shape[-1], _PER_WORD), torch.int32)
    repeated = None if height == 1 else (height, mn)
    pack_scales(sf, out, psum_layout, None, _alignment.current, repeated, _settings.launching)
    return out


def _holds_nan(words: Tensor) -> bool:
    return bool((words.unsqueeze(-1).view(torch.uint8) == _NAN_CODE).any())


def _empty_mn_major(like: Tensor, mn: int, cols: int, dtype: torch.dtype) -> Tensor:
    """With storage for the last column's padding too, which other libraries' kernels may read."""
    column = get_tma_aligned_size(mn, like.element_size())
    return like.new_empty((*like.shape[:-2], cols, column), dtype=dtype).mT[..., :mn, :]


def _check_scales(sf: object, ranks: tuple[int, ...]) -> None:
    if not isinstance(sf, Tensor):
        raise ArgumentTypeError(f"sf: expected a torch.Tensor, got {type(sf).__name__}")
    if sf.dtype != torch.float32 or sf.dim() not in ranks:
        raise InvalidArgumentError(
            f"sf: expected float32 with {' or '.join(map(str, ranks))} axes, "
            f"got {sf.dtype} of shape {list(sf.shape)}"
        )


def _check_sizes(name: str, sizes: object, least: int = 0) -> int:
    """Returns how many there are."""
    if isinstance(sizes, Sequence) and all(
        isinstance(n, Integral) and int(n) >= least for n in sizes
    ):
        return len(sizes)
    raise InvalidArgumentError(f"{name}: expected ints of at least {least}, got {sizes!r}")
