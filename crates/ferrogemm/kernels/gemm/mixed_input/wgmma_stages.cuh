// The shared memory of a wide tile. In a stage, each of four feeding warps has a quarter of the
// weights and of the tokens as they came. Two more slots hold the tokens decoded, two lines each.
#pragma once
#include "gemm/mixed_input/dequantizer.cuh"
#include "ptx/wgmma.cuh"
#include "common/ring.cuh"

constexpr u32 FEEDERS = WARPGROUP_WARPS, DECODED_SLOTS = 2;

// A stage counts as filled once its tokens are decoded, and freeing it frees those too.
template <class K> struct WideStages : Ring<K::stages> {
    static constexpr u32 DECODED_BYTES = K::tile_cols * STAGE_K * sizeof(typename K::Compute);
    static constexpr u32 SLOTS_BYTES = DECODED_SLOTS * DECODED_BYTES + K::stages * FEEDERS * SLOT_BYTES<K>;

    u32 shared, decoded_slot = 0;

    DEVICE u32 decoded() const { return shared + decoded_slot * DECODED_BYTES; }
    DEVICE u32 weights(u32 feeder) const { return shared + DECODED_SLOTS * DECODED_BYTES + (this->slot * FEEDERS + feeder) * SLOT_BYTES<K>; }
    DEVICE u32 tokens(u32 feeder) const { return weights(feeder) + TOKENS_IN_SLOT<K>; }

    DEVICE void advance() {
        Ring<K::stages>::advance();
        decoded_slot = (decoded_slot + 1) % DECODED_SLOTS;
    }
};
