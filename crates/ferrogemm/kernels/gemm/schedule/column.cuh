// The schedule of one matrix product whose tiles lie in a single column. It spares a short kernel the
// divisions that find a tile.
#pragma once
#include "gemm/schedule/dense.cuh"

template <class Config> struct ColumnSchedule : DenseSchedule<Config> {
    static DEVICE void for_each_tile(const Parameters& parameters, auto emit) {
        const Extents& all = parameters.extents;
        for (u32 row = ClusterTile<Config>::first() * Config::tile_rows; row < all.rows;
             row += ClusterTile<Config>::step() * Config::tile_rows)
            emit(ClusterTile<Config>::part_at(Tile{0, 0, all.rows, all.cols, 0, 0, 0, 0, all.k_stages}, row, 0));
    }
};
