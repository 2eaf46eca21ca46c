// The one pipeline: a ring of slots, each with a barrier for "filled" and one for "free again".
#pragma once
#include "ptx/barrier.cuh"

// Every participant keeps its own copy and steps through the same slots in the same order.
template <u32 SLOTS> struct Ring {
    static constexpr u32 BYTES = 2 * SLOTS * Barrier::BYTES;
    u32 barriers;
    u32 slot = 0;
    u32 parity = 0;

    // Called by one thread: the hardware would take the lanes of a warp one by one, more slowly.
    DEVICE void init(u32 fill_arrivals, u32 free_arrivals) const {
        UNROLL for (u32 index = 0; index < SLOTS; ++index) {
            Ring{barriers, index}.filled().init(fill_arrivals);
            Ring{barriers, index}.freed().init(free_arrivals);
        }
    }

    DEVICE Barrier filled() const { return {barriers + slot * Barrier::BYTES}; }
    DEVICE Barrier freed() const { return {barriers + (SLOTS + slot) * Barrier::BYTES}; }

    DEVICE bool is_filled() const { return filled().has_passed(parity); }
    DEVICE void wait_until_filled() const { filled().wait(parity); }
    // A fresh barrier passes a wait on the opposite parity, so the first lap does not block.
    DEVICE void wait_until_free() const { freed().wait(parity ^ 1); }

    // One arrival for the whole warp, in each of the cluster's first `BLOCKS` blocks.
    template <u32 BLOCKS = 1> DEVICE void release() const {
        __syncwarp();
        if (lane_index() >= BLOCKS) return;
        if constexpr (BLOCKS == 1) freed().arrive();
        else freed().arrive_in_block(lane_index());
    }

    DEVICE void advance() {
        bool wraps = slot == SLOTS - 1;
        slot = wraps ? 0 : slot + 1;
        parity ^= wraps;
    }
};
