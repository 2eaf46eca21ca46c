// The producer warp that fetches scales.
#pragma once
#include "common/strided.cuh"
#include "ptx/dependent_launch.cuh"
#include "gemm/sm90/weight_scales.cuh"
#include "gemm/sm90/tile_scales.cuh"

// One lane's share of an operand's scales: one entry for each `SPAN` rows of the tile. `cp.async` takes any
// strides, which TMA does not.
template <u32 EXTENT, u32 SPAN> struct ScaleColumn {
    static constexpr u32 SCALE_BLOCK = 128;
    static constexpr u32 COPIES = ceil_div(EXTENT / SPAN, WARP_SIZE);
    static_assert(SPAN == 1 || COPIES == 1);

    const Strided& scales;
    u64 address;
    i32 live_from_here;

    DEVICE ScaleColumn(const Strided& scales, i32 origin, i32 live, i32 batch, i32 k_first) : scales(scales) {
        u32 offset = lane_index() * SPAN, row = origin + offset;
        address = byte_address(scales, batch, SPAN == 1 ? row : row / SCALE_BLOCK, k_first);
        live_from_here = live - i32(offset);
    }

    // This lane's first entry goes to `place`.
    DEVICE void copy_and_advance(u32 destination, u32 place = lane_index()) {
        u64 source = address;
        UNROLL for (u32 copy = 0; copy < COPIES; ++copy, source += WARP_SIZE * scales.row_bytes)
            if (i32(copy * WARP_SIZE) < live_from_here)
                copy_word_async(destination + (copy * WARP_SIZE + place) * 4, source);
        address += scales.col_bytes;
    }

    DEVICE void step_back() { address -= scales.col_bytes; }
};

template <class Config> DEVICE auto row_scales_of(const Parameters& parameters, const Tile& tile) {
    return ScaleColumn<Config::tile_rows, Config::a_scale_span>(
        parameters.a_scales, tile.row, tile.rows, tile.a_batch, tile.k_first);
}

template <class Config> DEVICE auto col_scales_of(const Parameters& parameters, const Tile& tile) {
    // A gated tile's second scale, which lane 1 fetches, is that of the ups.
    const Gating& gating = parameters.gating;
    i32 col = !Config::is_gated
                  ? tile.col
                  : tile.col / 2 + (lane_index() == 0 ? gating.first_gate : gating.first_up - Config::b_scale_span);
    return ScaleColumn<Config::tile_cols, Config::b_scale_span>(
        parameters.b_scales, col, tile.cols, tile.b_batch, tile.k_first * Config::slices);
}

template <class Config> DEVICE void load_scales(const Parameters& parameters, TileQueue tiles, Stages<Config> stages) {
    using Layout = SharedLayout<Config>;
    TileScales<Config> tile_scales(stages.shared());
    if constexpr (Layout::HAS_4_BIT_WEIGHTS)
        if (tiles.wait()) WeightScaleLoader<Config>{parameters, tiles.front()}.prefetch();
    wait_for_previous_kernel();
    for (; tiles.wait(); tiles.pop()) {
        Tile tile = tiles.front();
        auto a = row_scales_of<Config>(parameters, tile);
        auto b = col_scales_of<Config>(parameters, tile);
        if constexpr (Layout::COPIES_STAGE_SCALES) {
            NO_UNROLL for (i32 k = 0; k < tile.k_count; ++k, stages.advance()) {
                stages.wait_until_empty();
                if constexpr (Layout::HAS_4_BIT_WEIGHTS) WeightScaleLoader<Config>{parameters, tile}.copy(k, stages);
                if constexpr (Layout::HAS_EARLY_ROW_SCALES)
                    if (!WeightScaleLoader<Config>{parameters, tile}.batches_tokens())
                        a.copy_and_advance(stages.early_row_scales());
                if constexpr (Layout::COPIES_ROW_SCALES) a.copy_and_advance(stages.a_scales());
                if constexpr (Layout::COPIES_COL_SCALES)
                    b.copy_and_advance(stages.b_scales(), col_scale_place<Config>(lane_index()));
                if constexpr (Layout::COPIES_COL_SCALES && Config::slices == 2) {
                    // A slice past the end of K holds zeros, and repeats the last scales.
                    if (((tile.k_first + k) * 2 + 1) * STAGE_K >= parameters.k) b.step_back();
                    b.copy_and_advance(stages.b_scales(1), col_scale_place<Config>(lane_index()));
                }
                stages.landing_barrier().arrive_after_copies();
                if constexpr (Layout::HAS_4_BIT_WEIGHTS)
                    WeightScaleLoader<Config>{parameters, tile}.copy_ahead(k, stages);
            }
        }
        // Last, since the wait for the previous tile's end would hold up the stages.
        if constexpr (tile_scales.COPIES_ANY) {
            tile_scales.wait_until_empty();
            if constexpr (Config::a_scales_tile) a.copy_and_advance(tile_scales.of_rows());
            if constexpr (tile_scales.COPIES_OF_COLS) b.copy_and_advance(tile_scales.of_cols());
            tile_scales.full_barrier().arrive_after_copies();
            tile_scales.advance();
        }
    }
    wait_for_own_copies();
}
