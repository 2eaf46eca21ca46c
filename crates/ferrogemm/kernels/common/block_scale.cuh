// The arithmetic of FP8 block scales. It gives the same bits as `ops/quantize/block_fp8/cpu.rs`.
#pragma once
#include "ptx/convert.cuh"

constexpr f32 SMALLEST_AMAX = 1e-4f;

// The largest magnitude of some values of type T. It compares bits, which rank NaN above
// infinity, because a floating-point maximum would drop a NaN.
template <class T> struct Amax {
    u32 bits = 0;

    DEVICE void include(T value) {
        if constexpr (is_same<T, f32>) bits = larger(bits, __float_as_uint(value) & 0x7fffffff);
        else bits = larger(bits, value.bits & 0x7fffu);
    }

    // Of packed values. Two of 16 bits are compared at once.
    template <u32 WORDS> static DEVICE Amax of(const u32 (&words)[WORDS]) {
        u32 largest = 0;
        UNROLL for (u32 word : words) {
            if constexpr (is_same<T, f32>) largest = larger(largest, word & 0x7fffffff);
            else if constexpr (FERROGEMM_ARCH < 900)
                largest = larger(largest, larger(word & 0x7fff, word >> 16 & 0x7fff));
            else asm("max.u16x2 %0, %0, %1;" : "+r"(largest) : "r"(word & 0x7fff7fff));
        }
        return {is_same<T, f32> ? largest : larger(largest & 0xffff, largest >> 16)};
    }

    // Merges each group of LANES lanes that lie STEP apart. The whole warp calls it.
    template <u32 LANES, u32 STEP = 1> DEVICE void merge_lanes() {
        UNROLL for (u32 distance = STEP; distance < LANES * STEP; distance *= 2)
            bits = larger(bits, __shfl_xor_sync(ALL_LANES, bits, distance));
    }

    DEVICE f32 value() const {
        if constexpr (is_same<T, f32>) return __uint_as_float(bits);
        else return to_f32(T{u16(bits)});
    }
};

// Values are multiplied by the reciprocal in FP32, then rounded to E4M3.
struct BlockScale {
    f32 scale;
    f32 reciprocal;

    template <class T> DEVICE static BlockScale of(Amax<T> amax, bool power_of_two) {
        constexpr f32 E4M3_MAX = 448.0f;
        constexpr u32 FRACTION = 0x7fffff, INFINITE = 0x7f800000, NOT_A_NUMBER = 0x7fc00000;
        const f32 largest = amax.value();
        u32 bits = __float_as_uint(__fdiv_rn(fmaxf(largest, SMALLEST_AMAX), E4M3_MAX));
        if (power_of_two) bits = (bits + FRACTION) & ~FRACTION;
        if (__float_as_uint(largest) >= INFINITE) bits = NOT_A_NUMBER;
        return {__uint_as_float(bits), __frcp_rn(__uint_as_float(bits))};
    }

    template <class T> DEVICE f32 apply(T value) const { return to_f32(value) * reciprocal; }
};
