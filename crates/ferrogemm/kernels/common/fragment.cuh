// The accumulator fragment: which elements of a tile a thread holds.
#pragma once
#include "common/tile.cuh"

constexpr u32 WARP_ROWS = 16;

// A warp holds 16 rows. Of each 8 columns a thread has four values: two neighbours in its row,
// then the same two 8 rows down. An element's place is the lane's part plus the value's.
DEVICE u32 lane_row() { return lane_index() / 4; }
DEVICE u32 lane_col() { return lane_index() % 4 * 2; }
DEVICE constexpr u32 value_row(u32 value) { return value % 4 / 2 * 8; }
DEVICE constexpr u32 value_col(u32 value) { return value / 4 * 8 + value % 2; }

// Slabs of 64 rows are dealt to the warpgroups in turn, so that a short tile still occupies all.
template <class Config> struct Fragment {
    static constexpr u32 SLAB_ROWS = 64, SLAB_STRIDE = Config::warpgroups * SLAB_ROWS;
    static constexpr u32 VALUES = Config::tile_cols / 2;

    u32 warp;
    f32 values[Config::row_steps][VALUES] = {};

    DEVICE u32 first_slab_row() const { return warp * WARP_ROWS / SLAB_ROWS * SLAB_ROWS; }
    DEVICE u32 warp_row(u32 slab) const { return slab * SLAB_STRIDE + warp * WARP_ROWS; }

    DEVICE u32 live_slabs(const Tile& tile) const {
        return tile.cols == 0 ? 0 : (tile.rows + SLAB_STRIDE - 1 - first_slab_row()) / SLAB_STRIDE;
    }
};
