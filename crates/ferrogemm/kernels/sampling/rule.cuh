// A row's options, and its scores as weights. Every rounding is spelled out, and `rule.rs` has the same bits.
#pragma once
#include "sampling/philox.cuh"
#include "sampling/row.cuh"

constexpr bool ARE_LOGITS = Config::ARE_LOGITS;
// The weight of a reference.
constexpr f32 UNIT = 0x1p24f;
// References of probabilities are no smaller, so that they have an inverse.
constexpr f32 TINY = 0x1p-100f;
constexpr f32 LARGEST_FLOAT = 0x1.fffffep127f, SMALLEST_NORMAL = 0x1p-126f;

// The least score that is ever allowed.
constexpr f32 LOWEST = ARE_LOGITS ? -LARGEST_FLOAT : 0x1p-149f;

DEVICE Key lowest_key() { return key_of(LOWEST, ~0u); }

// 2^(24 + exponent) within 3e-7, for exponents from -64 to 0. `ex2` is not defined to the bit.
DEVICE f32 scaled_power_of_two(f32 exponent) {
    constexpr f32 ROUNDER = 0x1.8p23f + 24;
    constexpr f32 TERMS[] = {0.009671513f, 0.055507336f, 0.24022242f, 0.693147f, 1};
    const f32 rounded = __fadd_rn(exponent, ROUNDER), rest = __fsub_rn(exponent, __fsub_rn(rounded, ROUNDER));
    f32 power = 0.0013264727f;
    UNROLL for (f32 term : TERMS)
        power = __fmaf_rn(power, rest, term);
    return __uint_as_float(__float_as_uint(power) + (__float_as_uint(rounded) << 23));
}

// What weights are relative to, among scores up to `largest`.
DEVICE f32 reference_for(f32 largest) {
    return ARE_LOGITS ? largest : __uint_as_float(__float_as_uint(fmaxf(largest, TINY)) & 0x7f800000);
}

struct Rule {
    // From a difference of logits to a power of two.
    f32 scale;
    // Zero leaves all tokens, and one is greedy.
    u32 top_k;
    f32 top_p, min_p;
    u32 is_joint;

    static DEVICE Rule of(const Parameters& parameters, u32 row) {
        // No load waits for another.
        const auto read = [row]<class T>(const Strided& by_row, T number) {
            return by_row.address ? element<T>(by_row, 0, 0, row) : number;
        };
        const f32 temperature = read(parameters.temperatures, parameters.temperature);
        const f32 top_p = read(parameters.top_ps, parameters.top_p), min_p = read(parameters.min_ps, parameters.min_p);
        u32 top_k = read(parameters.top_ks, parameters.top_k);
        if (read(parameters.upper_top_ks, 0u) != 0 || top_k >= parameters.vocabulary) top_k = 0;
        if (!(temperature > 0) || top_p <= 0) top_k = 1;
        const f32 scale = ARE_LOGITS ? __fdiv_rn(1.442695f, temperature) : 0;
        return {fminf(fmaxf(scale, SMALLEST_NORMAL), LARGEST_FLOAT), top_k, top_p, fminf(fmaxf(min_p, 0), 1),
                parameters.is_joint};
    }

    DEVICE bool has_top_p() const { return top_p < 1; }
    DEVICE bool sorts() const { return top_k != 0 && top_k <= Config::MOST_SORTED; }

    DEVICE bool may_reject() const { return has_top_p() || min_p > 0; }
    DEVICE bool may_reweigh() const { return !sorts() && (top_k != 0 || may_reject()); }

    // Whether the draw needs the mass of every group.
    DEVICE bool weighs_all() const { return top_k == 0 || (top_k > 1 && is_joint && has_top_p()); }

    // Under a half, or NaN, for a score that is never allowed.
    DEVICE f32 weight(f32 score, f32 reference) const {
        if constexpr (ARE_LOGITS) return scaled_power_of_two(fmaxf(__fmul_rn(__fsub_rn(score, reference), scale), -64));
        else return __fmul_rn(score, __uint_as_float((278u << 23) - __float_as_uint(reference)));
    }

    // A token's weight within its group. Those of a group sum to less than 2^31.
    DEVICE u32 points(f32 score, f32 reference) const { return __float2uint_rn(weight(score, reference)); }

    // Mass is relative to the row's `best` score, and a row's sums to less than 2^63.
    DEVICE u64 mass_of_token(f32 score, f32 best) const {
        return __float2ull_rz(__fmul_rn(weight(score, reference_for(best)), 0x1p18f));
    }

    // Never less for more points.
    DEVICE u64 mass_of_points(u32 points, f32 largest, f32 best) const {
        const f32 each = __fmul_rn(weight(reference_for(largest), reference_for(best)), 0x1p-6f);
        return __float2ull_rz(__fmul_rn(__uint2float_rn(points), each));
    }

    // That of one point, within 2e-6.
    DEVICE f32 rough_mass_of_point(f32 largest, f32 best) const {
        if constexpr (ARE_LOGITS) return exp2f(fmaxf((largest - best) * scale, -64)) * 0x1p18f;
        else return weight(reference_for(largest), reference_for(best)) * 0x1p-6f;
    }

    // A token is in the nucleus if those before it have less than this.
    DEVICE u64 nucleus(u64 mass) const {
        return has_top_p() ? larger(fraction_of(mass, __float2ull_rz(__fmul_rn(top_p, 0x1p64f))), 1ull) : ~0ull;
    }

    DEVICE bool passes_min_p(f32 score, f32 best) const {
        const f32 reference = reference_for(best);
        return min_p == 0 || weight(score, reference) >= __fmul_rn(min_p, weight(best, reference));
    }
};
