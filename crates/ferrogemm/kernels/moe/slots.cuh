// A slot is one of a token's choices of expert. Each slot of a local expert has a row in the
// buffers between the steps of the layer. A block of the kernels that move rows serves one token.
#pragma once
#include "common/chunk.cuh"
#include "ptx/dependent_launch.cuh"

constexpr u32 NO_ROW = 0xffffffff, SCALE_BLOCK = 128;

DEVICE u32& row_of_slot(const SlotTable& table, u32 token, u32 slot) {
    return global_pointer<u32>(table.address)[token * table.top_k + slot];
}

// An expert that is not local comes as `sorting.experts`.
DEVICE u32 local_expert(const Sorting& sorting, auto id) {
    return id == i32(id) ? smaller(u32(id) - sorting.first_expert, sorting.experts) : sorting.experts;
}

DEVICE void begin_step() {
    wait_for_previous_kernel();
    allow_next_kernel();
}

// The expert of this thread's slot, which must be one of the token's.
template <class Id> DEVICE u32 own_expert(const Sorting& sorting) {
    return local_expert(sorting, element<Id>(sorting.ids, 0, blockIdx.x, threadIdx.x));
}

// Slots that were not sorted have the rows of their own numbers. Without ids, all of those are local.
template <class Config> DEVICE u32 own_row(const Parameters& parameters) {
    const SlotTable& table = parameters.slots;
    if constexpr (Config::IS_SORTED) {
        return threadIdx.x < table.top_k ? row_of_slot(table, blockIdx.x, threadIdx.x) : NO_ROW;
    } else {
        bool is_local = threadIdx.x < table.top_k;
        if constexpr (is_present<typename Config::Id>)
            is_local = is_local && own_expert<typename Config::Id>(parameters.sorting) < parameters.sorting.experts;
        return is_local ? blockIdx.x * table.top_k + threadIdx.x : NO_ROW;
    }
}

template <class Weight> DEVICE f32 own_weight(const Parameters& parameters) {
    if constexpr (!is_present<Weight>) return 0;
    else
        return threadIdx.x < parameters.slots.top_k
                   ? to_f32(element<Weight>(parameters.factors, 0, blockIdx.x, threadIdx.x))
                   : 0;
}

// How many lanes before this one are `live`.
DEVICE u32 place_among(u32 live) { return __popc(live & ((1u << threadIdx.x) - 1)); }

// The slots of this block's token that have rows, in order. It lives in shared memory.
struct LiveSlots {
    u32 count;
    u32 rows[WARP_SIZE];
    f32 weights[WARP_SIZE];
    // Where each row's first scale goes.
    u64 scales[WARP_SIZE];

    // The whole block calls this, and thread i brings slot i.
    DEVICE void collect(const Parameters& parameters, u32 row, f32 weight = 0) {
        const SlotTable& table = parameters.slots;
        if (threadIdx.x < WARP_SIZE) {
            const u32 live = __ballot_sync(ALL_LANES, row < table.rows);
            if (threadIdx.x == 0) count = __popc(live);
            if (row < table.rows) {
                const u32 index = place_among(live);
                rows[index] = row;
                weights[index] = weight;
                scales[index] =
                    byte_address(parameters.target_scales, row / table.matrix_rows, row % table.matrix_rows, 0);
            }
        }
        __syncthreads();
    }
};

// The experts of the live slots, where there are biases to look up. A shared expert counts as foreign.
template <class Config> struct LiveExperts {
    static DEVICE u32& at(u32 index) {
        __shared__ u32 experts[WARP_SIZE];
        return experts[index];
    }

    // Comes before `LiveSlots::collect`, whose barrier serves both.
    static DEVICE void collect(const Parameters& parameters, u32 row) {
        if constexpr (is_present<typename Config::Bias>) {
            if (threadIdx.x >= WARP_SIZE) return;
            const u32 live = __ballot_sync(ALL_LANES, row < parameters.slots.rows);
            if (row < parameters.slots.rows)
                at(place_among(live)) = threadIdx.x < parameters.slots.top_k
                                            ? own_expert<typename Config::Id>(parameters.sorting)
                                            : parameters.sorting.experts;
        }
    }
};
