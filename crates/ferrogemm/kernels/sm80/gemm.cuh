// The portable GEMM: persistent blocks in which every warp runs the schedule, loads and multiplies.
// Before Hopper all warps have equally many registers, so a warp that only loads would waste them.
#pragma once
#include "ptx/dependent_launch.cuh"
#include "sm80/store.cuh"

template <class Schedule> DEVICE MapPair maps_of(const Parameters& parameters, const Tile& tile) {
    if constexpr (requires { Schedule::group_of(parameters, tile); }) {
        const auto& group = Schedule::group_of(parameters, tile);
        return {&group.a_map, &group.b_map};
    } else {
        return {&parameters.a_map, &parameters.b_map};
    }
}

template <class K> DEVICE void gemm(const Parameters& parameters) {
    using Schedule = typename K::template Schedule<K>;
    u32 shared = dynamic_shared_base(), warp = warp_index();
    wait_for_previous_kernel();
    allow_next_kernel();
    Schedule::for_each_tile(parameters, [&](const Tile& tile) {
        WarpTile<K> total(warp);
        if (tile.k_count > 0) {
            StageLoader<K> loader(parameters, maps_of<Schedule>(parameters, tile), tile);
            if (total.is_live(tile)) sum_products(typename K::template Sum<K>(total), loader, shared, tile.k_count);
            else sum_products(NoSum{}, loader, shared, tile.k_count);
        }
        store_tile(parameters, tile, total);
    });
    if (warp == K::threads / WARP_SIZE - 1) Schedule::fill_padding(parameters);
}
