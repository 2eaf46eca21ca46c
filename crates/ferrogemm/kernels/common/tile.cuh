// What a schedule (tile scheduler) yields. Rows belong to operand A and columns to operand B; the host may
// have exchanged the caller's operands.
#pragma once
#include "ptx/barrier.cuh"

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
};

struct MapPair { const TensorMap *a, *b; };

// The tiles that one cluster takes at a time: one, or two side by side that share an operand.
template <class Config> struct ClusterTile {
    static constexpr i32 ROWS = Config::tile_rows * (Config::shares_b ? 2 : 1);
    static constexpr i32 COLS = Config::tile_cols * (Config::shares_a ? 2 : 1);

    static DEVICE u32 first() { return blockIdx.x / Config::cluster_size; }
    static DEVICE u32 step() { return gridDim.x / Config::cluster_size; }

    // This block's part of cluster tile `index` in a region of the output. The rasterisation order goes down
    // a band of rows before it moves right, so that tiles in flight together share data in L2.
    static DEVICE Tile within(Tile region, u32 index, u32 band_height) {
        u32 down = ceil_div<u32>(region.rows, ROWS), across = ceil_div<u32>(region.cols, COLS);
        u32 band = index / (band_height * across), in_band = index - band * band_height * across;
        u32 height = smaller(band_height, down - band * band_height);
        u32 right = in_band / height;
        return part_at(region, (band * band_height + in_band - right * height) * ROWS, right * COLS);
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
        if constexpr (Config::k_splits > 1) {
            u32 share = u32(region.k_count) / Config::k_splits, extra = u32(region.k_count) % Config::k_splits;
            tile.k_first += cluster_rank() * share + smaller(cluster_rank(), extra);
            tile.k_count = share + (cluster_rank() < extra);
        }
        return tile;
    }

    static DEVICE u32 count(i32 rows, i32 cols) { return ceil_div<u32>(rows, ROWS) * ceil_div<u32>(cols, COLS); }
};
