// The scratch memory through which the parts of a split tile reach the merging kernel. Each block has two slots:
// for a tile that an earlier block began, and for one that it begins itself and a later block continues.
#pragma once
#include "attention/tile.cuh"

constexpr u32 BLOCK_SLOTS = 2;

// What a slot holds.
struct PartNote {
    i32 batch, head, token, phase, rows;
    // The block with the first part, how many parts there are, and which of them this is. None: the slot is unused.
    i32 first_block, parts, index;

    DEVICE void store(const Split& split, u32 slot) const {
        int4* words = global_pointer<int4>(split.notes + slot * sizeof(PartNote));
        words[0] = {batch, head, token, phase};
        words[1] = {rows, first_block, parts, index};
    }

    static DEVICE PartNote load(const Split& split, u32 slot) {
        const int4* words = global_pointer<int4>(split.notes + slot * sizeof(PartNote));
        int4 a = words[0], b = words[1];
        return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    }

    DEVICE u32 slot_of(const Split& split, u32 part) const {
        return (first_block + part * split.team.value) * BLOCK_SLOTS + (part == 0);
    }
};

static_assert(sizeof(PartNote) == 32);

// A row's largest score and its sum of weights.
DEVICE float2* part_softmax(const Split& split, u32 slot, u32 row) {
    return global_pointer<float2>(split.softmaxes + (slot * split.part_rows + row) * sizeof(float2));
}

// Its weighted values, not normalised.
template <class Config> DEVICE u64 part_totals(const Split& split, u32 slot, u32 row) {
    return split.totals + u64(slot * split.part_rows + row) * (Config::value_size * sizeof(f32));
}
