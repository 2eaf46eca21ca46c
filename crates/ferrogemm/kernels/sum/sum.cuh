// Adds up FP32 terms in a fixed order, and rounds once. Each thread takes one element.
#pragma once
#include "common/elementwise.cuh"

template <class Output> struct SumInto {
    template <class Config> static DEVICE void run(const Parameters& parameters) {
        using Addend = typename Config::Addend;
        const TileOrigin tile = begin_tile<Config>(parameters.grid);
        const Stripes<Config> stripes(tile);
        static_assert(stripes.COUNT == 1 && Config::CHUNK == 1);
        const u32 row = stripes.first_row, col = stripes.col;
        if (row >= parameters.grid.rows || col >= parameters.grid.cols) return;

        const u64 first = byte_address(parameters.terms, tile.batch, row, col);
        f32 sum = 0;
        _Pragma("unroll 8") for (u32 term = 0; term < parameters.count; ++term) {
            sum += *global_pointer<f32>(first + term * parameters.term_bytes);
        }
        if constexpr (Config::HAS_ADDEND) sum += to_f32(element<Addend>(parameters.c, tile.batch, row, col));
        element<Output>(parameters.out, tile.batch, row, col) = round_to<Output>(sum);
    }
};
