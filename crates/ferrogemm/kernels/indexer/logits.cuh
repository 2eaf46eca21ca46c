// The indexer's logits (MQA logits): persistent and warp-specialised.
#pragma once
#include "indexer/early_prefetch.cuh"
#include "indexer/plain_loaders.cuh"
#include "indexer/sm100.cuh"

// Writes -inf outside each row's range. All blocks' spare warps take pieces of rows in turn.
template <class Config> DEVICE void fill_outside(const Parameters& parameters, u32 filler, u32 fillers) {
    constexpr i32 PIECE = 4096;
    using Output = typename Config::Output;
    u32 pieces = ceil_div(parameters.cols, PIECE), row = filler / pieces, piece = filler % pieces;
    NO_UNROLL for (; row < parameters.rows; piece += fillers, row += piece / pieces, piece %= pieces) {
        Range range = range_of_row<Config::is_paged>(parameters, row);
        i32 start = parameters.is_relative ? 0 : range.start, first = piece * PIECE,
            end = smaller(first + PIECE, parameters.cols);
        auto fill = [&](i32 from, i32 to) {
            _Pragma("unroll 4") for (i32 col = from + lane_index(); col < to; col += WARP_SIZE)
                element<Output>(parameters.out, 0, row, col) = round_to<Output>(__uint_as_float(0xff800000));
        };
        fill(first, smaller(start, end));
        fill(larger(first, start + range.length), end);
    }
}

template <class Config> DEVICE void indexer_logits(const Parameters& parameters) {
    // The consumer warpgroups come first, then the producer, then the warps that fill. On Blackwell the MMA
    // warp is last.
    constexpr bool HAS_MMA_WARP = Config::tmem_columns > 0;
    constexpr u32 LOADER = SharedLayout<Config>::CONSUMER_WARPS,
                  FILLERS = Config::threads / WARP_SIZE - LOADER - 1 - HAS_MMA_WARP;
    constexpr u32 MMA_WARP = LOADER + 1 + FILLERS;

    u32 shared = dynamic_shared_base(), warp = warp_index();
    QuerySlots<Config> slots(shared);
    KeyStages<Config> stages(shared);
    u64* costs = static_cast<u64*>(__cvta_shared_to_generic(shared + SharedLayout<Config>::COSTS));

    if (warp == 0 && elect_one()) {
        stages.init(Config::template Loader<Config>::ARRIVALS);
        publish_barriers();
    } else if (warp == LOADER && elect_one()) {
        if constexpr (!Config::is_portable) {
            if (parameters.tiles > 0) prefetch_map(&parameters.query_map);
            if (parameters.tiles > 0 && Config::box_keys > 0) prefetch_map(&parameters.key_map);
        }
        slots.init();
        publish_barriers();
    } else if (warp == LOADER + 1) {
        // The first read of each line of the parameters is slow, and here it costs nothing.
        const u32* words = reinterpret_cast<const u32*>(&parameters);
        u32 mixed = 0;
        UNROLL for (u32 byte = 2 * sizeof(TensorMap); byte < sizeof(Parameters); byte += 64)
            mixed ^= words[byte / 4];
        costs[0] = mixed;
    }
    u32 first_column = 0;
    if constexpr (HAS_MMA_WARP) first_column = TmemScores<Config>::set_up(shared, warp == MMA_WARP);
    else __syncthreads();
    if constexpr (Config::splits_keys && Config::box_keys > 0 && !Config::is_portable)
        if (warp == LOADER + 1) prefetch_first_keys<Config>(parameters);
    wait_for_previous_kernel();
    if (warp <= LOADER) Schedule<Config>::survey(parameters, costs, warp);

    if (HAS_MMA_WARP && warp == MMA_WARP) {
        if constexpr (HAS_MMA_WARP) issue_products(slots, stages, first_column);
    } else if (warp >= LOADER) {
        if constexpr (Config::consumer_registers > 0) lower_register_limit<Config::producer_registers>();
        if (warp == LOADER) load_tiles(parameters, costs, slots, stages);
        else if (parameters.fills)
            fill_outside<Config>(parameters, (warp - LOADER - 1) * gridDim.x + blockIdx.x, FILLERS * gridDim.x);
    } else {
        if constexpr (Config::consumer_registers > 0) raise_register_limit<Config::consumer_registers>();
        u32 warpgroup = warp / WARPGROUP_WARPS;
        if constexpr (HAS_MMA_WARP)
            score_tiles(parameters, slots, stages, warpgroup, TmemScores<Config>(shared, first_column, warpgroup));
        else score_tiles(parameters, slots, stages, warpgroup, Absent{});
    }
}
