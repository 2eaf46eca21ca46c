// The schedule of an M-grouped GEMM: groups of rows that each have their own weights. Their sizes are read on
// the device, and only live rows get tiles. In a swapped kernel the caller's rows are the tile's columns.
#pragma once
#include "ptx/dependent_launch.cuh"
#include "gemm/schedule/segments.cuh"
#include "common/tile.cuh"

template <class Config> struct RowGroupSchedule {
    static constexpr bool HAS_RAGGED_ROWS = true;

    static DEVICE Tile region(const Extents& all, i32 group, i32 matrix, i32 start, i32 len) {
        if constexpr (Config::is_swapped) return {0, start, all.rows, len, group, matrix, matrix, 0, all.k_stages};
        else return {start, 0, len, all.cols, matrix, group, matrix, 0, all.k_stages};
    }

    // Calls `visit` for each 32 segments, with the number of their tiles and a way to get any one.
    static DEVICE void for_each_batch(const Parameters& parameters, auto visit) {
        const Extents& all = parameters.extents;
        for_each_segment(parameters.groups, [&](const Segment& mine) {
            i32 len = mine.end - mine.start;
            u32 tiles = Config::is_swapped ? ClusterTile<Config>::count(all.rows, len)
                                           : ClusterTile<Config>::count(len, all.cols);
            u32 tiles_through_mine = running_sum(tiles);
            visit(from_last_lane(tiles_through_mine), [&](u32 index) {
                u32 owner = __popc(__ballot_sync(ALL_LANES, tiles_through_mine <= index));
                Tile whole = region(all, from_lane(mine.group, owner), from_lane(mine.matrix, owner),
                                    from_lane(mine.start, owner), from_lane(len, owner));
                whole.spans_group = Config::is_swapped ? whole.cols <= ClusterTile<Config>::COLS
                                                       : whole.rows <= ClusterTile<Config>::ROWS;
                return ClusterTile<Config>::within(
                    whole, index - from_lane(tiles_through_mine - tiles, owner), all.band_height);
            });
        });
    }

    static DEVICE void for_each_tile(const Parameters& parameters, auto emit) {
        if (!parameters.groups.is_settled) wait_for_previous_kernel();
        // Counts from the first tile of the 32 segments in hand.
        u32 index = ClusterTile<Config>::first();
        for_each_batch(parameters, [&](u32 total, auto tile_at) {
            NO_UNROLL for (; index < total; index += ClusterTile<Config>::step())
                emit(tile_at(index));
            index -= total;
        });
    }

    // Run by a warp that is otherwise idle. Each block takes every so-many-th row of padding.
    static DEVICE void fill_padding(const Parameters& parameters) {
        if (parameters.groups.zeros_alignment == 1) return;
        wait_for_previous_kernel();
        for_each_segment(parameters.groups, [&](const Segment& mine) {
            i32 first = mine.end + (blockIdx.x + gridDim.x - u32(mine.end) % gridDim.x) % gridDim.x;
            NO_UNROLL for (u32 owners = __ballot_sync(ALL_LANES, first < mine.zeros_end); owners != 0;
                           owners &= owners - 1) {
                u32 owner = __ffs(owners) - 1;
                i32 matrix = from_lane(mine.matrix, owner), end = from_lane(mine.zeros_end, owner);
                NO_UNROLL for (i32 row = from_lane(first, owner); row < end; row += gridDim.x)
                    zero_row(parameters, matrix, row);
            }
        });
    }

    static DEVICE void zero_row(const Parameters& parameters, i32 matrix, i32 row) {
        using Output = typename Config::Output;
        const Strided& out = parameters.out;
        u64 address = Config::is_swapped ? byte_address(out, matrix, 0, row) : byte_address(out, matrix, row, 0);
        u64 step = Config::is_swapped ? out.row_bytes : out.col_bytes;
        u32 len = Config::is_swapped ? parameters.extents.rows : parameters.extents.cols;
        constexpr u32 PER_VECTOR = sizeof(int4) / sizeof(Output);
        u32 vectors = step == sizeof(Output) && address % sizeof(int4) == 0 ? len / PER_VECTOR : 0;
        NO_UNROLL for (u32 i = lane_index(); i < vectors; i += WARP_SIZE)
            global_pointer<int4>(address)[i] = {};
        NO_UNROLL for (u32 i = vectors * PER_VECTOR + lane_index(); i < len; i += WARP_SIZE)
            *global_pointer<Output>(address + i * step) = {};
    }
};
