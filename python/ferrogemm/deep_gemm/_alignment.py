"""What the groups of a contiguous layout are padded to."""

from __future__ import annotations

from ._device import arch_major
from ._settings import _checked

__all__ = [
    "get_k_alignment_for_contiguous_layout",
    "get_m_alignment_for_contiguous_layout",
    "get_mk_alignment_for_contiguous_layout",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "set_mk_alignment_for_contiguous_layout",
]

_DEFAULT = 128
_ON_CAPABILITY_10 = 256
_LARGEST = 1 << 30

current = _DEFAULT


def get_mk_alignment_for_contiguous_layout() -> int:
    """Where prefix-sum groups start, and how far zeros follow a group. It starts at 128."""
    return current


get_m_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout
get_k_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout


def set_mk_alignment_for_contiguous_layout(new_value: int) -> None:
    """Sets the alignment for later calls. The kernels take any, down to 1."""
    global current
    current = _checked("new_value", new_value, 1, _LARGEST)


def get_theoretical_mk_alignment_for_contiguous_layout(
    expected_m: int | None = None, num_groups: int | None = None
) -> int:
    """DeepGEMM 2.9's answer: 256 on compute capability 10, and else 128, for any rows and groups.

    Our kernels take any alignment, but engines adopt a smaller answer and pass it to their own.
    """
    return _ON_CAPABILITY_10 if arch_major() == 10 else _DEFAULT
