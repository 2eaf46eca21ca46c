// The producer warp that fetches scales: FP32 ones for the warps that promote, or E8M0 ones for the hardware.
#pragma once
#include "gemm/sm100/stages.cuh"
#include "gemm/sm90/scale_loader.cuh"

// One lane's share of an operand's E8M0 scales, which lie in words of four along K. `SPAN` rows and
// `DEPTH` values along K take the same scale.
template <class Config, u32 EXTENT, u32 SPAN, u32 DEPTH> struct ScaleWords {
    static constexpr u32 WORDS = BlockLayout<Config>::SCALE_WORDS, STAGES_PER_WORD = DEPTH / 32;

    const Strided& scales;
    u32 row, batch, count, stage;
    i32 live_from_here;

    DEVICE ScaleWords(const Strided& scales, i32 origin, i32 live, i32 batch, i32 k_first, u32 k)
        : scales(scales), row(origin + lane_index()), batch(batch), count(ceil_div(k, DEPTH)), stage(k_first),
          live_from_here(live - i32(lane_index())) {}

    DEVICE void copy_and_advance(u32 destination) {
        UNROLL for (u32 part = 0; part < WORDS; ++part) {
            // Past the end of K the values are zeros, and their scales must not be NaN.
            u32 word = stage / STAGES_PER_WORD * WORDS + part, bytes = clamp<i32>(count - 4 * word, 0, 4);
            u32 target = destination + part * ceil_div(EXTENT, TMEM_LANES) * ScaleSquare::BYTES
                         + ScaleSquare::offset_of(lane_index());
            UNROLL for (u32 first = 0; first < EXTENT; first += WARP_SIZE)
                if (i32(first) < live_from_here)
                    copy_bytes_of_word_async(
                        target + ScaleSquare::offset_of(first),
                        byte_address(scales, batch, (row + first) / SPAN, bytes > 0 ? word : 0), bytes);
        }
        ++stage;
    }
};

template <class Config>
DEVICE void fetch_scales(const Parameters& parameters, TileQueue tiles, OperandStages<Config> stages) {
    auto fetch = [&](auto a, auto b, i32 k_count) {
        NO_UNROLL for (i32 k = 0; k < k_count; ++k, stages.advance()) {
            stages.wait_until_empty();
            a.copy_and_advance(stages.a_scales());
            b.copy_and_advance(stages.b_scales());
            stages.full_barrier().arrive_after_copies();
        }
    };
    wait_for_previous_kernel();
    for (; tiles.wait(); tiles.pop()) {
        Tile tile = tiles.front();
        if constexpr (Config::is_microscaled) {
            using A = ScaleWords<Config, Config::tile_rows, Config::a_scale_span, Config::a_scale_depth>;
            using B = ScaleWords<Config, Config::tile_cols, Config::b_scale_span, Config::b_scale_depth>;
            fetch(A(parameters.a_scales, tile.row, tile.rows, tile.a_batch, tile.k_first, parameters.k),
                  B(parameters.b_scales, tile.col, tile.cols, tile.b_batch, tile.k_first, parameters.k), tile.k_count);
        } else {
            fetch(row_scales_of<Config>(parameters, tile), col_scales_of<Config>(parameters, tile), tile.k_count);
        }
    }
    wait_for_own_copies();
}
