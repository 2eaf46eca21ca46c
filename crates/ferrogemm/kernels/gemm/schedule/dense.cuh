// The schedule of one matrix product, or of a batch of equal ones.
#pragma once
#include "common/tile.cuh"

template <class Config> struct DenseSchedule {
    // Tiles end only where the tensors end, so TMA clips every store.
    static constexpr bool HAS_RAGGED_ROWS = false;

    // Called by one whole warp. It reads no memory, so it need not wait for the previous kernel.
    static DEVICE void for_each_tile(const Parameters& parameters, auto emit) {
        const Extents& all = parameters.extents;
        u32 per_matrix = ClusterTile<Config>::count(all.rows, all.cols);
        for (u32 index = ClusterTile<Config>::first(); index < per_matrix * all.batch;
             index += ClusterTile<Config>::step()) {
            i32 batch = index / per_matrix;
            Tile matrix{0, 0, all.rows, all.cols, batch, batch, batch, 0, all.k_stages};
            emit(ClusterTile<Config>::within(matrix, index - batch * per_matrix, all.band_height));
        }
    }

    static DEVICE void fill_padding(const Parameters&) {}
};
