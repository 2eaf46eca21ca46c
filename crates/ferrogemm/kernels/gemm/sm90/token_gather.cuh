// Fetches the rows of A through a table, so that a token with several experts is stored only once. TMA cannot,
// so one producer warp uses `cp.async`, and another passes its stages on to the tensor cores.
#pragma once
#include "ptx/small_copies.cuh"
#include "ptx/tma.cuh"
#include "gemm/sm90/scale_loader.cuh"

// In place of `load_scales`.
template <class Config>
DEVICE void gather_tokens(const Parameters& parameters, TileQueue tiles, Stages<Config> stages) {
    constexpr u32 BATCHES = Config::tile_rows / WARP_SIZE, LINE_LANES = LINE_BYTES / 16;
    constexpr u32 PASS_ROWS = WARP_SIZE / LINE_LANES;
    static_assert(!Config::is_swapped && !Config::shares_a && Config::a_scales_stages && Config::b_scales_stages);
    const TokenSource& tokens = parameters.tokens;
    const u32 lane = lane_index(), offset = swizzled<LINE_BYTES>(lane * 16);
    // Of each 32 rows. The lanes that share a line thus hold the tokens of all their passes.
    const u32 own_row = lane % LINE_LANES * PASS_ROWS + lane / LINE_LANES;
    wait_for_previous_kernel();
    for (; tiles.wait(); tiles.pop()) {
        const Tile tile = tiles.front();
        auto weight_scales = col_scales_of<Config>(parameters, tile);
        // Rows past the last live one repeat it.
        u32 sources[BATCHES];
        UNROLL for (i32 batch = 0; batch < i32(BATCHES); ++batch) {
            const i32 row = tile.row + smaller<i32>(batch * WARP_SIZE + own_row, tile.rows - 1);
            sources[batch] = batch * i32(WARP_SIZE) < tile.rows ? global_pointer<u32>(tokens.table)[row] : 0;
        }
        NO_UNROLL for (i32 k = tile.k_first; k < tile.k_first + tile.k_count; ++k, stages.advance()) {
            const u64 values = tokens.values.address + (k * LINE_BYTES + lane % LINE_LANES * 16);
            stages.wait_until_empty();
            weight_scales.copy_and_advance(stages.b_scales(), col_scale_place<Config>(lane));
            UNROLL for (u32 batch = 0; batch < BATCHES; ++batch) {
                if (i32(batch * WARP_SIZE) >= tile.rows) break;
                UNROLL for (u32 pass = 0; pass < LINE_LANES; ++pass) {
                    const u32 source = __shfl_sync(ALL_LANES, sources[batch], pass, LINE_LANES);
                    const u32 row = batch * WARP_SIZE + pass * PASS_ROWS;
                    copy_whole_vector_async(stages.a() + row * LINE_BYTES + (offset ^ row % 8 * 16),
                                            values + u64(source) * u32(tokens.values.row_bytes));
                }
                const Strided& scales = parameters.a_scales;
                copy_word_async(stages.a_scales() + (batch * WARP_SIZE + own_row) * 4,
                                scales.address + k * sizeof(f32) + u64(sources[batch]) * u32(scales.row_bytes));
            }
            stages.relay_barrier().arrive_after_copies();
        }
    }
    wait_for_own_copies();
}

template <class Config> DEVICE void relay_gathered(TileQueue tiles, Stages<Config> stages) {
    for (; tiles.wait(); tiles.pop()) {
        NO_UNROLL for (i32 left = tiles.front().k_count; left > 0; --left, stages.advance()) {
            stages.relay_barrier().wait(stages.parity);
            fence_async_proxy();
            if (elect_one()) stages.full_barrier().arrive();
            __syncwarp();
        }
    }
}
