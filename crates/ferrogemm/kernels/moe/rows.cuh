// The rows that a product reads: 16-bit values, or E4M3 with FP32 or E8M0 scales. They are padded to 16 values,
// so that every store is a whole vector.
#pragma once
#include "common/microscale.cuh"
#include "moe/slots.cuh"

// One thread's chunk of a row, and the scale of the block that it lies in.
template <class Config> struct RowChunk {
    using Row = typename Config::Row;
    using Scale = typename Config::Scale;
    static constexpr u32 CHUNK = Config::CHUNK, BLOCK = is_same<Scale, e8m0> ? 32 : SCALE_BLOCK;

    Chunk<Row, CHUNK> values;
    Scale scale;

    // From `value(0)` to `value(CHUNK - 1)`, whose largest is `amax`. The whole warp calls it.
    template <class T> static DEVICE RowChunk of(Amax<T> amax, auto value) {
        const auto rounded = [&](auto number) { return Chunk<Row, CHUNK>::rounded(number); };
        if constexpr (!is_present<Scale>) {
            return {rounded([&](u32 i) { return to_f32(value(i)); }), {}};
        } else {
            amax.template merge_lanes<BLOCK / CHUNK>();
            if constexpr (is_same<Scale, e8m0>) {
                const Microscale scale = Microscale::mx<Row>(amax.value(), true);
                return {rounded([&](u32 i) { return __fmul_rn(to_f32(value(i)), scale.reciprocal); }), {scale.bits}};
            } else {
                const BlockScale scale = BlockScale::of(amax, false);
                return {rounded([&](u32 i) { return scale.apply(value(i)); }), scale.scale};
            }
        }
    }

    // Into the row of the live slot `index`.
    DEVICE void store(const Parameters& parameters, const LiveSlots& slots, u32 index, u32 col) const {
        if (col >= parameters.cols) return;
        GlobalMatrix<Row, true>::of(parameters.target, 0, parameters.slots.rows, parameters.cols)
            .store(slots.rows[index], col, values);
        if (is_present<Scale> && col % BLOCK == 0)
            *global_pointer<Scale>(slots.scales[index] + col / BLOCK * parameters.target_scales.col_bytes) = scale;
    }
};
