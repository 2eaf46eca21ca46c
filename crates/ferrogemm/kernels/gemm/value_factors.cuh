// The scales and zero points of one row and stage, as what multiplies or offsets its values in 16 bits.
#pragma once
#include "common/low_precision.cuh"
#include "gemm/scale_entries.cuh"
#include "ptx/shared.cuh"

// What dequantized values lack. It keeps NVFP4's largest scale finite.
template <class S, class Compute>
constexpr f32 DEQUANTIZING_DIVISOR =
    is_same<typename S::Scale, e4m3>                      ? (is_same<Compute, bf16> ? 1 << 8 : 1 << 7)
    : is_fp4<typename S::Values> && is_same<Compute, f16> ? FP4_IN_F16_DIVISOR
    : is_int4<typename S::Values> && is_same<Compute, bf16>
        ? INT4_IN_BF16_DIVISOR
        : 1;

// Whether the warp has no E8M0 scale above one, as in any trained model. The whole warp calls it.
DEVICE bool are_small_scales(u32 codes) { return __all_sync(ALL_LANES, (codes & 0x80808080) == 0); }

// Of two of a word's four E8M0 scales, in BF16.
template <bool SMALL_SCALES> DEVICE u32 mx_factors(u32 codes, u32 half) {
    const u32 exponents = __byte_perm(codes, 0, half == 0 ? 0x4140 : 0x4342);
    // Small scales have room for the 2^126 that FP4 needs, which saves a product for each pair.
    if (SMALL_SCALES) return (exponents + 126 * 0x10001) << 7;
    // As in `to_f32`: code 0 is a subnormal, and code 255 becomes NaN.
    const u32 powers = larger_pair<bf16>(exponents << 7, 0x00400040);
    return multiply_add_pair<bf16>(powers, 0, powers);
}

// Of two of a word's four E4M3 scales.
template <class Compute> DEVICE u32 nv_factors(u32 codes, u32 half) {
    const u32 halves = unpack_e4m3_pair(codes >> half * 16);
    constexpr u32 TWICE_128 = 0x58005800;
    if constexpr (is_same<Compute, bf16>)
        return pack_pair<bf16>(half_to_f32(halves, 0) * 0x1p118f, half_to_f32(halves, 1) * 0x1p118f);
    else return multiply_pair<f16>(halves, TWICE_128);
}

// Of one of a word's four zero points. Two neighbouring groups share the work.
template <class S, class Compute> DEVICE Int4Offsets int4_offsets(u32 zero_points, u32 group) {
    if constexpr (is_present<typename S::ZeroPoint>) {
        const auto both = Int4Offsets::of<Compute>(__byte_perm(zero_points, 0, group < 2 ? 0x4140 : 0x4342));
        return {twice(both.of_low, group % 2), twice(both.of_high, group % 2)};
    } else {
        return Int4Offsets::of_middle<Compute>();
    }
}

// A row's entries, with the stage's first in the lowest bits. Only some have a second word.
template <class Entries> DEVICE void read_entries(u32& first, u32& second, u32 address, u32 stage) {
    if constexpr (Entries::ROW_WORDS == 2) {
        const float2 words = load_shared_f32x2(address);
        first = __float_as_uint(words.x), second = __float_as_uint(words.y);
    } else if constexpr (Entries::ROW_WORDS == 1) {
        first = __float_as_uint(load_shared_f32(address)) >> 8 * Entries::first_byte(stage);
    }
}
