// The memory accesses of the mixed-input GEMMs, which stream low-precision codes.
#pragma once
#include "ptx/shared.cuh"

DEVICE void prefetch_to_l2(u64 global_address) {
    asm volatile("prefetch.global.L2 [%0];" : : "l"(global_address) : "memory");
}

// 16 aligned bytes, past L1. L2 fetches their whole line.
DEVICE void copy_whole_vector_async(u32 address, u64 global_address) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" : : "r"(address), "l"(global_address) : "memory");
}

// `Barrier::arrive_after_copies` orders no ordinary stores, unless this comes between them.
DEVICE void release_before_copies_arrive() { asm volatile("fence.acq_rel.cta;" : : : "memory"); }

DEVICE void store_shared(u32 address, float4 value) {
    asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(address), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
                 : "memory");
}

DEVICE u8 load_shared_byte(u32 address) {
    u32 value;
    asm volatile("ld.shared.u8 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
    return value;
}

DEVICE i32 load_shared_signed_byte(u32 address) {
    i32 value;
    asm volatile("ld.shared.s8 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
    return value;
}

DEVICE void store_shared_byte(u32 address, u32 value) {
    asm volatile("st.shared.u8 [%0], %1;" : : "r"(address), "r"(value) : "memory");
}

DEVICE void store_shared_u16(u32 address, u16 value) {
    asm volatile("st.shared.u16 [%0], %1;" : : "r"(address), "h"(value) : "memory");
}
