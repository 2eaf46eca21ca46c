// Restates a warp's BF16 queries as FP16, because E4M3 widens to FP16 in a quarter of the instructions.
#pragma once
#include "ptx/pairs.cuh"

// Scales the largest value to FP16's last binade. Values down to 2^-29 of that stay exact. Returns the factor that
// undoes the scaling, which is NaN unless all are finite.
template <u32 STEPS> DEVICE f32 restate_as_fp16(u32 (&queries)[STEPS][4]) {
    constexpr u32 SIGNS = 0x80008000, FRACTION_BITS = 7, BIAS = 127, FP16_BIAS = 15, LAST_BINADE = 30, NOT_FINITE = 255;
    u32 tops[4] = {};
    UNROLL for (u32 step = 0; step < STEPS; ++step) UNROLL
        for (u32 i = 0; i < 4; ++i) tops[i] = larger_bf16_magnitudes(tops[i], queries[step][i]);
    u32 top = larger_bf16_magnitudes(larger_bf16_magnitudes(tops[0], tops[1]), larger_bf16_magnitudes(tops[2], tops[3]))
              & ~SIGNS;
    u32 binade = __reduce_max_sync(ALL_LANES, larger(larger(top >> 16, top & 0xffff) >> FRACTION_BITS, LAST_BINADE));

    // Two factors make up a shift that no single BF16 can. The codes then lack only three bits of fraction.
    u32 shift = binade - LAST_BINADE;
    auto halving = [](u32 times) { return (BIAS - times << FRACTION_BITS) * 0x10001; };
    u32 first = halving(shift / 2), second = halving(shift - shift / 2);
    UNROLL for (u32 step = 0; step < STEPS; ++step) {
        UNROLL for (u32& pair : queries[step]) {
            u32 lowered = multiply_pair<bf16>(multiply_pair<bf16>(pair & ~SIGNS, first), second);
            pair = select_bits(SIGNS, pair, lowered << 3);
        }
    }
    return __uint_as_float(binade == NOT_FINITE ? 0x7fffffff : shift + FP16_BIAS << 23);
}
