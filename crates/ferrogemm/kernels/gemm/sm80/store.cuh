// The portable GEMM's epilogue: stores a warp's rectangle straight from registers.
#pragma once
#include "common/quad.cuh"
#include "gemm/epilogue/terms.cuh"
#include "gemm/sm80/mainloop.cuh"

// For rows of whole, aligned vectors. A quad fills whole sectors of a row with each store.
template <class Config>
DEVICE void store_vectors(const Parameters& parameters, const Tile& tile, u32 warp_row, u32 warp_col,
                          f32 (&values)[WarpTile<Config>::VALUES]) {
    using Output = typename Config::Output;
    UNROLL for (u32 i = 0; i < WarpTile<Config>::VALUES; ++i) {
        u32 row = warp_row + lane_row() + value_row(i), col = warp_col + lane_col() + value_col(i);
        values[i] = __fmul_rn(values[i], parameters.alpha);
        if (HAS_TERMS<Config> && is_live(tile, row, col))
            values[i] = add_terms<Config>(parameters, tile, row, col, values[i]);
    }
    UNROLL for (u32 half = 0; half < 2; ++half) {
        u32 row = warp_row + lane_row() + half * 8,
            col = warp_col + (sizeof(Output) == 4 ? lane_col() : lane_index() % QUAD * 8);
        Output* line = global_pointer<Output>(byte_address(parameters.out, tile.out_batch, tile.row + row, 0))
                       + u32(tile.col + col);
        const f32* pairs = &values[half * 2];
        if constexpr (sizeof(Output) == 4) {
            UNROLL for (u32 group = 0; group < Config::warp_cols / 8; ++group)
                if (is_live(tile, row, col + group * 8))
                    *reinterpret_cast<float2*>(line + group * 8) = {pairs[group * 4], pairs[group * 4 + 1]};
        } else {
            static_assert(Config::warp_cols % (QUAD * 8) == 0);
            UNROLL for (u32 group = 0; group < Config::warp_cols / 8; group += QUAD) {
                u32 words[QUAD];
                UNROLL for (u32 i = 0; i < QUAD; ++i)
                    words[i] = pack_pair<Output>(pairs[(group + i) * 4], pairs[(group + i) * 4 + 1]);
                transpose_quad(words, lane_index());
                if (is_live(tile, row, col + group * 8))
                    *reinterpret_cast<uint4*>(line + group * 8) = {words[0], words[1], words[2], words[3]};
            }
        }
    }
}

template <class Config>
DEVICE void store_tile(const Parameters& parameters, const Tile& tile, WarpTile<Config>& total) {
    // Hoisted out of the loop over tiles, the addresses would take registers from the mainloop.
    asm volatile("" : "+r"(total.row), "+r"(total.col));
    UNROLL for (u32 slab = 0; slab < total.SLABS; ++slab) {
        u32 row = total.row + slab * WARP_ROWS;
        if (i32(row) >= tile.rows) break;
        if constexpr (Config::stores_vectors) {
            store_vectors<Config>(parameters, tile, row, total.col, total.values[slab]);
        } else {
            UNROLL for (u32 i = 0; i < total.VALUES; i += 4) {
                const f32* sums = &total.values[slab][i];
                store_group<Config>(parameters, tile, row, total.col + value_col(i),
                                    {sums[0], sums[1], sums[2], sums[3]});
            }
        }
    }
}
