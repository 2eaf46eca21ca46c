// The portable GEMM: persistent blocks in which every warp runs the schedule, loads and multiplies. It is not
// warp-specialised: before Hopper all warps have equally many registers, which a producer would waste.
#pragma once
#include "ptx/dependent_launch.cuh"
#include "gemm/sm80/store.cuh"

template <class Schedule> DEVICE MapPair maps_of(const Parameters& parameters, const Tile& tile) {
    if constexpr (requires { Schedule::group_of(parameters, tile); }) {
        const auto& group = Schedule::group_of(parameters, tile);
        return {&group.a_map, &group.b_map};
    } else {
        return {&parameters.a_map, &parameters.b_map};
    }
}

// A walk over groups of rows holds registers that large tiles cannot spare. They last long enough
// to start it anew for each.
template <class Config, class Schedule> DEVICE void for_each_tile(const Parameters& parameters, auto visit) {
    if constexpr (Schedule::HAS_RAGGED_ROWS && Config::warp_rows * Config::warp_cols >= 64 * 32) {
        NO_UNROLL for (u32 index = blockIdx.x;; index += gridDim.x) {
            Tile found{.k_count = parameters.extents.k_stages};
            u32 passed = 0;
            Schedule::for_each_batch(parameters, [&](u32 total, auto tile_at) {
                if (index - passed < total) found = tile_at(index - passed);
                passed += total;
            });
            if (index >= uniform(passed)) break;
            visit(Tile{uniform(found.row), uniform(found.col), uniform(found.rows), uniform(found.cols),
                       uniform(found.a_batch), uniform(found.b_batch), uniform(found.out_batch), 0, found.k_count});
        }
    } else {
        Schedule::for_each_tile(parameters, visit);
    }
}

template <class Config> DEVICE void gemm(const Parameters& parameters) {
    using Schedule = typename Config::template Schedule<Config>;
    u32 shared = dynamic_shared_base(), warp = warp_index();
    wait_for_previous_kernel();
    allow_next_kernel();
    for_each_tile<Config, Schedule>(parameters, [&](const Tile& tile) {
        WarpTile<Config> total(warp);
        if (tile.k_count > 0) {
            StageLoader<Config> loader(parameters, maps_of<Schedule>(parameters, tile), tile);
            if (total.is_live(tile))
                mainloop(typename Config::template Sum<Config>(total, tile), loader, shared, tile.k_count);
            else mainloop(NoSum{}, loader, shared, tile.k_count);
        }
        store_tile(parameters, tile, total);
    });
    if (warp == Config::threads / WARP_SIZE - 1) Schedule::fill_padding(parameters);
}
