// Restates FP4 codes, times a small power of two, as E4M3.
#pragma once
#include "common/low_precision.cuh"
#include "ptx/convert.cuh"

constexpr u32 EVERY_BYTE = 0x01010101;
constexpr u32 E8M0_ONE = 127;

// Makes 2^(step - 1) times the FP4 values, for steps from -4 to 7.
struct Fp4Table {
    // The eight magnitudes, negated.
    u32 low, high;

    DEVICE explicit Fp4Table(u32 step) : low(step * 0x08080800 + 0xb4b0a880), high(step * 0x08080808 + 0xc4c0bcb8) {}

    // One in every byte. The assembler would move a constant into a register anew for each use.
    static DEVICE u32 kept_ones() { return kept(EVERY_BYTE + (threadIdx.x >> 10)); }

    // Of the four lowest codes.
    DEVICE u32 convert(u32 codes, u32 ones) const { return convert(codes, codes & 0x7777, ones); }

    DEVICE uint2 convert_eight(u32 codes, u32 ones) const {
        const u32 magnitudes = codes & 0x77777777;
        return {convert(codes, magnitudes, ones), convert(codes >> 16, magnitudes >> 16, ones)};
    }

private:
    // A code's sign makes the second look-up give zero.
    DEVICE u32 convert(u32 codes, u32 magnitudes, u32 ones) const {
        return permute_bytes(low, high, magnitudes) - 0x80 * permute_bytes(ones, ones, codes);
    }
};

// A block of zeros may have any finite scale.
DEVICE bool needs_scale(int4 codes, u32 scale) {
    return ((codes.x | codes.y | codes.z | codes.w) & 0x77777777) != 0 || scale == 0xff;
}

// An E8M0 code that totals can count in. Further out, a change of unit could take them out of FP32's range.
DEVICE u32 nearest_safe_unit(i32 code) { return clamp<i32>(code, E8M0_ONE - 40, E8M0_ONE + 16); }
