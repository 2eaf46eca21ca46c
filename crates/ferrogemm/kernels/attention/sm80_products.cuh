// One warp's share of attention with `mma.sync`: one or two slabs of 16 rows, and `VALUE_COLS` of their results.
#pragma once
#include "attention/results.cuh"
#include "ptx/mma.cuh"

template <class Config, u32 SLABS, u32 VALUE_COLS> struct WarpAttention {
    using Element = typename Config::Element;
    using Rows = Softmax<Config>;
    using Queries = Panels<Config::tile_rows>;
    using Operand = Panels<Config::tile_keys>;
    static constexpr u32 HEAD_STEPS = Config::head_size / MMA_DEPTH, KEY_STEPS = Config::tile_keys / MMA_DEPTH;
    static constexpr u32 VALUE_STEPS = VALUE_COLS / MMA_DEPTH, SLAB_BYTES = WARP_ROWS * Operand::LINE;

    Rows softmax[SLABS];
    f32 totals[SLABS][VALUE_COLS / 2] = {};
    u32 queries[SLABS][HEAD_STEPS][4];

    DEVICE void load_queries(u32 lane_address, u32 step) {
        UNROLL for (u32 slab = 0; slab < SLABS; ++slab)
            load_matrices(queries[slab][step], Queries::at_step(lane_address, step) + slab * SLAB_BYTES);
    }

    DEVICE void score(f32 (&scores)[SLABS][Rows::SCORES], u32 query_address, u32 keys) {
        keys += Operand::crossed_lane_offset(0);
        UNROLL for (u32 step = 0; step < HEAD_STEPS; ++step) {
            if constexpr (!Config::queries_in_registers) load_queries(query_address, step);
            UNROLL for (u32 part = 0; part < KEY_STEPS; ++part) {
                u32 words[4];
                load_matrices(words, Operand::at_step(keys, step) + part * SLAB_BYTES);
                UNROLL for (u32 slab = 0; slab < SLABS; ++slab)
                    multiply(scores[slab] + 8 * part, queries[slab][step], words);
            }
        }
    }

    DEVICE void add_values(const f32 (&scores)[SLABS][Rows::SCORES], u32 values) {
        values += Operand::lane_offset(0);
        UNROLL for (u32 step = 0; step < KEY_STEPS; ++step) {
            u32 weights[SLABS][4];
            UNROLL for (u32 slab = 0; slab < SLABS; ++slab)
                Rows::pack(scores[slab], step, weights[slab]);
            UNROLL for (u32 part = 0; part < VALUE_STEPS; ++part) {
                u32 words[4];
                load_matrices_transposed(words, Operand::at_step(values, part) + step * SLAB_BYTES);
                UNROLL for (u32 slab = 0; slab < SLABS; ++slab)
                    multiply(totals[slab] + 8 * part, weights[slab], words);
            }
        }
    }

    // Sixteen columns.
    static DEVICE void multiply(f32* sums, const u32 (&left)[4], const u32 (&right)[4]) {
        warp_mma<Element>(sums, left, right[0], right[1]);
        warp_mma<Element>(sums + 4, left, right[2], right[3]);
    }

    DEVICE void begin(u32 query_address) {
        if constexpr (Config::queries_in_registers) {
            UNROLL for (u32 step = 0; step < HEAD_STEPS; ++step)
                load_queries(query_address, step);
        }
    }

    // `mask` is given each slab's scores and its index.
    DEVICE void step(u32 query_address, u32 keys, u32 values, f32 log2_scale, auto mask) {
        f32 scores[SLABS][Rows::SCORES] = {};
        score(scores, query_address, keys);
        UNROLL for (u32 slab = 0; slab < SLABS; ++slab)
            mask(scores[slab], slab);
        f32 shrinkage[SLABS][2];
        UNROLL for (u32 slab = 0; slab < SLABS; ++slab)
            softmax[slab].raise_maximum(scores[slab], log2_scale, shrinkage[slab]);
        UNROLL for (u32 slab = 0; slab < SLABS; ++slab)
            Rows::shrink(totals[slab], shrinkage[slab]);
        UNROLL for (u32 slab = 0; slab < SLABS; ++slab)
            softmax[slab].weigh(scores[slab], log2_scale);
        add_values(scores, values);
    }
};
