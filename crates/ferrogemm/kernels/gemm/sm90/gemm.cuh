// The Hopper GEMM: persistent and warp-specialised. Producer warps fill the stages, and consumer warpgroups
// multiply and store. `Config` names the schedule that yields tiles, the way to sum along K, and the
// epilogue.
#pragma once
#include "gemm/sm90/early_prefetch.cuh"
#include "gemm/sm90/fp4_restater.cuh"
#include "gemm/sm90/loaders.cuh"
#include "gemm/sm90/mainloop.cuh"
#include "gemm/sm90/scheduler.cuh"
#include "gemm/sm90/token_gather.cuh"
#include "gemm/sm90/token_quantizer.cuh"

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
    if (parameters.early_prefetch.stages > 0 && tiles.wait())
        prefetch_weights<Config>(parameters.early_prefetch, tiles.front());
    wait_for_previous_kernel();
    for (; tiles.wait(); tiles.pop()) {
        Fragment<Config> total{warp};
        // Without this, each branch of the mainloop clears the registers again.
        UNROLL for (auto& slab : total.values)
            pin(slab);
        Tile tile = tiles.front();
        if constexpr (Config::has_4_bit_rows) {
            Config::template Sum<Config>::run(parameters, total, stages, tile);
        } else {
            // A block that hurried through a short tile would fall out of step with those that read
            // the same weights, and from then on fetch them from memory a second time. Tickets keep them in step.
            const bool keeps_pace = !Config::draws_tickets && tile.is_below_another && tile.rows > 0 && tile.cols > 0;
            mainloop<Config>(total, stages, keeps_pace ? Config::row_steps : total.live_slabs(tile), tile.k_count);
        }
        // Such a block has exactly one tile.
        if constexpr (Config::k_splits > 1) meet_for_split_k<Config>();
        // Each part of K has its own units for restated weights.
        constexpr bool SCALES_PARTS = SharedLayout<Config>::RESTATES_COLS,
                       SCALES_WHOLE = SharedLayout<Config>::HAS_TILE_SCALES && !SCALES_PARTS;
        if constexpr (SCALES_PARTS) tile_scales.apply(total);
        if constexpr (Config::splits_tail) {
            if (!join_tail(parameters, tiles.front(), total)) {
                if constexpr (SCALES_WHOLE) tile_scales.skip();
                continue;
            }
        }
        if constexpr (SCALES_WHOLE) tile_scales.apply(total);
        epilogue.store(parameters, tiles.front(), total);
    }
    epilogue.finish();
}

template <class Config> DEVICE void prefetch_maps(const Parameters& parameters) {
    if constexpr (!Config::gathers_tokens) prefetch_map(&parameters.a_map);
    if constexpr (Config::quantizer_warps == 0) prefetch_map(&parameters.b_map);
    if (parameters.a.edge_lines > 0) prefetch_map(&parameters.a_edge_map);
    if (parameters.b.edge_lines > 0) prefetch_map(&parameters.b_edge_map);
    if constexpr (Config::chunk_row_bytes > 0) prefetch_map(&parameters.out_map);
}

template <class Config> DEVICE void init_tile_barriers(const TileQueue& tiles, const Stages<Config>& stages) {
    constexpr u32 CONSUMER_WARPS = SharedLayout<Config>::CONSUMER_WARPS;
    tiles.init(CONSUMER_WARPS + 1 + Config::loads_scales + Config::gathers_tokens + Config::quantizer_warps
               + Config::restating_warps);
    if constexpr (Config::draws_tickets) {
        stages.tile_wanted().init(1);
        stages.ticket_passed().init(1);
    }
    if constexpr (SharedLayout<Config>::HAS_TILE_SCALES) TileScales<Config>(stages.shared()).init();
    if constexpr (Config::k_splits > 1) {
        UNROLL for (u32 consumer = 0; consumer < CONSUMER_WARPS; ++consumer)
            epilogue_barrier<Config>(stages.shared(), consumer).init(1);
    }
}

template <class Config> DEVICE void gemm(const Parameters& parameters) {
    // The consumer warpgroups come first, then one with the scheduler and the producers, then any that quantize
    // tokens or restate weights.
    constexpr u32 CONSUMER_WARPS = SharedLayout<Config>::CONSUMER_WARPS;
    constexpr u32 SCHEDULER = CONSUMER_WARPS, OPERAND_LOADER = SCHEDULER + 1, SCALE_LOADER = SCHEDULER + 2,
                  HELPER = SCHEDULER + 3;

    u32 shared = dynamic_shared_base(), warp = warp_index();
    TileQueue tiles(shared + SharedLayout<Config>::TILE_QUEUE);
    Stages<Config> stages(shared);

    if (warp >= CONSUMER_WARPS) {
        if constexpr (Config::consumer_registers > 0) lower_register_limit<Config::producer_registers>();
        if (warp == SCHEDULER) return schedule_tiles<Config>(parameters, tiles, shared);
        if (warp == OPERAND_LOADER && parameters.extents.k_stages > 0 && elect_one()) {
            prefetch_maps<Config>(parameters);
        } else if (warp == SCALE_LOADER && elect_one()) {
            stages.init();
            publish_barriers();
        } else if (warp == HELPER && elect_one()) {
            init_tile_barriers(tiles, stages);
            publish_barriers();
        }
        start_together<Config>();

        if (warp == OPERAND_LOADER) {
            load_operands<Config>(parameters, tiles, stages);
        } else if (warp == SCALE_LOADER) {
            if constexpr (Config::gathers_tokens) gather_tokens<Config>(parameters, tiles, stages);
            else if constexpr (Config::loads_scales) load_scales<Config>(parameters, tiles, stages);
        } else if (warp == HELPER) {
            if constexpr (Config::gathers_tokens) relay_gathered<Config>(tiles, stages);
            else if constexpr (!Config::feeds_tokens) Config::template Schedule<Config>::fill_padding(parameters);
        } else if constexpr (Config::quantizer_warps > 0) {
            TokenQuantizer<Config>::run(parameters, tiles, stages, warp - HELPER - 1);
        } else if constexpr (Config::restating_warps > 0) {
            Fp4Restater<Config>::run(tiles, stages, warp - HELPER - 1);
        }
        meet_for_split_k<Config>();
    } else {
        if constexpr (Config::consumer_registers > 0) raise_register_limit<Config::consumer_registers>();
        start_together<Config>();
        multiply_tiles<Config>(parameters, tiles, stages, warp);
    }
}
