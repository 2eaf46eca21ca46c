// Both BF16 operands of an MXFP8 layer in one launch. The first blocks dequantize the weight. The others
// round the activations to MXFP8 and back in registers, which gives the bits of two passes.
#pragma once
#include "dequantize/dequantize.cuh"
#include "common/microscale.cuh"

// The other chunks of its block are in the neighbouring lanes.
template <class Input, u32 CHUNK> DEVICE Chunk<bf16, CHUNK> through_mxfp8(Chunk<Input, CHUNK> chunk) {
    constexpr u32 BLOCK = 32;
    Amax<Input> amax;
    UNROLL for (u32 index = 0; index < CHUNK; ++index)
        amax.include(chunk[index]);
    amax.template merge_lanes<BLOCK / CHUNK>();
    const Microscale scale = Microscale::mx<e4m3>(amax.value(), true);
    const auto codes = scale.apply<e4m3, CHUNK>([&](u32 index) { return chunk[index]; });
    return Chunk<bf16, CHUNK>::rounded([&](u32 index) {
        return value_of<e4m3>(codes.words, index) * to_f32(e8m0{scale.bits});
    });
}

template <class Config> DEVICE void round_tile(const Parameters& parameters, TileOrigin tile) {
    using Input = typename Config::Input;
    constexpr u32 CHUNK = Config::CHUNK;
    const Stripes<Config> stripes(tile);
    const auto x = GlobalMatrix<Input, true>::of(parameters.x, 0, parameters.x_rows, parameters.grid.cols);
    const auto rounded = GlobalMatrix<bf16, true>::of(parameters.rounded, 0, parameters.x_rows, parameters.grid.cols);

    Chunk<Input, CHUNK> chunks[stripes.COUNT];
    UNROLL for (u32 stripe = 0; stripe < stripes.COUNT; ++stripe)
        chunks[stripe] = x.template load<CHUNK>(stripes.row(stripe), stripes.col);
    UNROLL for (u32 stripe = 0; stripe < stripes.COUNT; ++stripe)
        rounded.store(stripes.row(stripe), stripes.col, through_mxfp8(chunks[stripe]));
}

template <class Config> DEVICE void dequantize_layer(const Parameters& parameters) {
    const TileOrigin tile = begin_tile<Config>(parameters.grid);
    if (tile.row < parameters.x_start) dequantize_tile<Config>(parameters.weight, tile);
    else round_tile<Config>(parameters, {0, tile.row - parameters.x_start, tile.col});
}
