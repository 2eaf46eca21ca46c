// Copies into a layout that TMA can address. The target's rows are padded to whole chunks.
#pragma once
#include "cast/tile.cuh"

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

    Chunk<Element, CHUNK> chunks[CHUNK];
    UNROLL for (u32 down = 0; down < CHUNK; ++down) chunks[down] = source.template load<CHUNK>(patch.row + down, patch.col);
    UNROLL for (u32 across = 0; across < CHUNK; ++across) {
        Chunk<Element, CHUNK> column;
        constexpr u32 PER_WORD = column.PER_WORD;
        const u32 word = across / PER_WORD, place = across % PER_WORD;
        const auto pair = [&](u32 down, u32 selector) {
            return __byte_perm(chunks[down].words[word], chunks[down + 1].words[word], selector);
        };
        UNROLL for (u32 index = 0; index < column.WORDS; ++index) {
            // Interleave the bytes of two rows, then the halves of two such pairs.
            const u32 halves = place % 2 == 0 ? 0x5410 : 0x7632, bytes = place < 2 ? 0x5140 : 0x7362;
            if constexpr (PER_WORD == 2) column.words[index] = pair(2 * index, halves);
            else column.words[index] = __byte_perm(pair(4 * index, bytes), pair(4 * index + 2, bytes), halves);
        }
        target.store(patch.col + across, patch.row, column);
    }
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
