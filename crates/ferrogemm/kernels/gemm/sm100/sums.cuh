// From TMEM to the registers that an epilogue takes. The accumulator is handed back before the epilogue
// starts, so the next tile's products run beside it.
#pragma once
#include "common/fragment.cuh"
#include "gemm/sm100/stages.cuh"

// The tensor cores sum the whole of K, and apply any scales themselves.
template <class Config> struct WholeSum {
    static DEVICE void run(Fragment<Config>& total, const Tile& tile, OperandStages<Config>&, TileSums<Config>& sums) {
        if (tile.k_count == 0) return;
        sums.wait_until_full();
        load_accumulators<Config::tile_cols>(total.values[0], sums.address(total.warp_row(0)));
        wait_for_accumulators(total.values[0]);
        sums.release();
        sums.advance();
    }
};

// The hardware takes only powers of two as scales. With others, each 128 of K has an accumulator of
// its own, which is scaled and added to the total while the next is being filled.
template <class Config> struct StagewiseSum {
    static constexpr u32 STEPS = ceil_div(Config::tile_cols, 128u), STEP_COLS = Config::tile_cols / STEPS;
    static constexpr bool SCALE_PER_COLUMN = Config::b_scale_span == 1;
    static constexpr u32 BLOCK_SCALES = SCALE_PER_COLUMN ? 1 : Config::tile_cols / Config::b_scale_span;

    static DEVICE void add_stage(Fragment<Config>& total, const OperandStages<Config>& stages,
                                 const TileSums<Config>& sums) {
        f32 row_scales[2], block_scales[BLOCK_SCALES];
        UNROLL for (u32 half = 0; half < 2; ++half)
            row_scales[half] = load_shared_f32(
                stages.a_scales() + (total.warp_row(0) + lane_row() + half * 8) / Config::a_scale_span * 4);
        if constexpr (!SCALE_PER_COLUMN) {
            UNROLL for (u32 i = 0; i < BLOCK_SCALES; ++i)
                block_scales[i] = load_shared_f32(stages.b_scales() + i * 4);
            stages.release();
        }
        sums.wait_until_full();
        UNROLL for (u32 step = 0; step < STEPS; ++step) {
            f32 partial[STEP_COLS / 2];
            load_accumulators<STEP_COLS>(partial, sums.address(total.warp_row(0)) + step * STEP_COLS);
            wait_for_accumulators(partial);
            if (step + 1 == STEPS) sums.release();
            // Four values share two columns and two rows.
            UNROLL for (u32 first = 0; first < STEP_COLS / 2; first += 4) {
                u32 col = step * STEP_COLS + value_col(first);
                float2 of_cols;
                if constexpr (SCALE_PER_COLUMN) of_cols = load_shared_f32x2(stages.b_scales() + (col + lane_col()) * 4);
                else of_cols.x = of_cols.y = block_scales[col / Config::b_scale_span];
                UNROLL for (u32 i = 0; i < 4; ++i) {
                    f32& sum = total.values[0][col / 2 + i];
                    sum =
                        __fmaf_rn(partial[first + i], __fmul_rn(row_scales[i / 2], i % 2 ? of_cols.y : of_cols.x), sum);
                    // Else the next step is loaded first, into a second set of registers.
                    asm volatile("" : "+f"(sum));
                }
            }
        }
        if constexpr (SCALE_PER_COLUMN) stages.release();
    }

    static DEVICE void run(Fragment<Config>& total, const Tile& tile, OperandStages<Config>& stages,
                           TileSums<Config>& sums) {
        if (i32(total.warp_row(0)) < tile.rows) {
            NO_UNROLL for (i32 k = 0; k < tile.k_count; ++k, stages.advance(), sums.advance()) {
                stages.wait_until_full();
                add_stage(total, stages, sums);
            }
        } else {
            NO_UNROLL for (i32 k = 0; k < tile.k_count; ++k, stages.advance(), sums.advance()) {
                sums.wait_until_full();
                sums.release();
                stages.release();
            }
        }
    }
};
