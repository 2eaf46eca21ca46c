// One stage of the `mma.sync` kernel's mainloop, in the registers of one warp.
#pragma once
#include "gemm/mixed_input/dequantizer.cuh"

template <class Config> struct MmaSums {
    static constexpr u32 ROW_OCTETS = Config::tile_rows / OCTET, SLABS = Config::tile_rows / WARP_ROWS,
                         COL_OCTETS = Config::tile_cols / OCTET;
    using Weights = Dequantizer<Config, typename Config::Weights>;
    using Tokens = Dequantizer<Config, typename Config::Tokens>;
    // All of the tile's rows, by eight columns.
    using Strip = f32[SLABS][4];

    Strip values[COL_OCTETS] = {};

    DEVICE void add_stage(const Weights& weights, const Tokens& tokens) {
        if constexpr (Weights::IS_MXFP4_TO_BF16)
            if (weights.has_small_scales()) return add_blocks<true>(weights, tokens);
        add_blocks<false>(weights, tokens);
    }

private:
    static constexpr bool SCALES_BLOCKS = Weights::PER_BLOCK || Tokens::PER_BLOCK,
                          SCALES_STAGES = Weights::PER_STAGE || Tokens::PER_STAGE;

    template <bool SMALL_SCALES> DEVICE void add_blocks(const Weights& weights, const Tokens& tokens) {
        f32 block_scales[ROW_OCTETS], stage_scales[ROW_OCTETS];
        Strip of_stage[COL_OCTETS] = {};
        weights.template read_row_scales<Weights::PER_STAGE>(stage_scales, 0);
        UNROLL for (u32 block = 0; block < STAGE_BLOCKS; ++block) {
            u32 rows[ROW_OCTETS][4];
            UNROLL for (u32 octet = 0; octet < ROW_OCTETS; ++octet)
                weights.template read<SMALL_SCALES>(rows[octet], octet, block);
            weights.template read_row_scales<Weights::PER_BLOCK>(block_scales, block);
            UNROLL for (u32 strip = 0; strip < COL_OCTETS; ++strip) {
                u32 cols[4];
                tokens.read(cols, strip, block);
                Strip of_block = {};
                Strip& sums = SCALES_STAGES ? of_stage[strip] : values[strip];
                multiply(SCALES_BLOCKS ? of_block : sums, rows, cols);
                if (SCALES_BLOCKS) add_scaled<Tokens::PER_BLOCK>(sums, of_block, block_scales, tokens, strip, block);
                if (SCALES_STAGES && block == STAGE_BLOCKS - 1)
                    add_scaled<Tokens::PER_STAGE>(values[strip], sums, stage_scales, tokens, strip, 0);
            }
        }
    }

    static DEVICE void multiply(Strip& sums, const u32 (&rows)[ROW_OCTETS][4], const u32 (&cols)[4]) {
        UNROLL for (u32 at = 0; at < 4; at += 2) {
            UNROLL for (u32 slab = 0; slab < SLABS; ++slab) {
                const u32 *upper = rows[slab * 2] + at, *lower = rows[slab * 2 + 1] + at;
                warp_mma<typename Config::Compute>(
                    sums[slab], {upper[0], lower[0], upper[1], lower[1]}, cols[at], cols[at + 1]);
                // Or NVRTC may carry the results out of a loop as one struct, and then never finish.
                UNROLL for (u32 i = 0; i < 4; ++i)
                    asm("" : "+f"(sums[slab][i]));
            }
        }
    }

    template <bool SCALES_COLS>
    static DEVICE void add_scaled(Strip& sums, const Strip& terms, const f32* row_scales, const Tokens& tokens,
                                  u32 strip, u32 block) {
        UNROLL for (u32 col = 0; col < 2; ++col) {
            const f32 col_scale = SCALES_COLS ? tokens.scale(strip * OCTET + lane_col() + col, block) : 1.0f;
            UNROLL for (u32 octet = 0; octet < ROW_OCTETS; ++octet) {
                const u32 slab = octet / 2, value = octet % 2 * 2 + col;
                sums[slab][value] = __fmaf_rn(terms[slab][value], row_scales[octet] * col_scale, sums[slab][value]);
            }
        }
    }
};
