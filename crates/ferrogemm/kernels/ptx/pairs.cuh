// Arithmetic on two 16-bit floats in one word. Subnormals count.
#pragma once
#include "common/types.cuh"

template <class T> DEVICE u32 multiply_add_pair(u32 a, u32 b, u32 c) {
    u32 result;
    if constexpr (is_same<T, bf16>) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    else asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// Before Hopper, BF16 has no plain product.
template <class T> DEVICE u32 multiply_pair(u32 a, u32 b) {
    constexpr u32 NEGATIVE_ZEROS = 0x80008000;
    return multiply_add_pair<T>(a, b, NEGATIVE_ZEROS);
}

template <class T, u32 COUNT> DEVICE void multiply_pairs(u32 (&pairs)[COUNT], u32 factors) {
    UNROLL for (u32& pair : pairs)
        pair = multiply_pair<T>(pair, factors);
}

template <class T> DEVICE u32 larger_pair(u32 a, u32 b) {
    u32 result;
    if constexpr (is_same<T, bf16>) asm("max.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    else asm("max.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
}

// The larger magnitudes, or NaN, with any signs.
DEVICE u32 larger_bf16_magnitudes(u32 a, u32 b) {
    u32 result;
    asm("max.NaN.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
}

// One half of a word. Unlike a shift, the assembler folds this into the instruction that uses it.
DEVICE u16 half_of(u32 word, u32 half) {
    u16 halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
    return halves[half];
}

// One half of a pair, in both. Written this way, the assembler folds it into the instruction that uses it.
DEVICE u32 twice(u32 pair, u32 half) {
    u32 result;
    if (half == 0)
        asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low}; }" : "=r"(result) : "r"(pair));
    else asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }" : "=r"(result) : "r"(pair));
    return result;
}

// The bits of `ones` where the mask is set, and those of `zeros` elsewhere, in one instruction.
DEVICE u32 select_bits(u32 mask, u32 ones, u32 zeros) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xe2;" : "=r"(result) : "r"(ones), "r"(mask), "r"(zeros));
    return result;
}
