// Restates FP4 queries and keys, which have a scale for each 32 values, as E4M3 with one scale a row.
// That is exact for every block whose scale is at least 2^-14 of its row's largest.
#pragma once
#include "common/block_scale.cuh"
#include "common/low_precision.cuh"
#include "indexer/keys.cuh"
#include "ptx/dependent_launch.cuh"

// A row takes one lane for each of its blocks. The whole warp calls `restate`.
template <class Config> struct Restater {
    static constexpr u32 BLOCK = 32, LANES = Config::HEAD_SIZE / BLOCK, ROWS_OF_BLOCK = Config::THREADS / LANES;

    static DEVICE u32 own_row() { return threadIdx.x / LANES; }

    // `codes` is a matrix of one row, or of none in lanes past the end. Returns the row's scale.
    template <bool VECTORS>
    static DEVICE f32 restate(const GlobalMatrix<Byte, VECTORS>& codes, u64 scales, u64 target) {
        const u32 block = threadIdx.x % LANES;
        u32 words[4], any_bits = 0;
        UNROLL for (u32 word = 0; word < 4; ++word) {
            words[word] = codes.template load<4>(0, block * BLOCK / 2 + word * 4).words[0];
            any_bits |= words[word];
        }
        const u32 exponent = codes.rows == 0 ? 0 : *global_pointer<u8>(scales + block);
        // A block of zeros may have any scale, and must not crowd out the others.
        Amax<f32> top{(any_bits & 0x77777777) != 0 || exponent == 0xff ? exponent : 0};
        top.merge_lanes<LANES>();

        // The largest block's 6 becomes 384.
        constexpr u32 HEADROOM = 6;
        const f32 factor = to_f32(e8m0{u8(127 + HEADROOM + clamp<i32>(exponent - top.bits, -32, 0))});
        const GlobalMatrix<Byte, true> row{target, 0, 1, codes.rows, Config::HEAD_SIZE};
        UNROLL for (u32 half = 0; half < 2; ++half) {
            const auto value = [&](u32 index) { return value_of<e2m1x2>(words, half * 16 + index) * factor; };
            row.store(0, block * BLOCK + half * 16, Chunk<e4m3, 16>::rounded(value));
        }
        return to_f32(e8m0{u8(top.bits)}) * (1.0f / (1 << HEADROOM));
    }
};

// Queries, whose scales go into the weights of their heads, or one matrix of keys.
template <class Config> DEVICE void restate_rows(const Parameters& parameters) {
    using Rows = Restater<Config>;
    const u64 row = u64(blockIdx.x) * Rows::ROWS_OF_BLOCK + Rows::own_row();
    const bool is_live = row < parameters.rows;
    const u32 query = row / parameters.heads, head = row % parameters.heads;
    const u32 sequence = query / parameters.steps, step = query % parameters.steps;
    wait_for_previous_kernel();
    allow_next_kernel();

    const u64 address = byte_address(parameters.values, step, head, 0) + sequence * parameters.sequence_bytes;
    const GlobalMatrix<Byte> codes{address, 0, parameters.values.col_bytes, is_live, Config::HEAD_SIZE / 2};
    f32 scale = Rows::restate(
        codes, byte_address(parameters.scales, sequence, step, head), parameters.target + row * Config::HEAD_SIZE);
    if (!is_live || threadIdx.x % Rows::LANES != 0) return;
    if (parameters.weights.address != 0) scale *= element<f32>(parameters.weights, 0, query, head);
    global_pointer<f32>(parameters.target_scales)[row] = scale;
}

// The keys that any query sees, into the same places of a second cache. Sequences that share a page
// write equal bytes to it.
template <class Config> DEVICE void restate_pages(const Parameters& parameters) {
    using Rows = Restater<Config>;
    constexpr u32 KEY_BYTES = Config::HEAD_SIZE / 2;
    const Pages& pages = parameters.pages;
    const u32 sequence = blockIdx.x / parameters.parts, part = blockIdx.x % parameters.parts;
    wait_for_previous_kernel();
    allow_next_kernel();

    u32 length = 0;
    NO_UNROLL for (u32 step = 0; step < parameters.ranges.steps; ++step)
        length = larger<u32>(length, range_of<true>(parameters, sequence, step).length);
    NO_UNROLL for (u32 first = part * Rows::ROWS_OF_BLOCK; first < length;
                   first += parameters.parts * Rows::ROWS_OF_BLOCK) {
        const bool is_live = first + Rows::own_row() < length;
        const Place place = place_of(pages, sequence, smaller(first + Rows::own_row(), length - 1));
        const u64 page = pages.address + place.page * pages.step_bytes,
                  target = parameters.target + place.page * parameters.target_step_bytes;
        const GlobalMatrix<Byte, true> codes{page + u64(place.offset) * KEY_BYTES, 0, 1, is_live, KEY_BYTES};
        const u64 scales = page + u64(pages.list.size.value) * KEY_BYTES + u64(place.offset) * 4;
        const f32 scale = Rows::restate(codes, scales, target + u64(place.offset) * Config::HEAD_SIZE);
        if (is_live && threadIdx.x % Rows::LANES == 0)
            global_pointer<f32>(target + u64(pages.list.size.value) * Config::HEAD_SIZE)[place.offset] = scale;
    }
}
