// What the kernels that convert or copy matrices share: one block takes one tile.
#pragma once
#include "common/chunk.cuh"
#include "ptx/dependent_launch.cuh"

struct TileOrigin { u32 batch, row, col; };

// Finds this block's tile, and waits until global memory may be touched.
template <class Config> DEVICE TileOrigin begin_tile(const TileGrid& grid) {
    const u32 band = blockIdx.x / grid.tiles_across;
    const TileOrigin tile = {
        .batch = band / grid.tiles_down,
        .row = band % grid.tiles_down * Config::TILE_ROWS,
        .col = blockIdx.x % grid.tiles_across * Config::TILE_COLS,
    };
    wait_for_previous_kernel();
    allow_next_kernel();
    return tile;
}

// Each thread takes one chunk from each of several rows, and neighbouring lanes continue the row.
template <class Config> struct Stripes {
    static constexpr u32 LANES = Config::TILE_COLS / Config::CHUNK;
    static constexpr u32 STEP = Config::THREADS / LANES, COUNT = Config::TILE_ROWS / STEP;
    u32 first_row, col;

    DEVICE explicit Stripes(TileOrigin tile)
        : first_row(tile.row + threadIdx.x / LANES), col(tile.col + threadIdx.x % LANES * Config::CHUNK) {}

    DEVICE u32 row(u32 stripe) const { return first_row + stripe * STEP; }
};

// Each thread takes one chunk from each of HEIGHT neighbouring rows, so it can transpose in its own
// registers. A warp is four patches wide and eight tall: both orientations fill whole sectors.
template <class Config> struct Patch {
    static constexpr u32 LANES_ACROSS = 4, LANES_DOWN = WARP_SIZE / LANES_ACROSS;
    static constexpr u32 HEIGHT = Config::TILE_ROWS / LANES_DOWN;
    static_assert(Config::TILE_COLS == Config::THREADS / LANES_DOWN * Config::CHUNK);
    u32 lane_down, row, col;

    DEVICE explicit Patch(TileOrigin tile) : lane_down(lane_index() / LANES_ACROSS) {
        const u32 across = threadIdx.x / WARP_SIZE * LANES_ACROSS + lane_index() % LANES_ACROSS;
        row = tile.row + lane_down * HEIGHT;
        col = tile.col + across * Config::CHUNK;
    }
};
