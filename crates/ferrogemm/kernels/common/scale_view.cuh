// Scales of any format. The struct `ScaleView` is generated from Rust.
#pragma once
#include "common/low_precision.cuh"
#include "common/tensor_scale.cuh"

// Where the scales of one row of values start.
DEVICE u64 row_of_scales(const ScaleView& view, u32 batch, u32 row) {
    return byte_address(view.entries, batch, row >> view.row_shift, 0);
}

// From there to the row's `index`th scale.
DEVICE u64 scale_offset(const ScaleView& view, u32 index) {
    return index / 4 * view.four_bytes + index % 4 * view.entries.col_bytes;
}

template <class Scale> DEVICE f32 read_scale(const ScaleView& view, u32 batch, u32 row, u32 k) {
    return to_f32(*global_pointer<Scale>(row_of_scales(view, batch, row) + scale_offset(view, k >> view.k_shift)));
}

template <class ZeroPoint> DEVICE u32 read_zero_point(const ScaleView& view, u32 batch, u32 row, u32 k) {
    if constexpr (is_present<ZeroPoint>) return element<ZeroPoint>(view.zero_points, batch, row, k >> view.k_shift);
    else return INT4_MIDDLE;
}
