// Copies the table's row of each token.
#pragma once
#include "common/elementwise.cuh"
#include "common/index.cuh"

template <class Config> DEVICE void embedding(const Parameters& parameters) {
    using Matrix = GlobalMatrix<typename Config::Element, Config::VECTORS>;
    const TileGrid& grid = parameters.grid;
    const TileOrigin tile = begin_tile<Config>(grid);
    const Stripes<Config> stripes(tile);
    const Matrix table = Matrix::of(parameters.table, 0, parameters.vocabulary, grid.cols);
    const Matrix out = Matrix::of(parameters.out, tile.batch, grid.rows, grid.cols);
    IndexRow tokens = parameters.tokens;
    tokens.address += tile.batch * parameters.token_batch_bytes;

    Chunk<typename Config::Element, Config::CHUNK> rows[stripes.COUNT];
    IndexEntry chosen[stripes.COUNT];
    UNROLL for (u32 at = 0; at < stripes.COUNT; ++at)
        chosen[at] = IndexEntry::of(tokens, smaller(stripes.row(at), grid.rows - 1));
    UNROLL for (u32 at = 0; at < stripes.COUNT; ++at)
        rows[at] = table.template load<Config::CHUNK>(chosen[at].or_end(table.rows), stripes.col);
    UNROLL for (u32 at = 0; at < stripes.COUNT; ++at)
        out.store(stripes.row(at), stripes.col, rows[at]);
}
