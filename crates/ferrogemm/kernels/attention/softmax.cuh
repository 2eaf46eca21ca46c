// The online softmax of a warp's 16 rows, on the accumulators of either kind of MMA.
#pragma once
#include "attention/tile.cuh"
#include "common/fragment.cuh"
#include "ptx/convert.cuh"

// One MMA takes this much of the axis that it sums over.
constexpr u32 MMA_DEPTH = 16;

// Where BF16 was asked for, FP16 weights gain this many binades, to keep more of the small ones. With the slack of
// `raise_maximum_lazily`, they still fit.
constexpr u32 FP16_LOG2_GAIN = 10;

// The largest score starts at `LOWEST`, since a hidden score could not be subtracted from -inf.
constexpr f32 LOWEST = -0x1.fffffep127f;
DEVICE f32 hidden() { return __uint_as_float(0xff800000); }

DEVICE f32 fast_exp2(f32 value) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

// A soft cap multiplies the error of its tanh, and `tanh.approx` has only 11 bits. Near zero, the quotient has few too.
DEVICE f32 precise_tanh(f32 value) {
    constexpr f32 TWICE_LOG2_E = 2.8853900817779268f;
    f32 square = value * value, series = __fmaf_rn(value * square, __fmaf_rn(square, 2.0f / 15, -1.0f / 3), value);
    return square < 0x1p-6f ? series : 1.0f - __fdividef(2.0f, fast_exp2(value * TWICE_LOG2_E) + 1.0f);
}

// Applies the soft cap, or else the scale's sign.
template <class Config> DEVICE f32 adjusted(f32 score, const Work& work) {
    if constexpr (Config::has_cap) return precise_tanh(score * work.cap_factor);
    else return Config::negates ? -score : score;
}

// Which of a thread's two rows a value is in.
DEVICE constexpr u32 value_half(u32 value) { return value_row(value) / 8; }

