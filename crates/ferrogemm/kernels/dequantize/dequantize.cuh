// Dequantizes values and scales of any format to 16-bit or 32-bit floats. Pairs of FP4 or INT4 run along the rows.
#pragma once
#include "common/elementwise.cuh"
#include "common/scale_view.cuh"

template <class Config> DEVICE void dequantize_tile(const DequantizeView& job, TileOrigin tile) {
    using Values = typename Config::Values;
    using Scale = typename Config::Scale;
    using Output = typename Config::Output;
    constexpr u32 CHUNK = Config::CHUNK, PER_ELEMENT = VALUES_PER_ELEMENT<Values>;
    // Unless each column has its own scale, a chunk lies inside one block.
    constexpr u32 SCALES = Config::SCALE_PER_COLUMN ? CHUNK : 1;
    const u32 rows = job.grid.rows, cols = job.grid.cols;
    const auto values = GlobalMatrix<Byte, Config::VECTOR_LOADS>::of(job.values, tile.batch, rows, cols / PER_ELEMENT);
    const auto out = GlobalMatrix<Output, Config::VECTOR_STORES>::of(job.out, tile.batch, rows, cols);
    const Stripes<Config> stripes(tile);

    Codes<Values, CHUNK> codes[stripes.COUNT];
    f32 scales[stripes.COUNT][SCALES];
    u32 zero_points[stripes.COUNT];
    UNROLL for (u32 stripe = 0; stripe < stripes.COUNT; ++stripe) {
        codes[stripe] = values.template load<CHUNK / PER_ELEMENT>(stripes.row(stripe), stripes.col / PER_ELEMENT);
        // With one row for all stripes, the compiler merges their loads.
        const u32 row = Config::ROWS_SHARE_SCALES ? tile.row : smaller(stripes.row(stripe), rows - 1);
        UNROLL for (u32 index = 0; index < SCALES; ++index)
            scales[stripe][index] =
                read_scale<Scale>(job.scales, tile.batch, row, smaller(stripes.col + index, cols - 1));
        zero_points[stripe] =
            read_zero_point<typename Config::ZeroPoint>(job.scales, tile.batch, row, smaller(stripes.col, cols - 1));
    }
    const f32 of_tensor = read_tensor_scale<Scale>(job.scales.of_tensor, tile.batch);
    UNROLL for (u32 stripe = 0; stripe < stripes.COUNT; ++stripe) {
        const auto product = [&](u32 index) {
            const f32 scale = scales[stripe][index % SCALES];
            if constexpr (is_int4<Values>)
                return int4_value_of(codes[stripe].words, index, zero_points[stripe]) * scale;
            else return value_of<Values>(codes[stripe].words, index) * scale * of_tensor;
        };
        out.store(stripes.row(stripe), stripes.col, Chunk<Output, CHUNK>::rounded(product));
    }
}

template <class Config> DEVICE void dequantize(const Parameters& parameters) {
    dequantize_tile<Config>(parameters.job, begin_tile<Config>(parameters.job.grid));
}
