// The indexer's tile scheduler gives every block an equal, consecutive share of the work. Each block works it
// out for itself, which takes no longer than reading a schedule that another kernel made.
#pragma once
#include "common/warp_scan.cuh"
#include "indexer/keys.cuh"
#include "ptx/barrier.cuh"
#include "ptx/wgmma.cuh"

// Neighbouring rows of one sequence, and the stages of keys that they are scored against.
struct Tile {
    u32 sequence, step, rows;
    i32 first_key, end_key;
};

template <class Config> DEVICE u32 stages_of(const Tile& tile) {
    return ceil_div(u32(tile.end_key - tile.first_key), Config::stage_keys);
}

template <class Config, class Volatility = Settled> DEVICE Tile tile_at(const Parameters& parameters, u32 index) {
    if (index >= parameters.tiles) return {};
    Tile tile{0, index * Config::tile_rows};
    if constexpr (Config::splits_keys || Config::has_ids) tile = {index, 0};
    else if constexpr (Config::is_paged)
        tile = {index / parameters.tiles_per_sequence, index % parameters.tiles_per_sequence * Config::tile_rows};
    tile.rows = smaller(Config::tile_rows, parameters.ranges.steps - tile.step);
    if constexpr (Config::has_ids) {
        // Every row is a sequence. One that continues its neighbour's run joins that tile.
        auto id = [&](u32 row) { return element<i32>(parameters.ids, 0, 0, row); };
        if (index % Config::tile_rows != 0 && id(index - 1) == id(index)) return {};
        u32 most = smaller(Config::tile_rows - index % Config::tile_rows, parameters.tiles - index);
        while (tile.rows < most && id(index + tile.rows) == id(index)) ++tile.rows;
    }
    i32 first = 0x7fffffff;
    UNROLL for (u32 row = 0; row < Config::tile_rows; ++row) {
        Range range =
            range_of<Config::is_paged, Volatility>(parameters, tile.sequence, tile.step + smaller(row, tile.rows - 1));
        if (range.length > 0) {
            first = smaller(first, range.start);
            tile.end_key = larger(tile.end_key, range.start + range.length);
        }
    }
    // A warp's 16 results then fill whole sectors.
    tile.first_key = smaller(first, tile.end_key) & ~15;
    return tile;
}

// Loading a tile's queries counts as one more stage.
template <class Config> DEVICE u32 cost_of(const Tile& tile) {
    return tile.end_key > 0 ? stages_of<Config>(tile) + 1 : 0;
}

template <class Config> struct Schedule {
    // The consumers and the loader, which make the survey.
    static constexpr u32 WARPS = Config::warpgroups * WARPGROUP_WARPS + 1;
    u32 first_tile = 0;
    u64 cost_before = 0, begin = 0, end = 0;

    DEVICE void take_share(const Parameters& parameters, u64 total) {
        begin = __umul64hi(total, blockIdx.x * parameters.block_fraction);
        end = blockIdx.x + 1 == gridDim.x ? total : __umul64hi(total, (blockIdx.x + 1) * parameters.block_fraction);
    }

    // One warp sees so few tiles all at once, and needs no survey.
    static DEVICE bool is_short(const Parameters& parameters) { return parameters.tiles <= WARP_SIZE; }
    static DEVICE u32 tiles_per_warp(const Parameters& parameters) {
        return round_up(ceil_div(parameters.tiles, WARPS), WARP_SIZE);
    }

    // Each of those warps leaves the cost of a run of tiles in `costs`.
    static DEVICE void survey(const Parameters& parameters, u64* costs, u32 warp) {
        if (is_short(parameters)) return;
        u32 share = tiles_per_warp(parameters), last = smaller((warp + 1) * share, parameters.tiles);
        u64 cost = 0;
        NO_UNROLL for (u32 first = warp * share; first < last; first += WARP_SIZE)
            cost += __reduce_add_sync(ALL_LANES, cost_of<Config>(tile_at<Config>(parameters, first + lane_index())));
        if (lane_index() == 0) costs[warp] = cost;
        sync_warps<WARPS>();
    }

    DEVICE Schedule(const Parameters& parameters, const u64* costs) {
        if (is_short(parameters)) return;
        u64 cost = lane_index() < WARPS ? costs[lane_index()] : 0, through = running_sum(cost);
        take_share(parameters, from_last_lane(through));
        u32 passed = __popc(__ballot_sync(ALL_LANES, through <= begin && lane_index() < WARPS));
        first_tile = passed * tiles_per_warp(parameters);
        cost_before = from_lane(through - cost, passed);
    }

    // For one warp by itself, before the previous kernel has finished.
    DEVICE explicit Schedule(const Parameters& parameters) {
        if (is_short(parameters)) return;
        u64 cost = 0;
        _Pragma("unroll 4") for (u32 first = 0; first < parameters.tiles; first += WARP_SIZE) cost +=
            __reduce_add_sync(ALL_LANES, cost_of<Config>(tile_at<Config, Early>(parameters, first + lane_index())));
        take_share(parameters, cost);
    }

    // Called by one warp, which visits the block's part of each tile.
    template <class Volatility = Settled> DEVICE void for_each_tile(const Parameters& parameters, auto visit) {
        NO_UNROLL do {
            Tile tile = tile_at<Config, Volatility>(parameters, first_tile + lane_index());
            u32 cost = cost_of<Config>(tile), through = running_sum(cost), total = from_last_lane(through);
            if (is_short(parameters)) take_share(parameters, total);
            auto stages_before = [&](u64 mark) {
                i32 within = clamp<i64>(mark - cost_before, 0, total);
                return clamp(within - i32(through - cost) - 1, 0, i32(stages_of<Config>(tile)));
            };
            i32 first_stage = stages_before(begin), end_stage = stages_before(end);
            tile.end_key = smaller(tile.end_key, tile.first_key + end_stage * i32(Config::stage_keys));
            tile.first_key += first_stage * Config::stage_keys;
            NO_UNROLL for (u32 left = __ballot_sync(ALL_LANES, first_stage < end_stage); left != 0; left &= left - 1) {
                u32 lane = __ffs(left) - 1;
                visit(Tile{from_lane(tile.sequence, lane), from_lane(tile.step, lane), from_lane(tile.rows, lane),
                           from_lane(tile.first_key, lane), from_lane(tile.end_key, lane)});
            }
            cost_before += total;
            first_tile += WARP_SIZE;
        } while (cost_before < end && first_tile < parameters.tiles);
    }
};
