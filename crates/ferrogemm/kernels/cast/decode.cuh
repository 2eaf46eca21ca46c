// From values and scales of any format to wide floats. Blocks and FP4 pairs run along the rows.
#pragma once
#include "cast/tile.cuh"
#include "common/scale_view.cuh"

template <class Config> DEVICE void decode_tile(const DecodingView& job, TileOrigin tile) {
    using Values = typename Config::Values;
    using Scale = typename Config::Scale;
    using Output = typename Config::Output;
    constexpr u32 CHUNK = Config::CHUNK, PER_ELEMENT = VALUES_PER_ELEMENT<Values>;
    const u32 rows = job.grid.rows, cols = job.grid.cols;
    const auto values = GlobalMatrix<Byte, Config::VECTORS>::of(job.values, tile.batch, rows, cols / PER_ELEMENT);
    const auto out = GlobalMatrix<Output, Config::VECTORS>::of(job.out, tile.batch, rows, cols);
    const Stripes<Config> stripes(tile);

    // A chunk lies inside one block.
    Codes<Values, CHUNK> codes[stripes.COUNT];
    f32 scales[stripes.COUNT];
    UNROLL for (u32 stripe = 0; stripe < stripes.COUNT; ++stripe) {
        codes[stripe] = values.template load<CHUNK / PER_ELEMENT>(stripes.row(stripe), stripes.col / PER_ELEMENT);
        scales[stripe] = read_scale<Scale>(job.scales, tile.batch, smaller(stripes.row(stripe), rows - 1), smaller(stripes.col, cols - 1));
    }
    const f32 of_tensor = read_tensor_scale<Scale>(job.scales, tile.batch);
    UNROLL for (u32 stripe = 0; stripe < stripes.COUNT; ++stripe) {
        const auto product = [&](u32 index) { return value_of<Values>(codes[stripe].words, index) * scales[stripe] * of_tensor; };
        out.store(stripes.row(stripe), stripes.col, Chunk<Output, CHUNK>::rounded(product));
    }
}

template <class Config> DEVICE void decode(const Parameters& parameters) {
    decode_tile<Config>(parameters.decoding, begin_tile<Config>(parameters.decoding.grid));
}
