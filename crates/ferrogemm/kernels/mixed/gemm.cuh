// The GEMM for formats that the tensor cores cannot take as they are. Codes stay narrow up to the
// registers, so a product with few tokens takes only as long as memory needs for its weights.
// Several small blocks share a multiprocessor, and every warp runs the schedule, loads and multiplies.
#pragma once
#include "mixed/loader.cuh"
#include "mixed/store.cuh"
#include "ptx/dependent_launch.cuh"

template <class K>
DEVICE void multiply_tile(const Parameters& parameters, const Tile& tile, MixedLayout<K> layout, const MixedStore<K>& store, u32 warp) {
    using Sums = WarpSums<K>;
    SideLoader<K, typename K::Weights> weights(parameters.weights, layout.weights(), tile.row, tile.rows, tile.a_batch, tile.k_first);
    SideLoader<K, typename K::Tokens> tokens(parameters.tokens, layout.tokens(), tile.col, tile.cols, tile.b_batch, tile.k_first);
    if constexpr (!K::template Schedule<K>::HAS_RAGGED_ROWS) {
        weights.prefetch(tile.k_count);
        wait_for_previous_kernel();
    }
    const f32 weights_scale = read_tensor_scale<typename K::Weights::Scale>(parameters.weights.scales, tile.a_batch);
    const f32 tokens_scale = read_tensor_scale<typename K::Tokens::Scale>(parameters.tokens.scales, tile.b_batch);

    // Loads run `stages - 1` steps ahead, into the slot that the last step has read.
    const i32 whole_steps = tile.rows < K::tile_rows ? 0 : parameters.weights.row_bytes / MixedLayout<K>::Weights::ROW_BYTES - tile.k_first;
    Sums sums;
    u32 read_slot = 1, fill_slot = 0;
    NO_UNROLL for (i32 step = 1 - i32(K::stages); step < tile.k_count; ++step) {
        wait_for_copies<K::stages - 2>();
        __syncthreads();
        const i32 ahead = step + K::stages - 1;
        if (ahead < tile.k_count) {
            if (ahead < whole_steps) {
                weights.template load_values<true, true>(ahead, fill_slot);
                tokens.template load_values<true, false>(ahead, fill_slot);
            } else {
                weights.template load_values<false, false>(ahead, fill_slot);
                tokens.template load_values<false, false>(ahead, fill_slot);
            }
            weights.load_scales(ahead);
            tokens.load_scales(ahead);
        } else {
            // Any earlier, and the next kernel's prefetches would compete with this one's loads.
            allow_next_kernel();
        }
        commit_copies();
        if (step >= 0 && i32(warp * Sums::ROWS) < tile.rows)
            sums.add_stage({layout.weights(), warp * Sums::ROWS, read_slot, u32(step), u32(tile.k_first)},
                           {layout.tokens(), 0, read_slot, u32(step), u32(tile.k_first)});
        fill_slot = read_slot;
        read_slot = read_slot == K::stages - 1 ? 0 : read_slot + 1;
    }
    store.store(parameters, tile, sums, warp, [&](f32 sum) {
        return sum * (Sums::Weights::DIVISOR * Sums::Tokens::DIVISOR) * weights_scale * tokens_scale;
    });
}

template <class K> DEVICE void mixed_gemm(const Parameters& parameters) {
    using Schedule = typename K::template Schedule<K>;
    const MixedLayout<K> layout{dynamic_shared_base()};
    const u32 warp = warp_index();
    const MixedStore<K> store(layout);
    Schedule::for_each_tile(parameters, [&](const Tile& tile) { multiply_tile<K>(parameters, tile, layout, store, warp); });
    if (warp == 0) Schedule::fill_padding(parameters);
}
