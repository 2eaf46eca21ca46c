// The epilogue that stores straight from registers: for small outputs, and those that TMA cannot address.
#pragma once
#include "gemm/epilogue/terms.cuh"

template <class Config> struct DirectStore {
    DEVICE DirectStore(u32, Barrier) {}

    DEVICE void store(const Parameters& parameters, const Tile& tile, Fragment<Config>& total) {
        UNROLL for (u32 slab = 0; slab < Config::row_steps; ++slab) {
            if (i32(total.warp_row(slab)) >= tile.rows) break;
            UNROLL for (u32 i = 0; i < total.VALUES; i += 4) {
                const f32* sums = &total.values[slab][i];
                store_group<Config>(parameters, tile, total.warp_row(slab), value_col(i),
                                    {sums[0], sums[1], sums[2], sums[3]});
            }
        }
    }

    DEVICE void finish() {}
};
