// From E4M3 values and FP32 scales to wide floats.
#pragma once
#include "cast/tile.cuh"

template <class Config> DEVICE void dequantize(const Parameters& parameters) {
    using Output = typename Config::Output;
    constexpr u32 CHUNK = Config::CHUNK, ROWS_PER_SCALE = Config::ROWS_PER_SCALE, COLS_PER_SCALE = Config::COLS_PER_SCALE;
    const TileOrigin tile = begin_tile<Config>(parameters.grid);
    const u32 rows = parameters.grid.rows, cols = parameters.grid.cols;
    const auto values = GlobalMatrix<e4m3, Config::VECTOR_LOADS>::of(parameters.values, tile.batch, rows, cols);
    const auto scales = GlobalMatrix<f32>::of(parameters.scales, tile.batch, rows, cols);
    const auto out = GlobalMatrix<Output, Config::VECTOR_STORES>::of(parameters.out, tile.batch, rows, cols);
    const Stripes<Config> stripes(tile);

    // A tile lies inside one block of 128. Along such an axis the index is the same for all of a
    // thread's elements, so the compiler merges their loads.
    static_assert(128 % Config::TILE_ROWS == 0 && 128 % Config::TILE_COLS == 0);
    Chunk<e4m3, CHUNK> chunks[stripes.COUNT];
    f32 factors[stripes.COUNT][CHUNK];
    UNROLL for (u32 stripe = 0; stripe < stripes.COUNT; ++stripe) {
        chunks[stripe] = values.template load<CHUNK>(stripes.row(stripe), stripes.col);
        const u32 row = ROWS_PER_SCALE == 1 ? smaller(stripes.row(stripe), rows - 1) : tile.row / ROWS_PER_SCALE;
        UNROLL for (u32 index = 0; index < CHUNK; ++index) {
            const u32 col = COLS_PER_SCALE == 1 ? smaller(stripes.col + index, cols - 1) : tile.col / COLS_PER_SCALE;
            factors[stripe][index] = scales.at(row, col);
        }
    }
    UNROLL for (u32 stripe = 0; stripe < stripes.COUNT; ++stripe) {
        const auto product = [&](u32 index) {
            const u32 halves = unpack_e4m3_pair(chunks[stripe].words[index / 4] >> (index & 2) * 8);
            return to_f32(f16{u16(halves >> index % 2 * 16)}) * factors[stripe][index];
        };
        out.store(stripes.row(stripe), stripes.col, Chunk<Output, CHUNK>::rounded(product));
    }
}
