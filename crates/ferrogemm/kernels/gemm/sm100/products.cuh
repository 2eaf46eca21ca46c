// The MMA warp, which runs the mainloop. One of its threads issues the products of the whole block, or of
// both blocks of a pair.
#pragma once
#include "ptx/tma.cuh"
#include "gemm/sm100/stages.cuh"

// `scale_column` is where this stage's scales go in TMEM.
template <class Config>
DEVICE void multiply_stage(const OperandStages<Config>& stages, u32 sums, u32 shape, bool accumulate, u32 k_stage,
                           u32 scale_column) {
    using Layout = BlockLayout<Config>;
    using Input = typename Config::Input;
    if constexpr (Config::is_microscaled) {
        UNROLL for (u32 square = 0; square < Layout::SQUARES; ++square)
            ScaleSquare::copy<Layout::BLOCKS>(
                scale_column + square * ScaleSquare::COLUMNS, stages.a_scales() + square * ScaleSquare::BYTES);
    }

    UNROLL for (u32 step = 0; step < MMAS_PER_LINE; ++step) {
        u64 a = operand_descriptor<Input, Config::a_is_k_major>(stages.a(), step),
            b = operand_descriptor<Input, Config::b_is_k_major>(stages.b(), step);
        if constexpr (Config::is_microscaled) {
            // Which of the line's scales comes first in this step. A scale for 128 of K serves the whole line.
            u32 scale = step * Layout::SCALE_WORDS, word = scale / 4;
            auto byte = [&](u32 depth) { return (depth == 32 ? scale : k_stage) % 4; };
            tcgen05_mma<Layout::BLOCKS, Input, true>(
                sums, a, b, shape_with_scale_bytes(shape, byte(Config::a_scale_depth), byte(Config::b_scale_depth)),
                accumulate || step > 0, scale_column + word * ScaleSquare::COLUMNS,
                scale_column + (Layout::SCALE_WORDS + word * Layout::B_SQUARES) * ScaleSquare::COLUMNS);
        } else {
            tcgen05_mma<Layout::BLOCKS, Input>(sums, a, b, shape, accumulate || step > 0);
        }
    }
}

// An accumulator takes a whole tile, or one stage of it where the sums are promoted.
template <class Config>
DEVICE void issue_products(TileQueue tiles, OperandStages<Config> stages, TileSums<Config> sums) {
    using Layout = BlockLayout<Config>;
    for (; tiles.wait(); tiles.pop()) {
        Tile tile = tiles.front();
        // Work follows live columns, unless two blocks have divided them.
        u32 shape = shape_with_cols(
            Config::instruction_descriptor, Layout::BLOCKS == 2 ? Config::tile_cols : round_up(tile.cols, 16));
        NO_UNROLL for (i32 k = 0; k < tile.k_count; ++k, stages.advance()) {
            bool is_first = Config::is_promoted || k == 0, is_last = Config::is_promoted || k + 1 == tile.k_count;
            if (is_first) sums.wait_until_empty();
            if constexpr (Layout::BLOCKS == 2) stages.full_barrier().wait_for_signal(stages.parity);
            else stages.wait_until_full();
            if constexpr (Config::is_microscaled) fence_async_proxy();
            tcgen05_fence_after_sync();
            if (elect_one()) {
                u32 scale_column = sums.first_column + Layout::FIRST_SCALE_COLUMN + stages.slot * Layout::SCALE_COLUMNS;
                multiply_stage<Config>(stages, sums.address(), shape, !is_first, tile.k_first + k, scale_column);
                arrive_after_products<Layout::BLOCKS>(stages.empty_barrier());
                if (is_last) arrive_after_products<Layout::BLOCKS>(sums.full_barrier());
            }
            __syncwarp();
            if (is_last) sums.advance();
        }
    }
    sums.wait_until_all_are_empty();
}

// The same warp in the odd block of a pair tells the even one of each stage that is full.
template <class Config> DEVICE void relay_stages(TileQueue tiles, OperandStages<Config> stages) {
    for (; tiles.wait(); tiles.pop()) {
        NO_UNROLL for (i32 left = tiles.front().k_count; left > 0; --left, stages.advance()) {
            stages.wait_until_full();
            // TMA's writes are complete, but the scales came through the generic proxy.
            if constexpr (Config::is_microscaled) fence_async_proxy();
            release_shared_to_cluster();
            if (elect_one()) stages.full_barrier().signal_block(0);
            __syncwarp();
        }
    }
}

// Returns once neither block uses TMEM any more.
template <class Config>
DEVICE void drive_tensor_cores(TileQueue tiles, OperandStages<Config> stages, TileSums<Config> sums, Barrier ended) {
    constexpr bool IS_PAIR = BlockLayout<Config>::BLOCKS == 2;
    if (IS_PAIR && cluster_rank() == 1) {
        relay_stages<Config>(tiles, stages);
        ended.wait_for_signal(0);
        tcgen05_fence_after_sync();
    } else {
        issue_products<Config>(tiles, stages, sums);
        if constexpr (IS_PAIR) {
            tcgen05_fence_before_sync();
            if (elect_one()) ended.signal_block(1);
        }
        __syncwarp();
    }
}
