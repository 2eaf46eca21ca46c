// Starts memory on a block's first weights without waiting for a tensor map. L2 is coherent, so it can be
// filled while the previous kernel still runs.
#pragma once
#include "common/strided.cuh"
#include "common/tile.cuh"
#include "ptx/small_copies.cuh"
#include "ptx/wgmma.cuh"

// The consumer threads call this, and each takes a row.
template <class Config> DEVICE void prefetch_weights(const EarlyPrefetch& weights, const Tile& tile) {
    const i32 first = weights.is_a ? tile.row : tile.col, rows = weights.is_a ? tile.rows : tile.cols;
    const u32 line_bytes = weights.is_a ? Config::a_line_bytes : Config::b_line_bytes,
              begin = tile.k_first * line_bytes;
    const u32 end = smaller(begin + smaller(weights.stages, tile.k_count) * line_bytes, weights.k_bytes);
    NO_UNROLL for (i32 row = threadIdx.x; row < rows; row += Config::warpgroups * WARPGROUP_WARPS * WARP_SIZE) {
        const u64 address = byte_address(weights.values, weights.is_a ? tile.a_batch : tile.b_batch, first + row, 0);
        NO_UNROLL for (u32 offset = begin; offset < end; offset += LINE_BYTES)
            prefetch_to_l2(address + offset);
    }
    __syncwarp();
}
