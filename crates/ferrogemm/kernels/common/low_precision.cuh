// FP8, FP4, INT4 and E8M0 codes to and from 16-bit and 32-bit floats.
#pragma once
#include "common/chunk.cuh"
#include "ptx/pairs.cuh"

template <class T> constexpr bool is_fp4 = is_same<T, e2m1x2>;
template <class T> constexpr bool is_int4 = is_same<T, i4x2>;
template <class T> constexpr bool has_4_bits = is_fp4<T> || is_int4<T>;
template <class T> constexpr u32 VALUES_PER_ELEMENT = has_4_bits<T> ? 2 : 1;

// The zero point of INT4 that stores none, and the largest code.
constexpr u32 INT4_MIDDLE = 8, INT4_LARGEST = 15;

// Stands for every type of one byte where only bits are moved.
using Byte = e4m3;
template <class T, u32 COUNT> using Codes = Chunk<Byte, COUNT / VALUES_PER_ELEMENT<T>>;

// Half of a pair of FP16 values.
DEVICE f32 half_to_f32(u32 pair, u32 half) { return to_f32(f16{u16(pair >> half * 16)}); }

DEVICE f32 to_f32(e4m3 value) { return half_to_f32(unpack_e4m3_pair(value.bits), 0); }

DEVICE f32 to_f32(e8m0 scale) {
    // Code 0 is a subnormal. Code 255 would be infinity, which times zero is the NaN it stands for.
    const f32 power = fmaxf(__uint_as_float(u32(scale.bits) << 23), 0x1p-127f);
    return __fmaf_rn(power, 0.0f, power);
}

// Moves `codes` up by one FP4 code and puts that of `value` below. A code is a concave function of
// the magnitude, so it is the least of its three lines. From 2^23 on, each sum rounds to an integer.
DEVICE u32 push_e2m1(u32 codes, f32 value) {
    constexpr f32 ANCHOR = 1 << 23;
    const f32 magnitude = fabsf(value);
    const f32 code = fminf(fminf(__fmaf_rn(magnitude, 2.0f, ANCHOR), __fadd_rn(magnitude, ANCHOR + 2)),
                           fminf(__fmaf_rn(magnitude, 0.5f, ANCHOR + 4), ANCHOR + 7));
    return __funnelshift_l(__float_as_uint(value), codes, 1) * 8 + (__float_as_uint(code) - __float_as_uint(ANCHOR));
}

// Rounds the FP32 values `value(0)` to `value(COUNT - 1)`.
template <class T, u32 COUNT, class F> DEVICE Codes<T, COUNT> encode(F value) {
    if constexpr (is_same<T, e4m3>) return Codes<T, COUNT>::rounded(value);
    Codes<T, COUNT> codes;
    UNROLL for (u32 step = 0; step < COUNT; ++step) {
        const u32 index = COUNT - 1 - step;
        if constexpr (is_fp4<T>) codes.words[index / 8] = push_e2m1(codes.words[index / 8], value(index));
        else codes.words[index / 4] |= encode_fp8<T>(value(index)) << index % 4 * 8;
    }
    return codes;
}

// Eight FP4 codes as pairs of 16-bit floats, where pair i has values i and i + 4. Bits only move into
// place, two codes at a time, so the results are 2^-14 of the values in FP16 and 2^-126 in BF16.
template <class T> DEVICE void spread_fp4(u32 (&pairs)[4], u32 codes) {
    if constexpr (is_same<T, bf16>) {
        constexpr u32 SIGNS = 0x88008800, KEPT = 0x81c081c0;
        const u32 low = select_bits(SIGNS, codes << 8, codes << 2), high = select_bits(SIGNS, codes, codes >> 6);
        pairs[0] = low << 4 & KEPT, pairs[1] = low & KEPT, pairs[2] = high << 4 & KEPT, pairs[3] = high & KEPT;
    } else {
        constexpr u32 SIGNS = 0x80808080, KEPT = 0x8e008e00;
        const u32 even = select_bits(SIGNS, codes << 4, codes << 1), odd = select_bits(SIGNS, codes, codes >> 3);
        pairs[0] = even << 8 & KEPT, pairs[1] = odd << 8 & KEPT, pairs[2] = even & KEPT, pairs[3] = odd & KEPT;
    }
}

// The same for the two codes of one sign-extended byte, in their order. The products put copies of it where a code's
// magnitude or sign belongs, and the sums keep each copy from borrowing from the next.
template <class T> DEVICE u32 spread_fp4_byte(u32 byte) {
    if constexpr (is_same<T, bf16>) return (byte * 0x40040 + 0x2000 | byte * 0x1000 + 0x80000) & 0x81c081c0;
    else return select_bits(0xe00, byte << 9, byte * 0x201000 + 0x80000) & 0x8e008e00;
}

