// Copies into a layout that TMA can address. The target's rows are padded to whole chunks.
#pragma once
#include "common/elementwise.cuh"
#include "common/transpose.cuh"

// For a source whose rows are contiguous and aligned. The grid covers the source's transpose.
template <class Config> DEVICE void repack_transposing(const Parameters& parameters) {
    using Element = typename Config::Element;
    constexpr u32 CHUNK = Config::CHUNK;
    const TileOrigin tile = begin_tile<Config>(parameters.grid);
    const u32 rows = parameters.grid.rows, cols = parameters.grid.cols;
    const auto source = GlobalMatrix<Element, true>::of(parameters.source, tile.batch, rows, cols);
    const auto target = GlobalMatrix<Element, true>::of(parameters.target, tile.batch, cols, rows);
    const Patch<Config> patch(tile);
    static_assert(patch.HEIGHT == CHUNK);
    transpose_square<CHUNK>(source, target, patch.row, patch.col);
}

// For any strides and alignment. Each thread gathers one chunk.
template <class Config> DEVICE void repack_gathering(const Parameters& parameters) {
    using Element = typename Config::Element;
    constexpr u32 CHUNK = Config::CHUNK, DOWN = Config::TILE_ROWS, ACROSS = Config::TILE_COLS / CHUNK;
    static_assert(DOWN * ACROSS == Config::THREADS);
    const TileOrigin tile = begin_tile<Config>(parameters.grid);
    const u32 rows = parameters.grid.rows, cols = parameters.grid.cols;
    const auto source = GlobalMatrix<Element>::of(parameters.source, tile.batch, rows, cols);
    const auto target = GlobalMatrix<Element, true>::of(parameters.target, tile.batch, rows, cols);

    // Neighbouring lanes follow the source's shorter stride, so that their loads share sectors.
    const bool downwards = source.row_bytes < source.col_bytes;
    const u32 row = tile.row + (downwards ? threadIdx.x % DOWN : threadIdx.x / ACROSS);
    const u32 col = tile.col + (downwards ? threadIdx.x / DOWN : threadIdx.x % ACROSS) * CHUNK;
    target.store(row, col, source.template load<CHUNK>(row, col));
}
