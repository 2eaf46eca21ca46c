// Blackwell's tensor cores (tcgen05, or UMMA) and their tensor memory (TMEM). `BLOCKS` is 2 where a pair of
// blocks works as one (2-CTA MMA).
#pragma once
#include "ptx/barrier.cuh"
#include "ptx/wgmma.cuh"

// An address in TMEM has the lane in its high half and the column in its low half.
constexpr u32 TMEM_LANES = 128, NEXT_LANE = 1 << 16;

// Called by one whole warp of each block. The address of the first column lands in shared memory.
template <u32 BLOCKS> DEVICE void allocate_tmem(u32 result_address, u32 columns) {
    asm volatile("tcgen05.alloc.cta_group::%2.sync.aligned.shared::cta.b32 [%0], %1;\n"
                 "tcgen05.relinquish_alloc_permit.cta_group::%2.sync.aligned;"
                 :
                 : "r"(result_address), "r"(columns), "n"(BLOCKS)
                 : "memory");
}

template <u32 BLOCKS> DEVICE void free_tmem(u32 address, u32 columns) {
    asm volatile("tcgen05.dealloc.cta_group::%2.sync.aligned.b32 %0, %1;"
                 :
                 : "r"(address), "r"(columns), "n"(BLOCKS)
                 : "memory");
}

// A barrier orders uses of TMEM only between these two.
DEVICE void tcgen05_fence_before_sync() { asm volatile("tcgen05.fence::before_thread_sync;" : : : "memory"); }
DEVICE void tcgen05_fence_after_sync() { asm volatile("tcgen05.fence::after_thread_sync;" : : : "memory"); }

// Arrives, in each block, once all that this thread has issued is complete.
template <u32 BLOCKS> DEVICE void arrive_after_products(Barrier barrier) {
    if constexpr (BLOCKS == 1)
        asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];"
                     :
                     : "r"(barrier.address)
                     : "memory");
    else
        asm volatile(
            "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %1;"
            :
            : "r"(barrier.address), "h"(u16(0b11))
            : "memory");
}

// Starts to load `COLUMNS` columns of 16 lanes, in the order of `common/fragment.cuh`.
template <u32 COLUMNS> DEVICE void load_accumulators(f32* to, u32 address) {
    constexpr u32 TAKEN = COLUMNS >= 32 ? 32 : 8;
    if constexpr (TAKEN == 32)
        asm volatile("tcgen05.ld.sync.aligned.16x256b.x4.b32 "
                     "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, [%16];"
                     : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3]), "=f"(to[4]), "=f"(to[5]), "=f"(to[6]),
                       "=f"(to[7]), "=f"(to[8]), "=f"(to[9]), "=f"(to[10]), "=f"(to[11]), "=f"(to[12]), "=f"(to[13]),
                       "=f"(to[14]), "=f"(to[15])
                     : "r"(address)
                     : "memory");
    else
        asm volatile("tcgen05.ld.sync.aligned.16x256b.x1.b32 {%0, %1, %2, %3}, [%4];"
                     : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3])
                     : "r"(address)
                     : "memory");
    if constexpr (COLUMNS > TAKEN) load_accumulators<COLUMNS - TAKEN>(to + TAKEN / 2, address + TAKEN);
}

template <u32 COUNT> DEVICE void wait_for_accumulators(f32 (&values)[COUNT]) {
    asm volatile("tcgen05.wait::ld.sync.aligned;" : : : "memory");
    pin(values);
}

DEVICE u64 matrix_descriptor(u32 address, u32 leading_bytes, u32 stride_bytes, bool is_swizzled) {
    constexpr u64 FIXED_BIT = 1ull << 46, SWIZZLE_128 = 2ull << 61;
    u32 low = ((address & 0x3ffff) >> 4) + (leading_bytes >> 4 << 16);
    return (is_swizzled ? SWIZZLE_128 : 0) | FIXED_BIT | u64(stride_bytes >> 4) << 32 | low;
}

// Step `step` along K of an operand in swizzled lines. K-major: one line for each row. MN-major: squares of
// as many lines as a line has elements, each line for one K.
template <class Element, bool K_MAJOR> DEVICE u64 operand_descriptor(u32 address, u32 step) {
    constexpr u32 SQUARE_BYTES = LINE_BYTES / sizeof(Element) * LINE_BYTES;
    constexpr u32 STEP_BYTES = K_MAJOR ? MMA_K_BYTES : SQUARE_BYTES / MMAS_PER_LINE;
    return matrix_descriptor(address, K_MAJOR ? 16 : SQUARE_BYTES, 8 * LINE_BYTES, true) + step * (STEP_BYTES >> 4);
}

// The scales of 128 rows, a word for each, with row r in word 4 (r % 32) + r / 32.
struct ScaleSquare {
    static constexpr u32 BYTES = TMEM_LANES * 4, COLUMNS = 4;

    static DEVICE u32 offset_of(u32 row) { return row / TMEM_LANES * BYTES + row % 32 * 16 + row / 32 % COLUMNS * 4; }

    // Each block copies its own, to all four quarters of the lanes.
    template <u32 BLOCKS> static DEVICE void copy(u32 tmem_address, u32 shared_address) {
        asm volatile("tcgen05.cp.cta_group::%2.32x128b.warpx4 [%0], %1;"
                     :
                     : "r"(tmem_address), "l"(matrix_descriptor(shared_address, 0, 128, false)), "n"(BLOCKS)
                     : "memory");
    }
};

// `shape` is the instruction descriptor. The planner gives all of it but these fields.
DEVICE u32 shape_with_cols(u32 shape, u32 cols) { return shape | cols >> 3 << 17; }
DEVICE u32 shape_with_scale_bytes(u32 shape, u32 of_a, u32 of_b) { return shape | of_a << 29 | of_b << 4; }

#define TCGEN05_MMA(kind, scales)                                                                                \
    asm volatile(                                                                                                \
        "{ .reg .pred p; setp.ne.b32 p, %4, 0;\n"                                                                \
        "tcgen05.mma.cta_group::%5.kind::" kind " [%0], %1, %2, %3, " scales "p; }"                              \
        :                                                                                                        \
        : "r"(sums), "l"(a), "l"(b), "r"(shape), "r"(u32(accumulate)), "n"(BLOCKS), "r"(a_scales), "r"(b_scales) \
        : "memory")

// 32 bytes of K. Any `Element` but `e2m1x2` stands for all types of its size.
template <u32 BLOCKS, class Element, bool IS_SCALED = false>
DEVICE void tcgen05_mma(u32 sums, u64 a, u64 b, u32 shape, bool accumulate, u32 a_scales = 0, u32 b_scales = 0) {
    if constexpr (sizeof(Element) == 2) TCGEN05_MMA("f16", "");
    else if constexpr (!IS_SCALED) TCGEN05_MMA("f8f6f4", "");
    else if constexpr (is_same<Element, e2m1x2>) TCGEN05_MMA("mxf4.block_scale", "[%6], [%7], ");
    else TCGEN05_MMA("mxf8f6f4.block_scale", "[%6], [%7], ");
}
