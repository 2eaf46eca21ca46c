"""What the groups of a contiguous layout are padded to."""

from __future__ import annotations

from ._settings import _checked

__all__ = [
    "get_k_alignment_for_contiguous_layout",
    "get_m_alignment_for_contiguous_layout",
    "get_mk_alignment_for_contiguous_layout",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "set_mk_alignment_for_contiguous_layout",
]

_DEFAULT = 128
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
    """An alignment for `expected_m` rows in one group, or spread over `num_groups`.

    Padding only costs memory, so this is the least that covers a group, among the values from
    32 to 128 that callers' own kernels are written for.
    """
    if expected_m is None:
        return _DEFAULT
    groups = max(num_groups or 1, 1)
    return next((rows for rows in (32, 64) if rows * groups >= expected_m), _DEFAULT)
