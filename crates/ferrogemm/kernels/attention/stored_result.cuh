// One row's results over some of its keys, on their way through shared memory.
#pragma once
#include "attention/merged.cuh"

template <class Config> struct StoredResult {
    // The totals, and then the softmax. The padding keeps two rows in different banks.
    static constexpr u32 TOTAL_BYTES = Config::value_size * sizeof(f32), BYTES = TOTAL_BYTES + 64,
                         SENT_BYTES = TOTAL_BYTES + sizeof(float2);
    // Of four columns each.
    static constexpr u32 UNITS = Config::value_size / 4;

    u32 address;

    DEVICE u32 totals(u32 col) const { return address + col * sizeof(f32); }
    DEVICE u32 softmax() const { return address + TOTAL_BYTES; }

    // To this place in another block of the cluster.
    DEVICE void send(u32 rank, Barrier delivered, const Merged& unit, u32 col) const {
        send_to_block(rank, totals(col), delivered, unit.totals[0], unit.totals[1], unit.totals[2], unit.totals[3]);
        if (col == 0)
            send_to_block(rank, softmax(), delivered,
                          __float_as_uint(unit.largest) | u64(__float_as_uint(unit.sum)) << 32);
    }

    // One unit of the results `part(0)` to `part(count - 1)`.
    template <u32 MOST> static DEVICE Merged merged(u32 count, u32 col, f32 log2_scale, auto part) {
        Merged whole, parts[MOST];
        UNROLL for (u32 index = 0; index < MOST; ++index) {
            const StoredResult stored = part(smaller(index, count - 1));
            const float2 of_row = load_shared_f32x2(stored.softmax());
            const float4 totals = load_shared_f32x4(stored.totals(col));
            parts[index] = {of_row.x, of_row.y, {totals.x, totals.y, totals.z, totals.w}};
        }
        whole.add(parts, count, log2_scale);
        return whole;
    }
};
