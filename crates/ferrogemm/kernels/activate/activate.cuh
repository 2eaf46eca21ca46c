// A gated activation, which may quantize its results. It has the arithmetic of `moe/activate.cuh`.
#pragma once
#include "common/elementwise.cuh"
#include "common/scaled_chunk.cuh"

template <class Config> DEVICE void activate(const Parameters& parameters) {
    using Input = GlobalMatrix<typename Config::Input, Config::VECTORS>;
    using Output = GlobalMatrix<typename Config::Output, Config::VECTORS>;
    using Results = ScaledChunk<typename Config::Output, typename Config::Scale, Config::CHUNK>;
    constexpr u32 CHUNK = Config::CHUNK, COUNT = Stripes<Config>::COUNT;
    const TileGrid& grid = parameters.grid;
    allow_next_kernel_if_small();
    const TileOrigin tile = begin_tile<Config>(grid);
    const Stripes<Config> stripes(tile);

    Chunk<typename Config::Input, CHUNK> gates[COUNT], ups[COUNT];
    UNROLL for (u32 stripe = 0; stripe < COUNT; ++stripe) {
        const auto load = [&](const Strided& stack) {
            return Input::of(stack, tile.batch, grid.rows, grid.cols)
                .template load<CHUNK>(stripes.row(stripe), stripes.col);
        };
        gates[stripe] = load(parameters.gate), ups[stripe] = load(parameters.up);
    }
    UNROLL for (u32 stripe = 0; stripe < COUNT; ++stripe) {
        const u32 row = stripes.row(stripe);
        if (!__any_sync(ALL_LANES, row < grid.rows)) break;
        f32 results[CHUNK];
        Amax<f32> amax;
        UNROLL for (u32 i = 0; i < CHUNK; ++i) {
            f32 gate = to_f32(gates[stripe][i]), up = to_f32(ups[stripe][i]);
            if constexpr (Config::CLAMPS) clamp_gate_and_up(gate, up, parameters.limit);
            results[i] = Config::Activation::of(gate, up, parameters.betas);
            amax.include(results[i]);
        }
        Results::of(amax, [&](u32 i) { return results[i]; })
            .store(Output::of(parameters.out, tile.batch, grid.rows, grid.cols), row, stripes.col,
                   byte_address(parameters.scales, tile.batch, row, 0), parameters.scales.col_bytes);
    }
}
