// NVFP4's scale for each matrix, from its largest finite magnitude.
#pragma once
#include "common/elementwise.cuh"
#include "common/microscale.cuh"

template <class Config> DEVICE void tensor_scale(const Parameters& parameters) {
    using Input = typename Config::Input;
    constexpr u32 CHUNK = Config::CHUNK, WARPS = Config::THREADS / WARP_SIZE;
    const TileGrid& grid = parameters.grid;
    const u32 batch = blockIdx.x / parameters.parts, part = blockIdx.x % parameters.parts;
    const auto x = GlobalMatrix<Input, Config::VECTORS>::of(parameters.x, batch, grid.rows, grid.cols);
    wait_for_previous_kernel();
    allow_next_kernel();

    f32 largest = 0.0f;
    NO_UNROLL for (u32 tile = part; tile < grid.tiles_down * grid.tiles_across; tile += parameters.parts) {
        const Stripes<Config> stripes(
            {batch, tile / grid.tiles_across * Config::TILE_ROWS, tile % grid.tiles_across * Config::TILE_COLS});
        Chunk<Input, CHUNK> chunks[stripes.COUNT];
        UNROLL for (u32 stripe = 0; stripe < stripes.COUNT; ++stripe)
            chunks[stripe] = x.template load<CHUNK>(stripes.row(stripe), stripes.col);
        UNROLL for (u32 index = 0; index < stripes.COUNT * CHUNK; ++index) {
            // An infinity times zero is NaN, which the maximum drops.
            const f32 value = to_f32(chunks[index / CHUNK][index % CHUNK]);
            largest = fmaxf(largest, fabsf(__fmaf_rn(value, 0.0f, value)));
        }
    }

    __shared__ f32 of_warp[WARPS];
    Amax<f32> amax{__float_as_uint(largest)};
    amax.merge_lanes<WARP_SIZE>();
    if (lane_index() == 0) of_warp[threadIdx.x / WARP_SIZE] = amax.value();
    __syncthreads();
    if (threadIdx.x != 0) return;
    UNROLL for (u32 warp = 0; warp < WARPS; ++warp)
        largest = fmaxf(largest, of_warp[warp]);
    constexpr f32 SMALLEST = 0x1p-117f;
    if (parameters.parts == 1) largest = fmaxf(__fdiv_rn(largest, 448.0f * E2M1_MAX), SMALLEST);
    element<f32>(parameters.out, batch, 0, part) = largest;
}
