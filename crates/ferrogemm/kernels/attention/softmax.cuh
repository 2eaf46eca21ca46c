// The online softmax of a warp's 16 rows, on the accumulators of either kind of MMA.
#pragma once
#include "attention/schedule.cuh"
#include "common/fragment.cuh"
#include "ptx/convert.cuh"

// One MMA takes this much of the axis that it sums over.
constexpr u32 MMA_DEPTH = 16;

DEVICE f32 fast_exp2(f32 value) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

// Which of a thread's two rows a value is in.
DEVICE constexpr u32 value_half(u32 value) { return value_row(value) / 8; }

// The four lanes that share a row.
DEVICE f32 across_row(f32 value, auto combine) {
    UNROLL for (u32 distance = 1; distance < 4; distance *= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

template <class Config> struct Softmax {
    static constexpr u32 SCORES = Config::tile_keys / 2, TOTALS = Config::head_size / 2;
    // Not -inf, which a hidden score could not be subtracted from.
    static constexpr f32 LOWEST = -0x1.fffffep127f;

    f32 largest[2] = {LOWEST, LOWEST};
    // This lane's part of the sum of weights.
    f32 sum[2] = {};

    // Applies the scale's sign, and hides what the rows from `row` on cannot see of the keys from `key` on.
    static DEVICE void mask(f32 (&scores)[SCORES], const QueryTile& tile, i32 row, i32 key) {
        if constexpr (Config::negates) {
            UNROLL for (u32 i = 0; i < SCORES; ++i)
                scores[i] = -scores[i];
        }
        i32 reach = tile.reach + row - key, keys = tile.keys - key;
        if (smaller(reach, keys) >= i32(Config::tile_keys)) return;
        // Hoisted out of the loop over keys, each row's limit would take a register.
        asm volatile("" : "+r"(reach));
        i32 ends[2];
        UNROLL for (u32 half = 0; half < 2; ++half)
            ends[half] = smaller<i32>(reach + lane_row() + 8 * half, keys) - lane_col();
        UNROLL for (u32 i = 0; i < SCORES; ++i)
            if (i32(value_col(i)) >= ends[value_half(i)]) scores[i] = __uint_as_float(0xff800000);
    }

    // Takes in new scores, and gives the factor that each row's earlier weights shrink by (the rescaling).
    DEVICE void raise_maximum(const f32 (&scores)[SCORES], f32 log2_scale, f32 (&shrinkage)[2]) {
        // Two chains for each row halve the latency.
        f32 chains[4];
        UNROLL for (u32 i = 0; i < SCORES; ++i)
            chains[i % 4] = i < 4 ? scores[i] : fmaxf(chains[i % 4], scores[i]);
        UNROLL for (u32 half = 0; half < 2; ++half) {
            f32 own = fmaxf(largest[half], fmaxf(chains[2 * half], chains[2 * half + 1]));
            f32 updated = across_row(own, [](f32 a, f32 b) { return fmaxf(a, b); });
            shrinkage[half] = fast_exp2((largest[half] - updated) * log2_scale);
            largest[half] = updated;
            sum[half] = __fmul_rn(sum[half], shrinkage[half]);
        }
    }

    // Turns those scores into weights. One FMA would leave the rounding error of the scaled
    // maximum in the exponent, where it overflows the weights once scores are large.
    DEVICE void weigh(f32 (&scores)[SCORES], f32 log2_scale) {
        UNROLL for (u32 i = 0; i < SCORES; ++i) {
            scores[i] = fast_exp2((scores[i] - largest[value_half(i)]) * log2_scale);
            sum[value_half(i)] += scores[i];
        }
    }

    static DEVICE void shrink(f32 (&totals)[TOTALS], const f32 (&shrinkage)[2]) {
        // Far into a sequence, most steps raise no row's maximum.
        if (__all_sync(ALL_LANES, shrinkage[0] == 1.0f && shrinkage[1] == 1.0f)) return;
        UNROLL for (u32 i = 0; i < TOTALS; ++i)
            totals[i] *= shrinkage[value_half(i)];
    }

    // Sixteen columns of accumulators lie just as the next MMA's left operand must.
    static DEVICE void pack(const f32 (&weights)[SCORES], u32 step, u32 (&words)[4]) {
        UNROLL for (u32 i = 0; i < 4; ++i)
            words[i] = pack_pair<typename Config::Element>(weights[8 * step + 2 * i], weights[8 * step + 2 * i + 1]);
    }
};
