// The rows that a product reads. They are padded to 16 values, so that every store is a whole vector.
#pragma once
#include "common/scaled_chunk.cuh"
#include "moe/slots.cuh"

template <class Config> using RowChunk = ScaledChunk<typename Config::Row, typename Config::Scale, Config::CHUNK>;

// Into the row of the live slot `index`.
template <class Config>
DEVICE void store_in_row(const Parameters& parameters, const LiveSlots& slots, u32 index, u32 col,
                         const RowChunk<Config>& chunk) {
    if (col >= parameters.cols) return;
    using Rows = GlobalMatrix<typename Config::Row, true>;
    chunk.store(Rows::of(parameters.target, 0, parameters.slots.rows, parameters.cols), slots.rows[index], col,
                slots.scales[index], parameters.target_scales.col_bytes);
}
