// Hands tiles from the scheduler warp to the producers and consumers.
#pragma once
#include "ptx/shared.cuh"
#include "common/tile.cuh"
#include "common/ring.cuh"

struct TileQueue {
    static constexpr u32 SLOTS = 4, SLOT_BYTES = 48;
    static constexpr u32 BYTES = SLOTS * SLOT_BYTES + Ring<SLOTS>::BYTES;
    u32 slots;
    Ring<SLOTS> ring;

    DEVICE explicit TileQueue(u32 address) : slots(address), ring{address + SLOTS * SLOT_BYTES} {}

    DEVICE void init(u32 consumer_warps) const { ring.init(1, consumer_warps); }

    DEVICE void push(const Tile& tile) {
        ring.wait_until_empty();
        if (elect_one()) {
            store_shared(slot(), tile.row, tile.col, tile.rows, tile.cols);
            store_shared(slot() + 16, tile.a_batch, tile.b_batch, tile.k_first, tile.k_count);
            store_shared(slot() + 32, tile.out_batch, tile.is_below_another, tile.spans_group, tile.tail_share);
            ring.full_barrier().arrive();
        }
        __syncwarp();
        ring.advance();
    }

    DEVICE void close() { push(Tile{.k_count = -1}); }

    // Waits for the next tile; false at the end.
    DEVICE bool wait() const {
        ring.wait_until_full();
        return front().k_count >= 0;
    }

    // Reading again is cheaper than holding a tile in registers through the mainloop.
    DEVICE Tile front() const {
        int4 place = load_shared_i32x4(slot()), source = load_shared_i32x4(slot() + 16),
             rest = load_shared_i32x4(slot() + 32);
        return {uniform(place.x),  uniform(place.y),  uniform(place.z), uniform(place.w),
                uniform(source.x), uniform(source.y), uniform(rest.x),  uniform(source.z),
                uniform(source.w), uniform(rest.y),   uniform(rest.z),  uniform(rest.w)};
    }

    DEVICE void pop() {
        ring.release();
        ring.advance();
    }

    DEVICE u32 slot() const { return slots + ring.slot * SLOT_BYTES; }
};
