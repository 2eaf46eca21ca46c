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
                const u32 index = __popc(live & ((1u << threadIdx.x) - 1));
                rows[index] = row;
                weights[index] = weight;
                scales[index] =
                    byte_address(parameters.target_scales, row / table.matrix_rows, row % table.matrix_rows, 0);
            }
        }
        __syncthreads();
    }

    static DEVICE u32 own_row(const SlotTable& table) {
        return threadIdx.x < table.top_k ? row_of_slot(table, blockIdx.x, threadIdx.x) : NO_ROW;
    }
};

// Quantized rows. They are padded to 16 bytes, so that every store is a whole vector.
struct QuantizedRows {
    const Parameters& parameters;
    const LiveSlots& slots;

    template <u32 COUNT> DEVICE void store(u32 index, u32 col, const Chunk<e4m3, COUNT>& values, f32 scale) const {
        if (col >= parameters.cols) return;
        GlobalMatrix<e4m3, true>::of(parameters.target, 0, parameters.slots.rows, parameters.cols)
            .store(slots.rows[index], col, values);
        if (col % SCALE_BLOCK == 0)
            *global_pointer<f32>(slots.scales[index] + col / SCALE_BLOCK * parameters.target_scales.col_bytes) = scale;
    }
};
