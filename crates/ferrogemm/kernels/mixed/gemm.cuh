// The GEMM for formats that the tensor cores cannot take as they are. Codes stay narrow up to the
// registers, so a product with few tokens takes little longer than memory needs for its weights.
// A block's warps take the stages of its tile in turn. Each loads what it multiplies, and waits for
// no other until the tile ends.
#pragma once
#include "mixed/loader.cuh"
#include "mixed/store.cuh"
#include "ptx/dependent_launch.cuh"

template <class K> DEVICE void multiply_tile(const Parameters& parameters, const Tile& tile, const MixedStore<K>& store, u32 warp) {
    using Layout = MixedLayout<K>;
    using Sums = WarpSums<K>;
    const i32 first = tile.k_first + warp, end = tile.k_first + tile.k_count;
    SideLoader<typename K::Weights, Layout::WARPS> weights(parameters.weights, tile.row, tile.rows, tile.a_batch, first);
    SideLoader<typename K::Tokens, Layout::WARPS> tokens(parameters.tokens, tile.col, tile.cols, tile.b_batch, first);
    const typename Sums::Weights::Lane in_weights;
    const typename Sums::Tokens::Lane in_tokens;
    if constexpr (!K::template Schedule<K>::HAS_RAGGED_ROWS) {
        if (first < end) weights.prefetch();
        wait_for_previous_kernel();
    }
    const f32 weights_scale = read_tensor_scale<typename K::Weights::Scale>(parameters.weights.scales, tile.a_batch);
    const f32 tokens_scale = read_tensor_scale<typename K::Tokens::Scale>(parameters.tokens.scales, tile.b_batch);

    // A slot is filled again as soon as it has been multiplied. The first lap only fills.
    constexpr i32 LAP = K::stages * Layout::WARPS;
    const i32 whole_stages = parameters.weights.row_bytes / SideLayout<typename K::Weights>::ROW_BYTES;
    const u32 ring = store.shared + warp * Layout::RING_BYTES;
    Sums sums;
    u32 slot = ring;
    NO_UNROLL for (i32 stage = first - LAP; stage < end; stage += Layout::WARPS) {
        const bool refills = stage + LAP < end;
        if (refills) weights.read_unaligned_scales(), tokens.read_unaligned_scales();
        // Any earlier, and the next kernel's prefetches would compete with this one's loads.
        else allow_next_kernel();
        if (stage >= first) {
            wait_for_copies<K::stages - 1>();
            __syncwarp();
            sums.add_stage({in_weights, slot, u32(stage)}, {in_tokens, slot + Layout::TOKENS, u32(stage)});
            __syncwarp();
        }
        if (refills) {
            if (stage + LAP < whole_stages) weights.template load_values<true>(slot), tokens.template load_values<true>(slot + Layout::TOKENS);
            else weights.template load_values<false>(slot), tokens.template load_values<false>(slot + Layout::TOKENS);
            weights.load_scales_and_advance(slot);
            tokens.load_scales_and_advance(slot + Layout::TOKENS);
        }
        commit_copies();
        slot = slot == ring + Layout::RING_BYTES - Layout::STAGE_BYTES ? ring : slot + Layout::STAGE_BYTES;
    }
    store.store(parameters, tile, sums, warp, [&](f32 sum) {
        return sum * (Sums::Weights::DIVISOR * Sums::Tokens::DIVISOR) * weights_scale * tokens_scale;
    });
}

template <class K> DEVICE void mixed_gemm(const Parameters& parameters) {
    using Schedule = typename K::template Schedule<K>;
    const u32 warp = warp_index();
    const MixedStore<K> store(dynamic_shared_base());
    Schedule::for_each_tile(parameters, [&](const Tile& tile) { multiply_tile<K>(parameters, tile, store, warp); });
    if (warp == 0) Schedule::fill_padding(parameters);
}