constexpr f32 FP4_IN_F16_DIVISOR = 1 << 14;

// Whole numbers up to 255 need no conversion to be 16-bit floats. In FP16 they go into the fraction of 1024. BF16 has no
// such room, but read as they are they count steps of 2^-133, of which one product makes steps of 2^-6.
constexpr u32 TWICE_1024_IN_F16 = 0x64006400;
constexpr f32 INT4_IN_BF16_DIVISOR = 1 << 6;

// What `spread_int4` adds to the codes in the low and in the high halves of bytes.
struct Int4Offsets {
    u32 of_low, of_high;

    // `zero_points` has one in each half, and so do the offsets.
    template <class T> static DEVICE Int4Offsets of(u32 zero_points) {
        constexpr u32 SIGNS = 0x80008000, TWICE_MINUS_TWO_TO_127 = 0xff00ff00, TWICE_ONE = 0x3c003c00,
                      TWICE_960 = 0x63806380;
        if constexpr (is_same<T, bf16>) {
            const u32 offsets = multiply_pair<bf16>(zero_points, TWICE_MINUS_TWO_TO_127);
            return {offsets, offsets};
        } else {
            const u32 offsets = zero_points | TWICE_1024_IN_F16 | SIGNS;
            return {offsets, multiply_add_pair<f16>(offsets, TWICE_ONE, TWICE_960)};
        }
    }

    // Those of a zero point of 8: -1/8 in BF16, and -1032 and -72 in FP16.
    template <class T> static DEVICE Int4Offsets of_middle() {
        return {is_same<T, bf16> ? 0xbe00be00 : 0xe408e408, is_same<T, bf16> ? 0xbe00be00 : 0xd480d480};
    }
};

// The INT4 codes in the low or the high four bits of each half's first byte, less their zero point, exactly. High ones
// stay where they are, and a smaller factor makes up for that. In BF16 the results are 2^-6 of the values.
template <class T> DEVICE u32 int4_pair(u32 bytes, bool is_high, Int4Offsets offsets) {
    constexpr bool IS_BF16 = is_same<T, bf16>;
    // Twice 2^127 and 2^123, or twice 1 and 1/16.
    constexpr u32 LOW_FACTOR = IS_BF16 ? 0x7f007f00 : 0x3c003c00, HIGH_FACTOR = IS_BF16 ? 0x7d007d00 : 0x2c002c00;
    const u32 mask = is_high ? 0x00f000f0 : 0x000f000f;
    const u32 bits = IS_BF16 ? bytes & mask : select_bits(mask, bytes, TWICE_1024_IN_F16);
    return multiply_add_pair<T>(bits, is_high ? HIGH_FACTOR : LOW_FACTOR, is_high ? offsets.of_high : offsets.of_low);
}

// Eight such codes, in the order of `spread_fp4`.
template <class T> DEVICE void spread_int4(u32 (&pairs)[4], u32 codes, Int4Offsets offsets) {
    UNROLL for (u32 pair = 0; pair < 4; ++pair)
        pairs[pair] = int4_pair<T>(codes >> pair / 2 * 8, pair % 2, offsets);
}

// The two of one byte, in their order.
template <class T> DEVICE u32 spread_int4_byte(u32 byte, Int4Offsets offsets) {
    return int4_pair<T>(byte * 0x1001, false, offsets);
}

// Eight FP8 codes as pairs of FP16, exactly and in the same order.
template <class T> DEVICE void fp8_to_f16(u32 (&pairs)[4], const u32* words) {
    UNROLL for (u32 pair = 0; pair < 4; ++pair) {
        if constexpr (is_same<T, e4m3>) pairs[pair] = unpack_e4m3_pair(words[pair / 2] >> pair % 2 * 16);
        else pairs[pair] = __byte_perm(words[pair / 2], 0, pair % 2 == 0 ? 0x1404 : 0x3424);
    }
}

// From 2^23 on, a float's last bits are whole numbers.
DEVICE f32 int4_value_of(const u32* words, u32 index, u32 zero_point) {
    constexpr u32 TWO_TO_23 = 0x4b000000;
    const u32 code = words[index / 8] >> index % 8 * 4 & INT4_LARGEST;
    return __uint_as_float(TWO_TO_23 | code) - __uint_as_float(TWO_TO_23 | zero_point);
}

// The value of one of some codes. The compiler shares the work among neighbours.
template <class T> DEVICE f32 value_of(const u32* words, u32 index) {
    u32 pairs[4];
    if constexpr (is_fp4<T>) {
        spread_fp4<f16>(pairs, words[index / 8]);
        return half_to_f32(pairs[index % 4], index / 4 % 2) * FP4_IN_F16_DIVISOR;
    } else {
        fp8_to_f16<T>(pairs, words + index / 8 * 2);
        return half_to_f32(pairs[index / 2 % 4], index % 2);
    }
}
