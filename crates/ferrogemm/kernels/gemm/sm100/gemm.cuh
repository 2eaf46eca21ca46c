// The Blackwell GEMM: persistent and warp-specialised. Producer warps fill the stages, one warp issues the
// MMAs into TMEM, and epilogue warps store the results. `Config` names the schedule that yields tiles, the
// way to sum along K, and the epilogue.
#pragma once
#include "gemm/sm100/products.cuh"
#include "gemm/sm100/scales.cuh"
#include "gemm/sm100/sums.cuh"
#include "gemm/sm90/loaders.cuh"

template <class Config>
DEVICE void finish_tiles(const Parameters& parameters, TileQueue tiles, OperandStages<Config> stages,
                         TileSums<Config> sums, u32 warp) {
    using Layout = BlockLayout<Config>;
    u32 shared = stages.shared();
    typename Config::template Epilogue<Config> epilogue(
        shared + Layout::EPILOGUE + warp * Config::epilogue_bytes_per_warp,
        Barrier{shared + Layout::EPILOGUE_BARRIERS + warp * Barrier::BYTES});
    wait_for_previous_kernel();
    for (; tiles.wait(); tiles.pop()) {
        // A warp reaches only its quarter of TMEM's lanes, which it shares with one of the other warpgroup.
        Fragment<Config> total{warp % WARPGROUP_WARPS * 2 + warp / WARPGROUP_WARPS};
        Config::template Sum<Config>::run(total, tiles.front(), stages, sums);
        epilogue.store(parameters, tiles.front(), total);
    }
    epilogue.finish();
}

template <class Config> DEVICE void gemm(const Parameters& parameters) {
    using Layout = BlockLayout<Config>;
    using Schedule = typename Config::template Schedule<Config>;
    constexpr u32 SCHEDULER = EPILOGUE_WARPS, OPERAND_LOADER = SCHEDULER + 1, SCALE_LOADER = SCHEDULER + 2,
                  MMA_WARP = SCHEDULER + 3;
    constexpr bool HAS_SCALES = Layout::SCALE_BYTES > 0;

    u32 shared = dynamic_shared_base(), warp = warp_index();
    TileQueue tiles(shared + Layout::TILE_QUEUE);
    OperandStages<Config> stages(shared);
    TileSums<Config> sums(shared + Layout::ACCUMULATOR_BARRIERS, 0);
    Barrier ended{shared + Layout::END_BARRIER};

    if (warp == SCHEDULER && elect_one()) {
        tiles.init(EPILOGUE_WARPS + 2 + HAS_SCALES);
        sums.init(EPILOGUE_WARPS);
        ended.init(1);
        if constexpr (Config::k_splits > 1) {
            UNROLL for (u32 i = 0; i < EPILOGUE_WARPS; ++i)
                Barrier{shared + Layout::EPILOGUE_BARRIERS + i * Barrier::BYTES}.init(1);
        }
        publish_barriers();
    } else if (warp == SCALE_LOADER && elect_one()) {
        stages.init();
        publish_barriers();
    } else if (warp == OPERAND_LOADER && parameters.extents.k_stages > 0 && elect_one()) {
        prefetch_map(&parameters.a_map);
        prefetch_map(&parameters.b_map);
        if constexpr (Config::chunk_row_bytes > 0) prefetch_map(&parameters.out_map);
    }
    __syncwarp();
    sums.first_column =
        share_tmem<Layout::BLOCKS>(warp == MMA_WARP, shared + Layout::TMEM_ADDRESS, Config::tmem_columns);
    if constexpr (Config::cluster_size > 1) cluster_sync();

    if (warp < EPILOGUE_WARPS) {
        if constexpr (Config::consumer_registers > 0) raise_register_limit<Config::consumer_registers>();
        finish_tiles<Config>(parameters, tiles, stages, sums, warp);
        return;
    }
    if constexpr (Config::consumer_registers > 0) lower_register_limit<Config::producer_registers>();
    if (warp == SCHEDULER) {
        Schedule::for_each_tile(parameters, [&](const Tile& tile) { tiles.push(tile); });
        tiles.close();
        Schedule::fill_padding(parameters);
    } else if (warp == OPERAND_LOADER) {
        load_operands<Config>(parameters, tiles, stages);
    } else if (warp == SCALE_LOADER) {
        if constexpr (HAS_SCALES) fetch_scales<Config>(parameters, tiles, stages);
    } else {
        drive_tensor_cores<Config>(tiles, stages, sums, ended);
        free_tmem<Layout::BLOCKS>(sums.first_column, Config::tmem_columns);
    }
}
