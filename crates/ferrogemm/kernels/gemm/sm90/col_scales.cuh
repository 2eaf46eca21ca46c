// A stage's scales for the columns that one thread holds of a product `COLS` wide.
#pragma once
#include "common/fragment.cuh"
#include "gemm/sm90/stages.cuh"

template <class Config, u32 COLS> struct ColScales {
    static constexpr bool PER_COLUMN = Config::b_scales_stages && Config::b_scale_span == 1;
    static constexpr bool IN_FOURS = SharedLayout<Config>::HAS_COL_SCALES_IN_FOURS;
    static constexpr u32 SPAN = Config::b_scales_stages ? Config::b_scale_span : COLS;
    // A thread holds two neighbouring columns out of every eight.
    static constexpr u32 COUNT = PER_COLUMN ? COLS / 4 : ceil_div(COLS, SPAN);

    f32 scales[COUNT] = {};

    DEVICE void read(u32 address, u32 first_col, u32 own_col = lane_col()) {
        address += first_col / SPAN * 4;
        if constexpr (PER_COLUMN && IN_FOURS && COUNT % 4 == 0) {
            UNROLL for (u32 i = 0; i < COUNT; i += 4) {
                float4 four = load_shared_f32x4(address + (i * 4 + 2 * own_col) * 4);
                scales[i] = four.x, scales[i + 1] = four.y, scales[i + 2] = four.z, scales[i + 3] = four.w;
            }
        } else if constexpr (PER_COLUMN) {
            UNROLL for (u32 i = 0; i < COUNT; i += 2) {
                const u32 place = IN_FOURS ? i / 4 * 16 + i % 4 + 2 * own_col : i * 4 + own_col;
                float2 pair = load_shared_f32x2(address + place * 4);
                scales[i] = pair.x;
                scales[i + 1] = pair.y;
            }
        } else if constexpr (Config::b_scales_stages) {
            UNROLL for (u32 i = 0; i < COUNT; ++i)
                scales[i] = load_shared_f32(address + i * 4);
        }
    }

    DEVICE f32 of(u32 value) const { return scales[PER_COLUMN ? value / 4 * 2 + value % 2 : value_col(value) / SPAN]; }
};
