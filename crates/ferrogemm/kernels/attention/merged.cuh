// Joins results over different keys.
#pragma once
#include "attention/results.cuh"

// Four columns of one row, over some of the parts.
struct Merged {
    f32 largest = LOWEST, sum = 0.0f, totals[4] = {};

    DEVICE void scale(f32 factor) {
        sum = __fmul_rn(sum, factor);
        UNROLL for (f32& total : totals)
            total = __fmul_rn(total, factor);
    }

    DEVICE void raise_maximum(f32 top, f32 log2_scale) {
        scale(fast_exp2((largest - top) * log2_scale));
        largest = top;
    }

    // Takes in the first `count` of the others.
    template <u32 MOST> DEVICE void add(const Merged (&others)[MOST], i32 count, f32 log2_scale) {
        f32 top = largest;
        UNROLL for (const Merged& other : others)
            top = fmaxf(top, other.largest);
        raise_maximum(top, log2_scale);
        UNROLL for (i32 index = 0; index < i32(MOST); ++index) {
            const Merged& other = others[index];
            f32 weight = index < count ? fast_exp2((other.largest - top) * log2_scale) : 0.0f;
            sum = __fmaf_rn(other.sum, weight, sum);
            UNROLL for (u32 i = 0; i < 4; ++i)
                totals[i] = __fmaf_rn(other.totals[i], weight, totals[i]);
        }
    }

    // Joins those of the lanes that lie multiples of `width` apart.
    DEVICE void join_lanes(u32 width, f32 log2_scale) {
        f32 top = largest;
        NO_UNROLL for (u32 distance = width; distance < WARP_SIZE; distance *= 2)
            top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, distance));
        raise_maximum(top, log2_scale);
        NO_UNROLL for (u32 distance = width; distance < WARP_SIZE; distance *= 2) {
            sum += __shfl_xor_sync(ALL_LANES, sum, distance);
            UNROLL for (f32& total : totals)
                total += __shfl_xor_sync(ALL_LANES, total, distance);
        }
    }

    // As a part, or as final results.
    template <class Config> DEVICE void store(const Work& work, const QueryTile& tile, u32 row, u32 col) const {
        if (tile.part != WHOLE) {
            if (col == 0) *part_softmax(work.split, tile.part, row) = {largest, sum};
            u64 target = part_totals<Config>(work.split, tile.part, row) + col * sizeof(f32);
            *global_pointer<float4>(target) = {totals[0], totals[1], totals[2], totals[3]};
            return;
        }
        QueryRow at = Tiles<Config>::locate(work, tile, row);
        f32 factor = finish_row<Config>(work, tile.batch, at, largest, sum, col == 0);
        u32 pairs[2];
        UNROLL for (u32 i = 0; i < 2; ++i)
            pairs[i] = pack_pair<typename Config::Element>(totals[2 * i] * factor, totals[2 * i + 1] * factor);
        u64 target = row_address(work.out, tile.batch, at.head, at.token) + col * work.out.col_bytes;
        if (work.out_has_vectors) *global_pointer<uint2>(target) = {pairs[0], pairs[1]};
        else store_elements(work, target, pairs);
    }
};
