// The warp that drives the tensor cores. One of its threads issues the products of the whole block,
// or of both blocks of a pair.
#pragma once
#include "ptx/tma.cuh"
#include "gemm/sm100/stages.cuh"

// `scale_column` is where this stage's scales go in tensor memory.
template <class K>
DEVICE void multiply_stage(const OperandStages<K>& stages, u32 sums, u32 shape, bool accumulate, u32 k_stage, u32 scale_column) {
    using Layout = BlockLayout<K>;
    using Input = typename K::Input;
    if constexpr (K::is_microscaled)
        UNROLL for (u32 square = 0; square < Layout::SQUARES; ++square)
            ScaleSquare::copy<Layout::BLOCKS>(scale_column + square * ScaleSquare::COLUMNS, stages.a_scales() + square * ScaleSquare::BYTES);

    UNROLL for (u32 step = 0; step < MMAS_PER_LINE; ++step) {
        u64 a = operand_descriptor<Input, K::a_is_k_major>(stages.a(), step), b = operand_descriptor<Input, K::b_is_k_major>(stages.b(), step);
        if constexpr (K::is_microscaled) {
            // Which of the line's scales comes first in this step. A scale for 128 of K serves the whole line.
            u32 scale = step * Layout::SCALE_WORDS, word = scale / 4;
            auto byte = [&](u32 depth) { return (depth == 32 ? scale : k_stage) % 4; };
            tensor_mma<Layout::BLOCKS, Input, true>(sums, a, b, shape_with_scale_bytes(shape, byte(K::a_scale_depth), byte(K::b_scale_depth)),
                                                    accumulate || step > 0, scale_column + word * ScaleSquare::COLUMNS,
                                                    scale_column + (Layout::SCALE_WORDS + word * Layout::B_SQUARES) * ScaleSquare::COLUMNS);
        } else {
            tensor_mma<Layout::BLOCKS, Input>(sums, a, b, shape, accumulate || step > 0);
        }
    }
}

// An accumulator takes a whole tile, or one stage of it where the sums are promoted.
template <class K> DEVICE void issue_products(TileQueue tiles, OperandStages<K> stages, TileSums<K> sums) {
    using Layout = BlockLayout<K>;
    for (; tiles.wait(); tiles.pop()) {
        Tile tile = tiles.front();
        // Work follows live columns, unless two blocks have divided them.
        u32 shape = shape_with_cols(K::mma_shape, Layout::BLOCKS == 2 ? K::tile_cols : round_up(tile.cols, 16));
        NO_UNROLL for (i32 k = 0; k < tile.k_count; ++k, stages.advance()) {
            bool is_first = K::is_promoted || k == 0, is_last = K::is_promoted || k + 1 == tile.k_count;
            if (is_first) sums.wait_until_free();
            stages.wait_until_filled();
            if constexpr (K::is_microscaled) publish_shared_writes();
            tensor_fence_after_sync();
            if (elect_one()) {
                u32 scale_column = sums.first_column + Layout::FIRST_SCALE_COLUMN + stages.slot * Layout::SCALE_COLUMNS;
                multiply_stage<K>(stages, sums.address(), shape, !is_first, tile.k_first + k, scale_column);
                arrive_after_products<Layout::BLOCKS>(stages.freed());
                if (is_last) arrive_after_products<Layout::BLOCKS>(sums.filled());
            }
            __syncwarp();
            if (is_last) sums.advance();
        }
    }
    sums.wait_until_all_are_free();
}

// The same warp in the odd block of a pair tells the even one of each stage that is filled.
template <class K> DEVICE void relay_stages(TileQueue tiles, OperandStages<K> stages) {
    for (; tiles.wait(); tiles.pop()) {
        NO_UNROLL for (i32 left = tiles.front().k_count; left > 0; --left, stages.advance()) {
            stages.wait_until_filled();
            if constexpr (K::is_microscaled) publish_shared_writes();
            if (elect_one()) stages.filled().arrive_in_block(0);
            __syncwarp();
        }
    }
}

// Returns once neither block uses tensor memory any more.
template <class K> DEVICE void drive_tensor_cores(TileQueue tiles, OperandStages<K> stages, TileSums<K> sums, Barrier ended) {
    constexpr bool IS_PAIR = BlockLayout<K>::BLOCKS == 2;
    if (IS_PAIR && cluster_rank() == 1) {
        relay_stages<K>(tiles, stages);
        ended.wait(0);
        tensor_fence_after_sync();
    } else {
        issue_products<K>(tiles, stages, sums);
        if (IS_PAIR && elect_one()) ended.arrive_in_block(1);
        __syncwarp();
    }
}
