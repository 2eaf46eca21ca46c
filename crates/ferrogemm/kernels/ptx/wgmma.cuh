// Hopper's warpgroup MMA (wgmma). The instruction itself is generated for each kernel.
#pragma once
#include "common/types.cuh"

constexpr u32 WARPGROUP_WARPS = 4;
constexpr u32 MMA_ROWS = 64;
// One instruction takes this many bytes along K, whatever the element type.
constexpr u32 MMA_K_BYTES = 32;
// Operands lie in shared memory as swizzled lines of this many bytes.
constexpr u32 LINE_BYTES = 128;
constexpr u32 MMAS_PER_LINE = LINE_BYTES / MMA_K_BYTES;

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" : : : "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory"); }
template <u32 PENDING> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of these registers across the neighbouring fence or wait.
template <u32 COUNT> DEVICE void pin(f32 (&values)[COUNT]) {
    UNROLL for (u32 i = 0; i < COUNT; ++i)
        asm volatile("" : "+f"(values[i]) : : "memory");
}

template <u32 COUNT> DEVICE void pin(u32 (&words)[COUNT]) {
    UNROLL for (u32 i = 0; i < COUNT; ++i)
        asm volatile("" : "+r"(words[i]) : : "memory");
}

template <u32 COUNT> DEVICE void raise_register_limit() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(COUNT));
}
template <u32 COUNT> DEVICE void lower_register_limit() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(COUNT));
}

// Makes the matrix descriptors of an operand in shared memory. K-major: one line for each row. MN-major: for
// each 64 rows, `DEPTH` lines that each hold one K.
template <bool K_MAJOR, u32 DEPTH = 64> struct MmaOperand {
    u32 encoded_address;

    DEVICE explicit MmaOperand(u32 address) : encoded_address((address & 0x3ffff) >> 4) {}

    static DEVICE MmaOperand encoded(u32 encoded_address) {
        MmaOperand operand(0);
        operand.encoded_address = encoded_address;
        return operand;
    }

    DEVICE u64 descriptor(u32 first_row, u32 k_step) const {
        constexpr u32 K_STEP_BYTES = K_MAJOR ? MMA_K_BYTES : 16 * LINE_BYTES;
        constexpr u32 LEADING = (K_MAJOR ? 16 : DEPTH * LINE_BYTES) >> 4 << 16;
        constexpr u64 STRIDE = 8 * LINE_BYTES >> 4, SWIZZLE_128 = 1;
        u32 low = encoded_address + (LEADING + ((first_row * LINE_BYTES + k_step * K_STEP_BYTES) >> 4));
        return SWIZZLE_128 << 62 | STRIDE << 32 | low;
    }
};
