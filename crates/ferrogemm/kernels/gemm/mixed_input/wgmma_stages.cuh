// The shared memory of the wgmma kernel. In a stage, each of four producer warps has a quarter of the weights
// and of the tokens as they came. Two more slots hold the tokens dequantized, two lines each.
#pragma once
#include "gemm/mixed_input/dequantizer.cuh"
#include "ptx/wgmma.cuh"
#include "common/ring.cuh"

constexpr u32 PRODUCER_WARPS = WARPGROUP_WARPS, DEQUANTIZED_SLOTS = 2;

// A stage counts as full once its tokens are dequantized, and freeing it frees those too.
template <class Config> struct WgmmaStages : Ring<Config::stages> {
    static constexpr u32 DEQUANTIZED_BYTES = Config::tile_cols * STAGE_K * sizeof(typename Config::Compute);
    static constexpr u32 SLOTS_BYTES =
        DEQUANTIZED_SLOTS * DEQUANTIZED_BYTES + Config::stages * PRODUCER_WARPS * SLOT_BYTES<Config>;

    u32 shared, dequantized_slot = 0;

    DEVICE u32 dequantized() const { return shared + dequantized_slot * DEQUANTIZED_BYTES; }
    DEVICE u32 weights(u32 producer) const {
        return shared + DEQUANTIZED_SLOTS * DEQUANTIZED_BYTES
               + (this->slot * PRODUCER_WARPS + producer) * SLOT_BYTES<Config>;
    }
    DEVICE u32 tokens(u32 producer) const { return weights(producer) + TOKENS_IN_SLOT<Config>; }

    DEVICE void advance() {
        Ring<Config::stages>::advance();
        dequantized_slot = (dequantized_slot + 1) % DEQUANTIZED_SLOTS;
    }
};
