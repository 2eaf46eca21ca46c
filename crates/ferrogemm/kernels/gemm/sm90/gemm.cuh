// The Hopper GEMM: persistent and warp-specialised. Producer warps fill the stages, and consumer warpgroups
// multiply and store. `Config` names the schedule that yields tiles, the way to sum along K, and the
// epilogue.
#pragma once
#include "gemm/sm90/loaders.cuh"
#include "gemm/sm90/mainloop.cuh"

template <class Config> DEVICE Barrier epilogue_barrier(u32 shared, u32 warp) {
    return {shared + SharedLayout<Config>::EPILOGUE_BARRIERS + warp * Barrier::BYTES};
}

template <class Config>
DEVICE void multiply_tiles(const Parameters& parameters, TileQueue tiles, Stages<Config> stages, u32 warp) {
    u32 shared = stages.shared();
    typename Config::template Epilogue<Config> epilogue(
        shared + SharedLayout<Config>::EPILOGUE + warp * Config::epilogue_bytes_per_warp,
        epilogue_barrier<Config>(shared, warp));
    TileScales<Config> tile_scales(shared);
    wait_for_previous_kernel();
    for (; tiles.wait(); tiles.pop()) {
        Fragment<Config> total{warp};
        // Without this, each branch of the mainloop clears the registers again.
        UNROLL for (auto& slab : total.values)
            pin(slab);
        Tile tile = tiles.front();
        // A block that hurried through a short tile would fall out of step with those that read
        // the same weights, and from then on fetch them from memory a second time.
        const bool keeps_pace = tile.is_below_another && tile.rows > 0 && tile.cols > 0;
        mainloop<Config>(total, stages, keeps_pace ? Config::row_steps : total.live_slabs(tile), tile.k_count);
        if constexpr (SharedLayout<Config>::HAS_TILE_SCALES) tile_scales.apply(total);
        epilogue.store(parameters, tiles.front(), total);
    }
    epilogue.finish();
}

template <class Config> DEVICE void gemm(const Parameters& parameters) {
    // The consumer warpgroups come first. The last warpgroup has the scheduler and the producers.
    constexpr u32 CONSUMER_WARPS = SharedLayout<Config>::CONSUMER_WARPS;
    constexpr u32 SCHEDULER = CONSUMER_WARPS, OPERAND_LOADER = CONSUMER_WARPS + 1, SCALE_LOADER = CONSUMER_WARPS + 2;

    u32 shared = dynamic_shared_base(), warp = warp_index();
    TileQueue tiles(shared + SharedLayout<Config>::TILE_QUEUE);
    Stages<Config> stages(shared);

    if (warp == SCHEDULER && elect_one()) {
        tiles.init(CONSUMER_WARPS + 1 + Config::is_scaled);
        if constexpr (Config::k_splits > 1) {
            UNROLL for (u32 consumer = 0; consumer < CONSUMER_WARPS; ++consumer)
                epilogue_barrier<Config>(shared, consumer).init(1);
        }
        publish_barriers();
    } else if (warp == SCALE_LOADER && elect_one()) {
        stages.init();
        if constexpr (SharedLayout<Config>::HAS_TILE_SCALES) TileScales<Config>(shared).init();
        publish_barriers();
    } else if (warp == OPERAND_LOADER && parameters.extents.k_stages > 0 && elect_one()) {
        prefetch_map(&parameters.a_map);
        prefetch_map(&parameters.b_map);
        if (parameters.a.edge_lines > 0) prefetch_map(&parameters.a_edge_map);
        if (parameters.b.edge_lines > 0) prefetch_map(&parameters.b_edge_map);
        if constexpr (Config::chunk_row_bytes > 0) prefetch_map(&parameters.out_map);
    }
    __syncthreads();
    if constexpr (Config::cluster_size > 1) cluster_sync();

    if (warp >= CONSUMER_WARPS) {
        if constexpr (Config::consumer_registers > 0) lower_register_limit<Config::producer_registers>();
        if (warp == SCHEDULER) {
            Config::template Schedule<Config>::for_each_tile(parameters, [&](const Tile& tile) { tiles.push(tile); });
            tiles.close();
        } else if (warp == OPERAND_LOADER) {
            load_operands<Config>(parameters, tiles, stages);
        } else if (warp == SCALE_LOADER) {
            if constexpr (Config::is_scaled) load_scales<Config>(parameters, tiles, stages);
        } else {
            Config::template Schedule<Config>::fill_padding(parameters);
        }
    } else {
        if constexpr (Config::consumer_registers > 0) raise_register_limit<Config::consumer_registers>();
        multiply_tiles<Config>(parameters, tiles, stages, warp);
    }
}
