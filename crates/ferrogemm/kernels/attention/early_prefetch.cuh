// How a kernel that gathers starts. While the previous kernel ends, the block guesses its schedule and asks L2 for
// its first keys. It reads lengths and pages by volatile loads and clamps them, and checks the guess afterwards.
#pragma once
#include "attention/gather.cuh"
#include "attention/schedule.cuh"

template <class Config> DEVICE void prefetch_key_maps(const Parameters& parameters) {
    if constexpr (!Config::is_portable) {
        if (parameters.work.box_rows > 0 && threadIdx.x == Config::threads - 1) {
            prefetch_map(&parameters.key_map);
            prefetch_map(&parameters.value_map);
        }
        __syncwarp();
    }
}

template <class Config> DEVICE void prefetch_first_keys(const Parameters& parameters, Schedule<Config> schedule) {
    using Finder = KeyFinder<Config>;
    using Rows = Gatherer<Config, 128>;
    constexpr u32 VALUE_BYTES = Config::format == PLAIN ? 2 : 1, LINE = 128;
    const Work& work = parameters.work;
    QueryTile tile = schedule.template next_split<Early>(work, false);
    i32 end = tile.rows > 0 ? smaller<i32>(tile.key_end, tile.key_begin + work.split.early_keys) : 0;
    NO_UNROLL for (i32 key = tile.key_begin + threadIdx.x; key < end; key += Config::threads) {
        KeyPlace place = Finder::place(work, tile, key, Finder::template look_up<Early>(work, tile, key));
        auto prefetch = [&]<u32 COLS>(const HeadsView& view) {
            u64 address = Rows::source(parameters, view, Rows::key_head(work, tile), place).address();
            UNROLL for (u32 offset = 0; offset < COLS * VALUE_BYTES; offset += LINE)
                prefetch_to_l2(address + offset);
        };
        if (place.is_live) {
            prefetch.template operator()<Rows::KEY_COLS>(parameters.key);
            if constexpr (Config::is_latent) prefetch.template operator()<ROPE_SIZE>(parameters.key_rope);
            else prefetch.template operator()<Config::value_size>(parameters.value);
        }
    }
    __syncwarp();
}

template <u32 WARPS> DEVICE bool any_in_block(bool condition, u32 scratch) {
    u32 in_warp = __any_sync(ALL_LANES, condition);
    if (lane_index() == 0) store_shared(scratch + threadIdx.x / WARP_SIZE * sizeof(u32), in_warp);
    __syncthreads();
    return __any_sync(ALL_LANES, load_shared_u16(scratch + lane_index() % WARPS * sizeof(u32)) != 0);
}

// The whole block calls this.
template <class Config> DEVICE Schedule<Config> begin_gathering(const Parameters& parameters, u32 scratch) {
    prefetch_key_maps<Config>(parameters);
    using Own = Schedule<Config>;
    const Work& work = parameters.work;
    if (work.split.teams.value == 0) {
        wait_for_previous_kernel();
        allow_next_kernel();
        return {};
    }
    auto guessed = Own::template tally<Early>(work);
    Own schedule = Own::of(work, guessed, scratch);
    if (work.split.early_keys > 0) prefetch_first_keys(parameters, schedule);
    wait_for_previous_kernel();
    allow_next_kernel();
    auto found = Own::template tally<Settled>(work);
    if (any_in_block<Own::WARPS>(found.differs_from(guessed), scratch)) {
        __syncthreads();
        schedule = Own::of(work, found, scratch);
    }
    return schedule;
}
