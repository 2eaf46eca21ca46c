// Activations as a product reads them: floats, or E4M3 with an FP32 scale for each 128 or an E8M0 scale for each 32.
// The bits are those of `quantize/`, under the rule that rounds MX scales up.
#pragma once
#include "common/chunk.cuh"
#include "common/microscale.cuh"

// One thread's chunk of a row, and the scale of the block that it lies in.
template <class Value, class Scale, u32 CHUNK> struct ScaledChunk {
    static constexpr u32 BLOCK = is_same<Scale, e8m0> ? 32 : 128;

    Chunk<Value, CHUNK> values;
    Scale scale;

    // From `value(0)` to `value(CHUNK - 1)`, whose largest is `amax`. The whole warp calls it.
    template <class T> static DEVICE ScaledChunk of(Amax<T> amax, auto value) {
        const auto rounded = [&](auto number) { return Chunk<Value, CHUNK>::rounded(number); };
        if constexpr (!is_present<Scale>) {
            return {rounded([&](u32 i) { return to_f32(value(i)); }), {}};
        } else {
            amax.template merge_lanes<BLOCK / CHUNK>();
            if constexpr (is_same<Scale, e8m0>) {
                const Microscale scale = Microscale::mx<Value>(amax.value(), true);
                return {rounded([&](u32 i) { return __fmul_rn(to_f32(value(i)), scale.reciprocal); }), {scale.bits}};
            } else {
                const BlockScale scale = BlockScale::of(amax, false);
                return {rounded([&](u32 i) { return scale.apply(value(i)); }), scale.scale};
            }
        }
    }

    // `scales` is the address of the row's first.
    template <bool VECTORS>
    DEVICE void store(const GlobalMatrix<Value, VECTORS>& target, u32 row, u32 col, u64 scales, u64 scale_step) const {
        target.store(row, col, values);
        if constexpr (is_present<Scale>)
            if (target.contains(row, col) && col % BLOCK == 0)
                *global_pointer<Scale>(scales + col / BLOCK * scale_step) = scale;
    }
};
