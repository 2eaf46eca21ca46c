// A ring of accumulators in TMEM. The tensor cores fill one while warps empty another.
#pragma once
#include "ptx/shared.cuh"
#include "ptx/tcgen05.cuh"
#include "common/ring.cuh"

// A pair's products are issued by its even block, so the warps of both report there.
template <u32 SLOTS, u32 COLUMNS, u32 BLOCKS = 1> struct Accumulators : Ring<SLOTS> {
    u32 first_column;

    DEVICE Accumulators(u32 barriers, u32 first_column) : Ring<SLOTS>{barriers}, first_column(first_column) {}

    DEVICE void init(u32 consumer_warps) const { Ring<SLOTS>::init(1, consumer_warps * BLOCKS); }

    DEVICE u32 address(u32 lane = 0) const { return first_column + this->slot * COLUMNS + lane * NEXT_LANE; }

    DEVICE void wait_until_full() const {
        Ring<SLOTS>::wait_until_full();
        tcgen05_fence_after_sync();
    }

    DEVICE void wait_until_empty() const {
        if constexpr (BLOCKS == 1) Ring<SLOTS>::wait_until_empty();
        else this->empty_barrier().wait_for_signal(this->parity ^ 1);
    }

    // Called by a whole warp whose loads have been waited for.
    DEVICE void release() const {
        tcgen05_fence_before_sync();
        __syncwarp();
        if (lane_index() != 0) return;
        if constexpr (BLOCKS == 1) this->empty_barrier().arrive();
        else this->empty_barrier().signal_block(0);
    }

    // Called by the warp that fills them, before it frees the memory.
    DEVICE void wait_until_all_are_empty() {
        NO_UNROLL for (u32 slot = 0; slot < SLOTS; ++slot, this->advance())
            this->wait_until_empty();
        tcgen05_fence_after_sync();
    }
};

// Called by all threads once barriers are initialised. Returns the first column.
template <u32 BLOCKS> DEVICE u32 share_tmem(bool allocates, u32 result_address, u32 columns) {
    // An allocation for a pair needs the other block to have started.
    if constexpr (BLOCKS == 2) cluster_sync();
    if (allocates) allocate_tmem<BLOCKS>(result_address, columns);
    tcgen05_fence_before_sync();
    __syncthreads();
    tcgen05_fence_after_sync();
    return uniform(__float_as_uint(load_shared_f32(result_address)));
}
