// What a schedule (tile scheduler) yields. Rows belong to operand A and columns to operand B; the host may
// have exchanged the caller's operands.
#pragma once
#include "ptx/barrier.cuh"

// One of `parts` consecutive shares of `total` things, which differ by at most one.
struct EvenShare {
    u32 first, count;

    DEVICE EvenShare(u32 total, u32 part, u32 parts)
        : first(part * (total / parts) + smaller(part, total % parts)), count(total / parts + (part < total % parts)) {}
};

struct Tile {
    i32 row, col;
    // How many rows and columns are live. Others may hold anything and are never stored.
    i32 rows, cols;
    // Which matrix of each stack. The output's is A's unless the schedule says otherwise.
    i32 a_batch, b_batch, out_batch;
    // The range along K, in pipeline stages.
    i32 k_first, k_count;
    // Whether a tile above it reads the same part of B.
    i32 is_below_another;
    // Whether its cluster has all rows of a group, so that no other reads the same weights.
    i32 spans_group;
    // Zero, unless the tile is one `TailShare` of a tile of the last wave.
    i32 tail_share;

    DEVICE void narrow_k(u32 part, u32 parts) {
        const EvenShare share(k_count, part, parts);
        k_first += share.first;
        k_count = share.count;
    }
};

struct MapPair { const TensorMap *a, *b; };

// A short kernel waits for every division on the way to its first load, and most of them need none.
DEVICE u32 quotient(u32 value, u32 divisor) {
    u32 result = value < divisor ? 0 : value;
    if (result != 0 && divisor > 1) {
        // Keeps the branch.
        asm volatile("" : "+r"(value));
        result = value / divisor;
    }
    return result;
}

// In a grid of tiles.
struct Place {
    u32 down, right;

    // The rasterisation order goes down a band of rows before it moves right, so that tiles in flight together
    // share data in L2.
    static DEVICE Place in_bands(u32 index, u32 rows, u32 cols, u32 band_height) {
        const u32 top = quotient(index, band_height * cols) * band_height, in_band = index - top * cols;
        const u32 height = smaller(band_height, rows - top), right = quotient(in_band, height);
        return {top + in_band - right * height, right};
    }
};

// The tiles that one cluster takes at a time: one, or two side by side that share an operand.
template <class Config> struct ClusterTile {
    static constexpr i32 ROWS = Config::tile_rows * (Config::shares_b ? 2 : 1);
    static constexpr i32 COLS = Config::tile_cols * (Config::shares_a ? 2 : 1);

    static DEVICE u32 first() { return blockIdx.x / Config::cluster_size; }
    static DEVICE u32 step() { return gridDim.x / Config::cluster_size; }

    // This block's part of cluster tile `index` in a region of the output.
    static DEVICE Tile within(Tile region, u32 index, u32 band_height) {
        const Place place =
            Place::in_bands(index, ceil_div<u32>(region.rows, ROWS), ceil_div<u32>(region.cols, COLS), band_height);
        return part_at(region, place.down * ROWS, place.right * COLS);
    }

    // The same for the cluster tile with this corner.
    static DEVICE Tile part_at(Tile region, i32 row, i32 col) {
        if constexpr (Config::shares_b) row += cluster_rank() * Config::tile_rows;
        if constexpr (Config::shares_a) col += cluster_rank() * Config::tile_cols;

        Tile tile = region;
        tile.row += row;
        tile.col += col;
        tile.is_below_another = row > 0;
        tile.rows = clamp<i32>(region.rows - row, 0, Config::tile_rows);
        tile.cols = clamp<i32>(region.cols - col, 0, Config::tile_cols);
        // Split-K: each block of the cluster takes a share of the stages.
        if constexpr (Config::k_splits > 1) tile.narrow_k(cluster_rank(), Config::k_splits);
        return tile;
    }

    static DEVICE u32 count(i32 rows, i32 cols) { return ceil_div<u32>(rows, ROWS) * ceil_div<u32>(cols, COLS); }
};

// Which tiles a cluster takes, by their number in the schedule: here, every so-many-th.
template <class Config> struct RoundRobin {
    u32 tile = ClusterTile<Config>::first();

    DEVICE void set_count(u32) {}
    DEVICE void advance() { tile += ClusterTile<Config>::step(); }
    DEVICE void finish(u32) {}
};

// Whether a way to take turns must be told the number of tiles first.
template <class Turns> constexpr bool NEEDS_COUNT = false;
