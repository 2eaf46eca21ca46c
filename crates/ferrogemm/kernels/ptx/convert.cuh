// Conversions between FP32 and the low-precision formats. All round to nearest, ties to even.
#pragma once
#include "common/types.cuh"

DEVICE f32 to_f32(f32 value) { return value; }
DEVICE f32 to_f32(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }

DEVICE f32 to_f32(f16 value) {
    f32 converted;
    asm("cvt.f32.f16 %0, %1;" : "=f"(converted) : "h"(value.bits));
    return converted;
}

template <class T> DEVICE T round_to(f32 value) {
    T rounded;
    if constexpr (is_same<T, bf16>) asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(value));
    else if constexpr (is_same<T, f16>) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(value));
    else rounded = value;
    return rounded;
}

DEVICE u32 round_to_tf32(f32 value) {
    u32 bits = __float_as_uint(value);
    if constexpr (FERROGEMM_ARCH >= 900) asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
    else bits = (value != value ? 0x7fffffff : bits + 0xfff + (bits >> 13 & 1)) & ~0x1fff;
    return bits;
}

// Two 16-bit values in one word, `first` at the lower address.
template <class T> DEVICE u32 pack_pair(f32 first, f32 second) {
    static_assert(sizeof(T) == 2);
    u32 pair;
    if constexpr (is_same<T, bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

// For E5M2, and for cards without the instruction. Adding a power of two with the right last place leaves the
// rounded number of FP8 steps in the low bits of the sum.
template <class T> DEVICE u32 encode_fp8(f32 value) {
    constexpr bool IS_E4M3 = is_same<T, e4m3>;
    constexpr u32 EXPONENT = 0x7f800000, SMALLEST_NORMAL = (127 - (IS_E4M3 ? 6 : 14)) << 23,
                  DROPPED_BITS = IS_E4M3 ? 20 : 21;
    const f32 magnitude = fminf(fabsf(value), IS_E4M3 ? 448.0f : 57344.0f);
    const u32 binade = larger(__float_as_uint(magnitude) & EXPONENT, SMALLEST_NORMAL);
    const u32 steps = __float_as_uint(__fadd_rn(magnitude, __uint_as_float(binade + (DROPPED_BITS << 23)))) & 0x1f;
    const u32 code = ((binade - SMALLEST_NORMAL) >> DROPPED_BITS) + steps;
    return value != value ? 0x7f : code | (__float_as_uint(value) >> 24 & 0x80);
}

// Bytes 1 and 3 of a word as two FP16 values, for cards without the instruction. Moved down one
// bit, a code is the FP16 code of 1/256 of its value. Only a NaN carries into the free bit.
DEVICE u32 odd_e4m3_to_f16(u32 word) {
    constexpr u32 SIGNS = 0x80008000, FREE_BITS = 0x40004000, TWICE_256 = 0x5c005c00;
    const u32 magnitudes = word >> 1 & 0x3f803f80;
    u32 halves = magnitudes | ((magnitudes + 0x00800080) & FREE_BITS) | (word & SIGNS);
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(halves) : "r"(TWICE_256));
    return halves;
}

// Saturates at 448 and keeps NaN.
DEVICE u16 pack_e4m3_pair(f32 first, f32 second) {
    u16 pair;
    if constexpr (FERROGEMM_ARCH >= 890)
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
    else pair = encode_fp8<e4m3>(first) | encode_fp8<e4m3>(second) << 8;
    return pair;
}

// Two E4M3 values as two FP16 values, exactly and in the same order.
DEVICE u32 unpack_e4m3_pair(u16 pair) {
    u32 halves;
    if constexpr (FERROGEMM_ARCH >= 890) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
    else halves = odd_e4m3_to_f16(__byte_perm(pair, 0, 0x1100));
    return halves;
}

// As `__byte_perm`, but a selector's highest bit gives eight copies of the byte's own highest bit.
DEVICE u32 permute_bytes(u32 low, u32 high, u32 selectors) {
    u32 result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
    return result;
}