// The four lanes that share a row.
DEVICE f32 across_row(f32 value, auto combine) {
    UNROLL for (u32 distance = 1; distance < 4; distance *= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

DEVICE f32 largest_in_row(f32 value) {
    return across_row(value, [](f32 a, f32 b) { return fmaxf(a, b); });
}

template <class Config> struct Softmax {
    static constexpr u32 SCORES = Config::tile_keys / 2;

    f32 largest[2] = {LOWEST, LOWEST};
    // This lane's part of the sum of weights.
    f32 sum[2] = {};

    static DEVICE void adjust(f32 (&scores)[SCORES], const Work& work) {
        UNROLL for (u32 i = 0; i < SCORES; ++i)
            scores[i] = adjusted<Config>(scores[i], work);
    }

    // Hides what the rows from `row` on cannot see of the keys from `key` on.
    static DEVICE void mask(f32 (&scores)[SCORES], const Work& work, const QueryTile& tile, i32 row, i32 key) {
        using Of = Tiles<Config>;
        adjust(scores, work);
        i32 reach = tile.reach + Of::token_of(work, tile, row) - key, keys = tile.keys - key;
        i32 last_reach = tile.reach + Of::token_of(work, tile, smaller<i32>(row + WARP_ROWS, tile.rows) - 1);
        bool has_start = Config::has_window && Of::window_start(work, last_reach) > key;
        if (smaller(reach, keys) >= i32(Config::tile_keys) && !has_start) return;
        // Hoisted out of the loop over keys, each row's limit would take a register.
        if constexpr (Config::gathers) asm volatile("" : "+r"(row));
        else asm volatile("" : "+r"(reach));
        i32 starts[2], ends[2];
        UNROLL for (u32 half = 0; half < 2; ++half) {
            i32 down = lane_row() + 8 * half;
            i32 own = Config::gathers ? tile.reach + Of::token_of(work, tile, row + down) - key : reach + down;
            starts[half] = Of::window_start(work, own + key) - key - lane_col();
            ends[half] = smaller(own, keys) - lane_col();
        }
        UNROLL for (u32 i = 0; i < SCORES; ++i) {
            i32 col = value_col(i);
            if (col >= ends[value_half(i)] || (Config::has_window && col < starts[value_half(i)])) scores[i] = hidden();
        }
    }

    // For sparse attention, where each lane knows whether one of 32 keys is present.
    static DEVICE void mask_absent(f32 (&scores)[SCORES], const Work& work, bool is_present) {
        static_assert(Config::tile_keys == WARP_SIZE);
        adjust(scores, work);
        u32 present = __ballot_sync(ALL_LANES, is_present);
        if (present == ALL_LANES) return;
        present >>= lane_col();
        UNROLL for (u32 i = 0; i < SCORES; ++i)
            if ((present >> value_col(i) & 1) == 0) scores[i] = hidden();
    }

    static DEVICE void lane_maximum(const f32 (&scores)[SCORES], f32 (&own)[2]) {
        // Two chains for each row halve the latency.
        f32 chains[4];
        UNROLL for (u32 i = 0; i < SCORES; ++i)
            chains[i % 4] = i < 4 ? scores[i] : fmaxf(chains[i % 4], scores[i]);
        UNROLL for (u32 half = 0; half < 2; ++half)
            own[half] = fmaxf(chains[2 * half], chains[2 * half + 1]);
    }

    DEVICE f32 move_maximum(u32 half, f32 updated, f32 log2_scale) {
        f32 shrinkage = fast_exp2((largest[half] - updated) * log2_scale);
        largest[half] = updated;
        sum[half] = __fmul_rn(sum[half], shrinkage);
        return shrinkage;
    }

    // Takes in new scores, and gives the factor that each row's earlier weights shrink by (the rescaling).
    DEVICE void raise_maximum(const f32 (&scores)[SCORES], f32 log2_scale, f32 (&shrinkage)[2]) {
        f32 own[2];
        lane_maximum(scores, own);
        UNROLL for (u32 half = 0; half < 2; ++half)
            shrinkage[half] = move_maximum(half, largest_in_row(fmaxf(largest[half], own[half])), log2_scale);
    }

    // The same, but a row keeps its maximum until a score passes it by `slack`. Most steps then need no shuffle.
    DEVICE void raise_maximum_lazily(const f32 (&scores)[SCORES], f32 log2_scale, f32 slack, f32 (&shrinkage)[2]) {
        f32 own[2], limits[2] = {__fadd_rd(largest[0], slack), __fadd_rd(largest[1], slack)};
        lane_maximum(scores, own);
        shrinkage[0] = shrinkage[1] = 1.0f;
        if (!__any_sync(ALL_LANES, own[0] > limits[0] || own[1] > limits[1])) return;
        UNROLL for (u32 half = 0; half < 2; ++half) {
            f32 top = largest_in_row(own[half]);
            shrinkage[half] = move_maximum(half, top > limits[half] ? top : largest[half], log2_scale);
        }
    }

    // Turns those scores into weights. One FMA would leave the rounding error of the scaled
    // maximum in the exponent, where it overflows the weights once scores are large.
    template <u32 LOG2_GAIN = 0> DEVICE void weigh(f32 (&scores)[SCORES], f32 log2_scale) {
        UNROLL for (u32 i = 0; i < SCORES; ++i) {
            f32 below = scores[i] - largest[value_half(i)];
            scores[i] = fast_exp2(LOG2_GAIN > 0 ? __fmaf_rn(below, log2_scale, LOG2_GAIN) : below * log2_scale);
            sum[value_half(i)] += scores[i];
        }
    }

    // Turns each lane's part of the sums into the whole.
    DEVICE Softmax summed() const {
        Softmax whole = *this;
        UNROLL for (u32 half = 0; half < 2; ++half)
            whole.sum[half] = across_row(sum[half], [](f32 a, f32 b) { return a + b; });
        return whole;
    }

    template <u32 TOTALS> static DEVICE void shrink(f32 (&totals)[TOTALS], const f32 (&shrinkage)[2]) {
        // Far into a sequence, most steps raise no row's maximum.
        if (__all_sync(ALL_LANES, shrinkage[0] == 1.0f && shrinkage[1] == 1.0f)) return;
        UNROLL for (u32 i = 0; i < TOTALS; ++i)
            totals[i] *= shrinkage[value_half(i)];
    }

    // Sixteen columns of accumulators lie just as the next MMA's left operand must.
    static DEVICE void pack(const f32 (&weights)[SCORES], u32 step, u32 (&words)[4]) {
        UNROLL for (u32 i = 0; i < 4; ++i)
            words[i] =
                pack_pair<typename Config::Multiplicand>(weights[8 * step + 2 * i], weights[8 * step + 2 * i + 1]);
    }
};
