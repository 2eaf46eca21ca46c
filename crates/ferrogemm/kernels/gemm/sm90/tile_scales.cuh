// Scales that are constant along K. They multiply a tile's totals once, instead of every stage's sums.
#pragma once
#include "common/fragment.cuh"
#include "gemm/sm90/stages.cuh"

// One slot is enough: it is free again a whole mainloop before it is needed.
template <class Config> struct TileScales : Ring<1> {
    using Layout = SharedLayout<Config>;

    DEVICE explicit TileScales(u32 shared) : Ring<1>{shared + Layout::TILE_SCALE_BARRIERS} {}

    // The warps that restate weights bring the scales of the columns.
    static constexpr bool COPIES_OF_COLS = Config::b_scales_tile && !Layout::RESTATES_COLS,
                          COPIES_ANY = Config::a_scales_tile || COPIES_OF_COLS;

    DEVICE void init() const {
        Ring<1>::init((COPIES_ANY + Config::restating_warps) * WARP_SIZE, Layout::CONSUMER_WARPS);
    }

    DEVICE u32 of_rows() const { return barriers - Layout::TILE_SCALE_BARRIERS + Layout::A_TILE_SCALES; }
    DEVICE u32 of_cols() const { return barriers - Layout::TILE_SCALE_BARRIERS + Layout::B_TILE_SCALES; }

    DEVICE void apply(Fragment<Config>& total) {
        wait_until_full();
        f32 rows[Config::row_steps][2];
        UNROLL for (u32 i = 0; i < Config::row_steps * 2; ++i) {
            const u32 row = total.warp_row(i / 2) + lane_row() + i % 2 * 8;
            rows[i / 2][i % 2] =
                Config::a_scales_tile ? load_shared_f32(of_rows() + row / Config::a_scale_span * 4) : 1;
        }
        UNROLL for (u32 first = 0; first < total.VALUES; first += 4) {
            const float2 cols = col_scales(value_col(first));
            UNROLL for (u32 slab = 0; slab < Config::row_steps; ++slab) {
                UNROLL for (u32 i = 0; i < 4; ++i) {
                    f32& sum = total.values[slab][first + i];
                    sum = __fmul_rn(sum, scale_product<Config::a_scales_tile, Config::b_scales_tile>(
                                             rows[slab][i / 2], i % 2 ? cols.y : cols.x));
                }
            }
        }
        release();
        advance();
    }

    DEVICE void skip() {
        wait_until_full();
        release();
        advance();
    }

private:
    // Of this lane's two columns among the eight from `first` on.
    DEVICE float2 col_scales(u32 first) const {
        if constexpr (!Config::b_scales_tile) return {1, 1};
        else if constexpr (Config::b_scale_span == 1) return load_shared_f32x2(of_cols() + (first + lane_col()) * 4);
        else {
            const f32 scale = load_shared_f32(of_cols() + first / Config::b_scale_span * 4);
            return {scale, scale};
        }
    }
};
