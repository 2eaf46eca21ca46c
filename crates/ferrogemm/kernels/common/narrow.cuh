// Copies 64-bit indices into 32 bits. It saturates, so that none wraps round into a valid one.
#pragma once
#include "common/elementwise.cuh"

template <class Config> DEVICE void narrow_indices(const Parameters& parameters) {
    constexpr i64 LARGEST = 0x7fffffff;
    const Stripes<Config> stripes(begin_tile<Config>(parameters.grid));
    static_assert(stripes.COUNT == 1 && Config::CHUNK == 1);
    const u32 row = stripes.first_row, col = stripes.col;
    if (row >= parameters.grid.rows || col >= parameters.grid.cols) return;
    element<i32>(parameters.target, 0, row, col) =
        clamp(element<i64>(parameters.source, 0, row, col), -LARGEST, LARGEST);
}
