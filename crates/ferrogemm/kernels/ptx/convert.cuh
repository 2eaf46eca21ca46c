// Conversions between FP32 and the narrow formats. All round to nearest, ties to even.
#pragma once
#include "common/types.cuh"

DEVICE f32 to_f32(f32 value) { return value; }
DEVICE f32 to_f32(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }

DEVICE f32 to_f32(f16 value) {
    f32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
}

template <class T> DEVICE T round_to(f32 value) {
    T narrow;
    if constexpr (is_same<T, bf16>) asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(value));
    else if constexpr (is_same<T, f16>) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(value));
    else narrow = value;
    return narrow;
}

DEVICE u32 round_to_tf32(f32 value) {
    u32 bits;
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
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

// Saturates at 448 and keeps NaN.
DEVICE u16 pack_e4m3_pair(f32 first, f32 second) {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
    return pair;
}

// Two E4M3 values as two FP16 values, exactly and in the same order.
DEVICE u32 unpack_e4m3_pair(u16 pair) {
    u32 halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
    return halves;
}
