// The Hopper GEMM: persistent blocks whose warps each have one role. `K` names the schedule
// that yields tiles, the way to sum along K, and the epilogue.
#pragma once
#include "gemm/sm90/loaders.cuh"
#include "gemm/sm90/mainloop.cuh"

template <class K> DEVICE Barrier epilogue_barrier(u32 shared, u32 warp) {
    return {shared + SharedLayout<K>::EPILOGUE_BARRIERS + warp * Barrier::BYTES};
}

template <class K> DEVICE void multiply_tiles(const Parameters& parameters, TileQueue tiles, Stages<K> stages, u32 warp) {
    u32 shared = stages.shared();
    typename K::template Epilogue<K> epilogue(shared + SharedLayout<K>::EPILOGUE + warp * K::epilogue_bytes_per_warp,
                                              epilogue_barrier<K>(shared, warp));
    wait_for_previous_kernel();
    for (; tiles.wait(); tiles.pop()) {
        Fragment<K> total{warp};
        // Without this, each branch of the mainloop clears the registers again.
        UNROLL for (auto& slab : total.values) pin(slab);
        Tile tile = tiles.front();
        // A block that hurried through a short tile would fall out of step with those that read
        // the same weights, and from then on fetch them from memory a second time.
        const bool keeps_pace = tile.is_below_another && tile.rows > 0 && tile.cols > 0;
        sum_products<K>(total, stages, keeps_pace ? K::row_steps : total.live_slabs(tile), tile.k_count);
        epilogue.store(parameters, tiles.front(), total);
    }
    epilogue.finish();
}

template <class K> DEVICE void gemm(const Parameters& parameters) {
    // The warpgroups that multiply come first. These are the warps of the last one.
    constexpr u32 MATH_WARPS = SharedLayout<K>::MATH_WARPS;
    constexpr u32 SCHEDULER = MATH_WARPS, OPERAND_LOADER = MATH_WARPS + 1, SCALE_LOADER = MATH_WARPS + 2;

    u32 shared = dynamic_shared_base(), warp = warp_index();
    TileQueue tiles(shared + SharedLayout<K>::TILE_QUEUE);
    Stages<K> stages(shared);

    if (warp == SCHEDULER && elect_one()) {
        tiles.init(MATH_WARPS + 1 + K::is_scaled);
        if constexpr (K::k_splits > 1)
            UNROLL for (u32 math_warp = 0; math_warp < MATH_WARPS; ++math_warp) epilogue_barrier<K>(shared, math_warp).init(1);
        publish_barriers();
    } else if (warp == SCALE_LOADER && elect_one()) {
        stages.init();
        publish_barriers();
    } else if (warp == OPERAND_LOADER && parameters.extents.k_stages > 0 && elect_one()) {
        prefetch_map(&parameters.a_map);
        prefetch_map(&parameters.b_map);
        if (parameters.a.edge_lines > 0) prefetch_map(&parameters.a_edge_map);
        if (parameters.b.edge_lines > 0) prefetch_map(&parameters.b_edge_map);
        if constexpr (K::chunk_row_bytes > 0) prefetch_map(&parameters.out_map);
    }
    __syncthreads();
    if constexpr (K::cluster_size > 1) cluster_sync();

    if (warp >= MATH_WARPS) {
        if constexpr (K::consumer_registers > 0) lower_register_limit<K::producer_registers>();
        if (warp == SCHEDULER) {
            K::template Schedule<K>::for_each_tile(parameters, [&](const Tile& tile) { tiles.push(tile); });
            tiles.close();
        } else if (warp == OPERAND_LOADER) {
            load_operands<K>(parameters, tiles, stages);
        } else if (warp == SCALE_LOADER) {
            if constexpr (K::is_scaled) load_scales<K>(parameters, tiles, stages);
        } else {
            K::template Schedule<K>::fill_padding(parameters);
        }
    } else {
        if constexpr (K::consumer_registers > 0) raise_register_limit<K::consumer_registers>();
        multiply_tiles<K>(parameters, tiles, stages, warp);
    }
}
