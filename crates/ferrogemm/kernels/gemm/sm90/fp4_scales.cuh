// Fetches the E8M0 scales of a tile's FP4 rows, a word of four for each row and stage. They steer the mainloop, so
// dead rows repeat the last live one, and scales past the end of K are cleared.
#pragma once
#include "common/fragment.cuh"
#include "common/strided.cuh"
#include "ptx/small_copies.cuh"
#include "gemm/sm90/stages.cuh"

template <class Config> struct Fp4Scales {
    // A quad takes a row's words for this many stages at once. One word from each of 32 rows would crowd L1.
    static constexpr u32 BATCH = 4, ROWS = WARP_SIZE / BATCH;
    static_assert(Config::stages >= BATCH - 1);

    const Parameters& parameters;
    const Tile& tile;

    DEVICE void prefetch() const {
        if (tile.k_count == 0) return;
        NO_UNROLL for (i32 row = lane_index(); row < tile.rows; row += WARP_SIZE)
            prefetch_to_l2(byte_address(parameters.a_scales, tile.a_batch, tile.row + row, tile.k_first));
        __syncwarp();
    }

    // For each of the tile's stages in turn.
    DEVICE void copy(i32 stage, const Stages<Config>& stages) const {
        const u32 ahead = lane_index() % BATCH, k = tile.k_first + stage + ahead;
        if (stage % BATCH == 0 && stage + i32(ahead) < tile.k_count) {
            const u64 source = byte_address(parameters.a_scales, tile.a_batch, tile.row, k);
            const u32 count = smaller(ceil_div(parameters.k - k * LINE_BYTES, MMA_K_BYTES), MMAS_PER_LINE);
            const u32 destination = stages.scale_words(ahead);
            _Pragma("unroll 4") for (u32 first = 0; first < Config::tile_rows; first += ROWS) {
                const u32 row = first + lane_row();
                copy_bytes_of_word_async(
                    destination + row * 4, source + smaller<u32>(row, tile.rows - 1) * parameters.a_scales.row_bytes,
                    count);
            }
        }
        __syncwarp();
    }
};
