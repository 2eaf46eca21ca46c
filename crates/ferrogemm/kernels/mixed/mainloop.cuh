// The products of one stage, in the registers of one warp: 32 rows of weights by all of the tile's tokens.
#pragma once
#include "mixed/decoder.cuh"

template <class K> struct WarpSums {
    static constexpr u32 ROWS = 32, ROW_OCTETS = ROWS / OCTET, SLABS = ROWS / WARP_ROWS, COL_OCTETS = K::tile_cols / OCTET;
    using Weights = StageDecoder<K, typename K::Weights, ROW_OCTETS>;
    using Tokens = StageDecoder<K, typename K::Tokens, COL_OCTETS>;
    // All of the warp's rows, by eight columns.
    using Strip = f32[SLABS][4];

    Strip values[COL_OCTETS] = {};

    DEVICE void add_stage(const Weights& weights, const Tokens& tokens) {
        if constexpr (Weights::IS_MXFP4_TO_BF16)
            if (weights.has_small_scales()) return add_blocks<true>(weights, tokens);
        add_blocks<false>(weights, tokens);
    }

private:
    static constexpr bool SCALES_BLOCKS = Weights::PER_BLOCK || Tokens::PER_BLOCK, SCALES_STAGES = Weights::PER_STAGE || Tokens::PER_STAGE;
    // A wide tile has registers for a stage's decoded weights, but not for a second set of sums.
    static constexpr bool STRIP_BY_STRIP = SCALES_STAGES && COL_OCTETS > 4;

    template <bool SMALL_SCALES> DEVICE void add_blocks(const Weights& weights, const Tokens& tokens) {
        u32 rows[STAGE_BLOCKS][ROW_OCTETS][4];
        f32 block_scales[STAGE_BLOCKS][ROW_OCTETS], stage_scales[ROW_OCTETS];
        Strip of_stage[COL_OCTETS] = {};
        read_row_scales<Weights::PER_STAGE>(stage_scales, weights, 0);
        UNROLL for (u32 turn = 0; turn < STAGE_BLOCKS * COL_OCTETS; ++turn) {
            const u32 block = STRIP_BY_STRIP ? turn % STAGE_BLOCKS : turn / COL_OCTETS;
            const u32 strip = STRIP_BY_STRIP ? turn / STAGE_BLOCKS : turn % COL_OCTETS;
            if (strip == 0) {
                UNROLL for (u32 octet = 0; octet < ROW_OCTETS; ++octet) weights.template read<SMALL_SCALES>(rows[block][octet], octet, block);
                read_row_scales<Weights::PER_BLOCK>(block_scales[block], weights, block);
            }
            u32 cols[4];
            tokens.read(cols, strip, block);
            Strip of_block = {};
            Strip& sums = SCALES_STAGES ? of_stage[strip] : values[strip];
            multiply(SCALES_BLOCKS ? of_block : sums, rows[block], cols);
            if (SCALES_BLOCKS) add_scaled<Tokens::PER_BLOCK>(sums, of_block, block_scales[block], tokens, strip, block);
            if (SCALES_STAGES && block == STAGE_BLOCKS - 1) add_scaled<Tokens::PER_STAGE>(values[strip], sums, stage_scales, tokens, strip, 0);
        }
    }

    static DEVICE void multiply(Strip& sums, const u32 (&rows)[ROW_OCTETS][4], const u32 (&cols)[4]) {
        UNROLL for (u32 at = 0; at < 4; at += 2) {
            UNROLL for (u32 slab = 0; slab < SLABS; ++slab) {
                const u32 *upper = rows[slab * 2] + at, *lower = rows[slab * 2 + 1] + at;
                warp_mma<typename K::Compute>(sums[slab], {upper[0], lower[0], upper[1], lower[1]}, cols[at], cols[at + 1]);
            }
        }
    }

    // A side without scales to apply here has ones, which cost nothing.
    template <bool APPLIES> static DEVICE void read_row_scales(f32 (&scales)[ROW_OCTETS], const Weights& weights, u32 block) {
        UNROLL for (u32 octet = 0; octet < ROW_OCTETS; ++octet) scales[octet] = APPLIES ? weights.scale(octet * OCTET + lane_row(), block) : 1.0f;
    }

    template <bool SCALES_COLS>
    static DEVICE void add_scaled(Strip& sums, const Strip& terms, const f32* row_scales, const Tokens& tokens, u32 strip, u32 block) {
        UNROLL for (u32 col = 0; col < 2; ++col) {
            const f32 col_scale = SCALES_COLS ? tokens.scale(strip * OCTET + lane_col() + col, block) : 1.0f;
            UNROLL for (u32 octet = 0; octet < ROW_OCTETS; ++octet) {
                const u32 slab = octet / 2, value = octet % 2 * 2 + col;
                sums[slab][value] = __fmaf_rn(terms[slab][value], row_scales[octet] * col_scale, sums[slab][value]);
            }
        }
    }
};
