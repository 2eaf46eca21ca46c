// The arithmetic of MX and NVFP4 scales. It gives the same bits as `ops/quantize/microscale/cpu.rs`.
#pragma once
#include "common/block_scale.cuh"
#include "common/low_precision.cuh"

constexpr f32 E2M1_MAX = 6.0f;
constexpr u32 F32_INFINITE = 0x7f800000, F32_NAN = 0x7fc00000;

// A block's scale, and what its values are multiplied by. Both are NaN in a spoilt block.
struct Microscale {
    u8 bits;
    f32 reciprocal;

    template <class Values> DEVICE static Microscale mx(f32 amax, bool rounds_up) {
        constexpr u32 FRACTION = 0x7fffff;
        const u32 largest = __float_as_uint(is_fp4<Values> ? E2M1_MAX : is_same<Values, e4m3> ? 448.0f : 57344.0f);
        const u32 magnitude = __float_as_uint(amax);
        // The sum carries into the exponent exactly if the block's fraction is the larger.
        const u32 exponent = (magnitude + (rounds_up ? FRACTION - (largest & FRACTION) : 0)) >> 23;
        const u32 bits = larger(i32(exponent + 127 - (largest >> 23)), 0);
        // With an early return here, NVRTC 12.9 and 13.0 never finish some callers.
        const bool is_spoilt = magnitude >= F32_INFINITE;
        return {u8(is_spoilt ? 0xff : bits), __uint_as_float(is_spoilt ? F32_NAN : (254 - bits) << 23)};
    }

    DEVICE static Microscale nv(f32 amax, f32 of_tensor) {
        constexpr f32 SMALLEST = 1.0f / 512;
        const e4m3 scale{u8(pack_e4m3_pair(fmaxf(__fdiv_rn(__fdiv_rn(amax, E2M1_MAX), of_tensor), SMALLEST), 0.0f))};
        const f32 reciprocal = __frcp_rn(__fmul_rn(to_f32(scale), of_tensor));
        if (larger(__float_as_uint(amax), __float_as_uint(reciprocal) & 0x7fffffff) >= F32_INFINITE)
            return {0x7f, __uint_as_float(F32_NAN)};
        return {scale.bits, reciprocal};
    }

    // Scales and rounds `value(0)` to `value(COUNT - 1)`. FP4 has no NaN, and gets zeros instead.
    template <class Values, u32 COUNT, class F> DEVICE Codes<Values, COUNT> apply(F value) const {
        auto codes = encode<Values, COUNT>([&](u32 index) { return __fmul_rn(to_f32(value(index)), reciprocal); });
        if (is_fp4<Values> && reciprocal != reciprocal) codes = {};
        return codes;
    }
};
