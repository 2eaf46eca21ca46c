// The schedule of an M-grouped GEMM: groups of rows that each have their own weights. Their sizes are read on
// the device, and only live rows get tiles. In a swapped kernel the caller's rows are the tile's columns.
#pragma once
#include "ptx/dependent_launch.cuh"
#include "gemm/schedule/dealing.cuh"
#include "gemm/schedule/segments.cuh"
#include "common/tile.cuh"

// Whether the kernel finds the runs of labels itself. NVRTC 12.3 cannot evaluate this as a nested requirement.
template <class Config> constexpr bool READS_LABELS = false;
template <class Config>
    requires requires { typename Config::Label; }
constexpr bool READS_LABELS<Config> = is_present<typename Config::Label>;

template <class Config> struct RowGroupSchedule {
    static constexpr bool HAS_RAGGED_ROWS = true;
    // Only Hopper's kernel has a warp with time for that.
    static constexpr bool IS_BALANCED = requires { Config::balances_groups; };
    // Beyond this, a group keeps the tensor cores busy for longer than its weights take to arrive.
    static constexpr i32 HEAVY_ROWS = 256;

    static DEVICE void for_each_segment(const RowGroupsView& groups, auto visit) {
        if constexpr (READS_LABELS<Config>) for_each_labelled_segment<typename Config::Label>(groups, visit);
        else for_each_listed_segment(groups, visit);
    }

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
            const Dealing<IS_BALANCED> dealing(tiles, len > HEAVY_ROWS);
            visit(dealing.total(), [&](u32 index) {
                const u32 owner = dealing.find(index);
                Tile whole = region(all, from_lane(mine.group, owner), from_lane(mine.matrix, owner),
                                    from_lane(mine.start, owner), from_lane(len, owner));
                whole.spans_group = Config::is_swapped ? whole.cols <= ClusterTile<Config>::COLS
                                                       : whole.rows <= ClusterTile<Config>::ROWS;
                Tile tile = ClusterTile<Config>::within(whole, index, all.band_height);
                if constexpr (IS_BALANCED) even_out(tile, whole);
                return tile;
            });
        });
    }

    template <class Turns = RoundRobin<Config>>
    static DEVICE void for_each_tile(const Parameters& parameters, auto emit, Turns&& turns = {}) {
        if (!parameters.groups.is_settled) wait_for_previous_kernel();
        if constexpr (NEEDS_COUNT<Turns>) {
            u32 count = 0;
            for_each_batch(parameters, [&](u32 total, auto) { count += total; });
            turns.set_count(count);
        }
        u32 passed = 0;
        for_each_batch(parameters, [&](u32 total, auto tile_at) {
            NO_UNROLL for (; turns.tile - passed < total; turns.advance())
                emit(tile_at(turns.tile - passed));
            passed += total;
        });
        turns.finish(passed);
    }

    // Shares a group's slabs, or steps of width, evenly among its tiles, so that those which read the same weights keep
    // in step.
    static DEVICE void even_out(Tile& tile, const Tile& group) {
        constexpr u32 SLAB_ROWS = 64;
        using Cluster = ClusterTile<Config>;
        if constexpr (!Config::is_swapped) {
            share<SLAB_ROWS, Config::tile_rows, Cluster::ROWS>(tile.row, tile.rows, group.row, group.rows);
        } else if constexpr (Config::has_4_bit_rows) {
            // Columns that take one scale must stay within its block.
            constexpr u32 SPAN = Config::b_scales_stages || Config::b_scales_tile ? Config::b_scale_span : 1;
            share<larger(Config::width_step, SPAN), Config::tile_cols, Cluster::COLS>(
                tile.col, tile.cols, group.col, group.cols);
        }
    }

    template <u32 STEP, u32 OF_TILE, u32 OF_CLUSTER>
    static DEVICE void share(i32& first, i32& count, i32 start, i32 len) {
        const u32 tiles = ceil_div<u32>(len, OF_CLUSTER) * (OF_CLUSTER / OF_TILE);
        const EvenShare steps(ceil_div<u32>(len, STEP), u32(first - start) / OF_TILE, tiles);
        first = start + steps.first * STEP;
        count = smaller<u32>(larger<i32>(start + len - first, 0), steps.count * STEP);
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
                const u32 cols = Config::is_swapped ? parameters.extents.rows : parameters.extents.cols;
                write_zeros(parameters, from_lane(mine.matrix, owner), from_lane(first, owner),
                            from_lane(mine.zeros_end, owner), gridDim.x, 0, cols);
            }
        });
    }

    // Takes every `step`th of the caller's rows from `first` to `end`, and so many of the caller's columns.
    static DEVICE void write_zeros(const Parameters& parameters, u32 matrix, u32 first, u32 end, u32 step,
                                   u32 first_col, u32 cols) {
        using Output = typename Config::Output;
        constexpr u32 PER_VECTOR = sizeof(int4) / sizeof(Output);
        const Strided& out = parameters.out;
        const u64 row_bytes = Config::is_swapped ? out.col_bytes : out.row_bytes,
                  col_bytes = Config::is_swapped ? out.row_bytes : out.col_bytes;
        const u64 corner = byte_address(out, matrix, 0, 0) + first * row_bytes + first_col * col_bytes;
        auto go_down = [&](u32 col, auto zero) {
            u64 address = corner + col * col_bytes;
            _Pragma("unroll 4") for (u32 row = first; row < end; row += step, address += step * row_bytes)
                * global_pointer<decltype(zero)>(address) = zero;
        };
        const bool has_vectors = col_bytes == sizeof(Output) && (corner | row_bytes) % sizeof(int4) == 0;
        const u32 in_vectors = has_vectors ? cols / PER_VECTOR * PER_VECTOR : 0;
        NO_UNROLL for (u32 col = lane_index() * PER_VECTOR; col < in_vectors; col += WARP_SIZE * PER_VECTOR)
            go_down(col, int4{});
        NO_UNROLL for (u32 col = in_vectors + lane_index(); col < cols; col += WARP_SIZE)
            go_down(col, Output{});
        __syncwarp();
    }
};
