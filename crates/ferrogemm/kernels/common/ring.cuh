// The one producer-consumer pipeline: a ring of slots, each with a full barrier and an empty barrier.
#pragma once
#include "ptx/barrier.cuh"

// Every participant keeps its own copy and steps through the same slots in the same order.
template <u32 SLOTS> struct Ring {
    static constexpr u32 BYTES = 2 * SLOTS * Barrier::BYTES;
    u32 barriers;
    u32 slot = 0;
    u32 parity = 0;

    // Called by one thread: the hardware would take the lanes of a warp one by one, more slowly.
    DEVICE void init(u32 full_arrivals, u32 empty_arrivals) const {
        UNROLL for (u32 index = 0; index < SLOTS; ++index) {
            Ring{barriers, index}.full_barrier().init(full_arrivals);
            Ring{barriers, index}.empty_barrier().init(empty_arrivals);
        }
    }

    DEVICE Barrier full_barrier() const { return {barriers + slot * Barrier::BYTES}; }
    DEVICE Barrier empty_barrier() const { return {barriers + (SLOTS + slot) * Barrier::BYTES}; }

    DEVICE bool is_full() const { return full_barrier().has_passed(parity); }
    DEVICE void wait_until_full() const { full_barrier().wait(parity); }
    // A fresh barrier passes a wait on the opposite parity, so the first lap does not block.
    DEVICE void wait_until_empty() const { empty_barrier().wait(parity ^ 1); }

    // One arrival for the whole warp, in each of the cluster's first `BLOCKS` blocks.
    template <u32 BLOCKS = 1> DEVICE void release() const {
        __syncwarp();
        if (lane_index() >= BLOCKS) return;
        if constexpr (BLOCKS == 1) empty_barrier().arrive();
        else empty_barrier().arrive_in_block(lane_index());
    }

    DEVICE void advance() {
        bool wraps = slot == SLOTS - 1;
        slot = wraps ? 0 : slot + 1;
        parity ^= wraps;
    }
};
