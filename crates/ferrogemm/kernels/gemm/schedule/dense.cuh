// The schedule of one matrix product, or of a batch of equal ones.
#pragma once
#include "common/tile.cuh"

template <class Config> struct DenseSchedule {
    // Tiles end only where the tensors end, so TMA clips every store.
    static constexpr bool HAS_RAGGED_ROWS = false;

    // Called by one whole warp. It reads no memory, so it need not wait for the previous kernel.
    template <class Turns = RoundRobin<Config>>
    static DEVICE void for_each_tile(const Parameters& parameters, auto emit, Turns&& turns = {}) {
        const Extents& all = parameters.extents;
        u32 per_matrix = ClusterTile<Config>::count(all.rows, all.cols);
        for (turns.set_count(per_matrix * all.batch); turns.tile < per_matrix * all.batch; turns.advance()) {
            i32 batch = quotient(turns.tile, per_matrix);
            Tile matrix{0, 0, all.rows, all.cols, batch, batch, batch, 0, all.k_stages};
            emit(ClusterTile<Config>::within(matrix, turns.tile - batch * per_matrix, all.band_height));
        }
        turns.finish(per_matrix * all.batch);
    }

    static DEVICE void fill_padding(const Parameters&) {}
};
