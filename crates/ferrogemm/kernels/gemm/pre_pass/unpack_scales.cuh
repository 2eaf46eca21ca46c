// From E8M0 scales, packed or not, to FP32. The grid covers their transpose.
#pragma once
#include "common/elementwise.cuh"
#include "common/scale_view.cuh"

template <class Config> DEVICE void unpack_scales(const Parameters& parameters) {
    const TileOrigin tile = begin_tile<Config>(parameters.grid);
    const Stripes<Config> stripes(tile);
    const u32 row = stripes.col;
    UNROLL for (u32 stripe = 0; stripe < stripes.COUNT; ++stripe) {
        const u32 index = stripes.row(stripe);
        if (index >= parameters.grid.rows || row >= parameters.grid.cols) return;
        const u64 address =
            byte_address(parameters.scales.entries, tile.batch, row, 0) + scale_offset(parameters.scales, index);
        element<f32>(parameters.out, tile.batch, row, index) = to_f32(*global_pointer<typename Config::Scale>(address));
    }
}
