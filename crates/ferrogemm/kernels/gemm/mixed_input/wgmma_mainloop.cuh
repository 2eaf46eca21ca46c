// One stage of the wgmma kernel's mainloop: a consumer warp's weights, dequantized in its registers, times
// the dequantized tokens in shared memory.
#pragma once
#include "gemm/mixed_input/wgmma_stages.cuh"

template <class Config> struct WgmmaSums {
    static constexpr u32 ROWS = Config::tile_rows / Config::warps, SLABS = ROWS / WARP_ROWS,
                         VALUES = Config::tile_cols / 2;
    using Weights = Dequantizer<Config, typename Config::Weights, ROWS>;
    using Tokens = Dequantizer<Config, typename Config::Tokens>;
    static constexpr bool SCALES_STAGES = Weights::PER_STAGE || Tokens::PER_STAGE;
    static_assert(!Weights::PER_BLOCK && !Tokens::PER_BLOCK);

    f32 values[SLABS][VALUES] = {};

    // The whole warpgroup calls this.
    DEVICE void add_stage(const Weights& weights, const WgmmaStages<Config>& stages, u32 stage) {
        if constexpr (SCALES_STAGES) {
            f32 of_stage[SLABS][VALUES];
            multiply(of_stage, weights, stages.dequantized());
            add_scaled(of_stage, weights, stages, stage);
        } else {
            multiply(values, weights, stages.dequantized());
        }
    }

private:
    // Each block is dequantized while the one before it is multiplied.
    static DEVICE void multiply(f32 (&sums)[SLABS][VALUES], const Weights& weights, u32 dequantized) {
        const bool has_small_scales = Weights::IS_MXFP4_TO_BF16 && weights.has_small_scales();
        const MmaOperand<true> lines(dequantized);
        UNROLL for (u32 block = 0; block < STAGE_BLOCKS; ++block) {
            if (block >= 2) wgmma_wait<1>();
            u32 rows[Weights::OCTETS][4];
            // Warps may differ here, but must all reach the same matrix instructions.
            if (has_small_scales) {
                UNROLL for (u32 octet = 0; octet < Weights::OCTETS; ++octet)
                    weights.template read<true>(rows[octet], octet, block);
            } else {
                UNROLL for (u32 octet = 0; octet < Weights::OCTETS; ++octet)
                    weights.read(rows[octet], octet, block);
            }
            wgmma_fence();
            UNROLL for (u32 half = 0; half < 2; ++half) {
                const u32 step = block * 2 + half;
                UNROLL for (u32 slab = 0; slab < SLABS; ++slab) {
                    const u32 *upper = rows[slab * 2] + half * 2, *lower = rows[slab * 2 + 1] + half * 2;
                    Config::mma(sums[slab], {upper[0], lower[0], upper[1], lower[1]},
                                lines.descriptor(step / MMAS_PER_LINE * Config::tile_cols, step % MMAS_PER_LINE),
                                !SCALES_STAGES || step > 0);
                }
            }
            wgmma_commit();
        }
        wgmma_wait<0>();
        UNROLL for (u32 slab = 0; slab < SLABS; ++slab)
            pin(sums[slab]);
    }

    DEVICE void add_scaled(const f32 (&terms)[SLABS][VALUES], const Weights& weights, const WgmmaStages<Config>& stages,
                           u32 stage) {
        f32 row_scales[Weights::OCTETS];
        weights.template read_row_scales<Weights::PER_STAGE>(row_scales, 0);
        UNROLL for (u32 first = 0; first < VALUES; first += 4) {
            const u32 part = stages.tokens(value_col(first) / Config::Tokens::rows),
                      token = value_col(first) % Config::Tokens::rows + lane_col();
            f32 col_scales[2];
            UNROLL for (u32 col = 0; col < 2; ++col)
                col_scales[col] = Tokens::PER_STAGE ? Tokens::scale_in(part, stage, token + col, 0) : 1.0f;
            UNROLL for (u32 turn = 0; turn < SLABS * 4; ++turn) {
                const u32 slab = turn / 4, value = first + turn % 4;
                values[slab][value] =
                    __fmaf_rn(terms[slab][value], row_scales[turn / 2] * col_scales[turn % 2], values[slab][value]);
            }
        }
    }
};
