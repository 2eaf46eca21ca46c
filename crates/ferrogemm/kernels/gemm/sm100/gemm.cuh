// The Blackwell GEMM: persistent blocks whose warps each have one role. `K` names the schedule
// that yields tiles, the way to sum along K, and the epilogue.
#pragma once
#include "gemm/sm100/products.cuh"
#include "gemm/sm100/scales.cuh"
#include "gemm/sm100/sums.cuh"

template <class K> DEVICE void finish_tiles(const Parameters& parameters, TileQueue tiles, OperandStages<K> stages, TileSums<K> sums, u32 warp) {
    using Layout = BlockLayout<K>;
    u32 shared = stages.shared();
    typename K::template Epilogue<K> epilogue(shared + Layout::EPILOGUE + warp * K::epilogue_bytes_per_warp,
                                              Barrier{shared + Layout::EPILOGUE_BARRIERS + warp * Barrier::BYTES});
    wait_for_previous_kernel();
    for (; tiles.wait(); tiles.pop()) {
        // A warp reaches only its quarter of the lanes, which it shares with one of the other warpgroup.
        Fragment<K> total{warp % WARPGROUP_WARPS * 2 + warp / WARPGROUP_WARPS};
        K::template Sum<K>::run(total, tiles.front(), stages, sums);
        epilogue.store(parameters, tiles.front(), total);
    }
    epilogue.finish();
}

template <class K> DEVICE void gemm(const Parameters& parameters) {
    using Layout = BlockLayout<K>;
    using Schedule = typename K::template Schedule<K>;
    constexpr u32 SCHEDULER = RESULT_WARPS, OPERAND_LOADER = SCHEDULER + 1, SCALE_LOADER = SCHEDULER + 2, ISSUER = SCHEDULER + 3;
    constexpr bool HAS_SCALES = Layout::SCALE_BYTES > 0;

    u32 shared = dynamic_shared_base(), warp = warp_index();
    TileQueue tiles(shared + Layout::TILE_QUEUE);
    OperandStages<K> stages(shared);
    TileSums<K> sums(shared + Layout::ACCUMULATOR_BARRIERS, 0);
    Barrier ended{shared + Layout::END_BARRIER};

    if (warp == SCHEDULER && elect_one()) {
        tiles.init(RESULT_WARPS + 2 + HAS_SCALES);
        sums.init(RESULT_WARPS);
        ended.init(1);
        if constexpr (K::k_splits > 1)
            UNROLL for (u32 i = 0; i < RESULT_WARPS; ++i) Barrier{shared + Layout::EPILOGUE_BARRIERS + i * Barrier::BYTES}.init(1);
        publish_barriers();
    } else if (warp == SCALE_LOADER && elect_one()) {
        stages.init();
        publish_barriers();
    } else if (warp == OPERAND_LOADER && parameters.extents.k_stages > 0 && elect_one()) {
        prefetch_map(&parameters.a_map);
        prefetch_map(&parameters.b_map);
        if constexpr (K::chunk_row_bytes > 0) prefetch_map(&parameters.out_map);
    }
    __syncwarp();
    sums.first_column = share_tensor_memory<Layout::BLOCKS>(warp == ISSUER, shared + Layout::TENSOR_ADDRESS, K::tensor_columns);
    if constexpr (K::cluster_size > 1) cluster_sync();

    if (warp < RESULT_WARPS) {
        if constexpr (K::consumer_registers > 0) raise_register_limit<K::consumer_registers>();
        finish_tiles<K>(parameters, tiles, stages, sums, warp);
        return;
    }
    if constexpr (K::consumer_registers > 0) lower_register_limit<K::producer_registers>();
    if (warp == SCHEDULER) {
        Schedule::for_each_tile(parameters, [&](const Tile& tile) { tiles.push(tile); });
        tiles.close();
        Schedule::fill_padding(parameters);
    } else if (warp == OPERAND_LOADER) {
        load_operands<K>(parameters, tiles, stages);
    } else if (warp == SCALE_LOADER) {
        if constexpr (HAS_SCALES) fetch_scales<K>(parameters, tiles, stages);
    } else {
        drive_tensor_cores<K>(tiles, stages, sums, ended);
        free_tensor_memory<Layout::BLOCKS>(sums.first_column, K::tensor_columns);
    }
}
