// From FP32 scales to UE8M0 exponents, four to a word along K. The grid has words down and the
// operand's rows across, and each warp takes one word of many rows.
#pragma once
#include "common/elementwise.cuh"

constexpr u32 SCALES_PER_WORD = 4;

// What the format cannot hold becomes its NaN. Code 0 stands for 2^-127, and serves for zero.
DEVICE u32 ue8m0_code(f32 scale) {
    u32 bits = __float_as_uint(scale);
    if (bits << 1 == 0 || bits == 1 << 22) return 0;
    return bits & 0x807fffff ? 0xff : bits >> 23;
}

// Reads one group after another from its entry.
struct GroupReader {
    u32 start = 0, end = 0;

    DEVICE void read(const Parameters& parameters, u32 group) {
        start = parameters.alignment > 0 ? round_up(end, parameters.alignment) : 0;
        end = larger(element<i32>(parameters.entries, 0, 0, group), 0);
    }
};

// The scales from a word's first to the end of its group.
struct Sources {
    u64 first, end;

    static DEVICE Sources of(const Parameters& parameters, u32 word) {
        if (!parameters.groups_k) return {word * SCALES_PER_WORD, parameters.k};
        GroupReader reader;
        u64 first = 0;
        for (u32 group = 0; group < parameters.groups; ++group) {
            reader.read(parameters, group);
            u32 scales = ceil_div(reader.end - smaller(reader.start, reader.end), parameters.block);
            u32 words = ceil_div(scales, SCALES_PER_WORD);
            if (word < words) return {first + word * SCALES_PER_WORD, smaller<u64>(first + scales, parameters.k)};
            word -= words;
            first += scales;
        }
        return {0, 0};
    }
};

DEVICE bool is_live(const Parameters& parameters, u32 row) {
    if (!parameters.groups_rows) return true;
    GroupReader reader;
    for (u32 group = 0; group < parameters.groups; ++group) {
        reader.read(parameters, group);
        if (reader.start <= row && row < reader.end) return true;
    }
    return false;
}

template <class Config> DEVICE void pack_scales(const Parameters& parameters) {
    static_assert(Config::THREADS == Config::TILE_ROWS * WARP_SIZE && Config::TILE_COLS == Config::CHUNK * WARP_SIZE);
    const TileOrigin tile = begin_tile<Config>(parameters.grid);
    const u32 word = tile.row + threadIdx.x / WARP_SIZE;
    if (word >= parameters.grid.rows) return;
    const Sources sources = Sources::of(parameters, word);
    UNROLL for (u32 turn = 0; turn < Config::CHUNK; ++turn) {
        const u32 row = tile.col + turn * WARP_SIZE + lane_index();
        if (row >= parameters.grid.cols) return;
        const u64 end = is_live(parameters, row) ? sources.end : 0;
        const u32 source_row = row / parameters.height;
        u32 packed = 0;
        UNROLL for (u32 place = 0; place < SCALES_PER_WORD; ++place) {
            const u64 k = sources.first + place;
            const f32 scale = k < end ? element<f32>(parameters.scales, tile.batch, k, source_row) : 0.0f;
            packed |= ue8m0_code(scale) << 8 * place;
        }
        element<typename Config::Word>(parameters.out, tile.batch, word, row) = packed;
    }
}
