// Shared memory by 32-bit address: loads and stores, `ldmatrix`, `stmatrix` and `cp.async`.
#pragma once
#include "ptx/barrier.cuh"

// Read through a shuffle, or the compiler rebuilds it from a slow special register in every loop.
DEVICE u32 dynamic_shared_base() {
    extern __shared__ __align__(1024) u8 dynamic_shared[];
    return uniform(u32(__cvta_generic_to_shared(dynamic_shared)));
}

// Where TMA keeps byte `offset` of a box whose rows are `ROW_BYTES` wide.
template <u32 ROW_BYTES> DEVICE u32 swizzled(u32 offset) { return offset ^ (offset >> 3 & (ROW_BYTES - 16)); }

DEVICE f32 load_shared_f32(u32 address) {
    f32 value;
    asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
    return value;
}

DEVICE u32 load_shared_u16(u32 address) {
    u32 value;
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
    return value;
}

DEVICE float2 load_shared_f32x2(u32 address) {
    float2 value;
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(value.x), "=f"(value.y) : "r"(address) : "memory");
    return value;
}

DEVICE float4 load_shared_f32x4(u32 address) {
    float4 value;
    asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
                 : "r"(address)
                 : "memory");
    return value;
}

DEVICE int4 load_shared_i32x4(u32 address) {
    int4 value;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "r"(address)
                 : "memory");
    return value;
}

DEVICE u64 load_shared_u64(u32 address) {
    u64 value;
    asm volatile("ld.shared.b64 %0, [%1];" : "=l"(value) : "r"(address) : "memory");
    return value;
}

DEVICE ulonglong2 load_shared_u64x2(u32 address) {
    ulonglong2 value;
    asm volatile("ld.shared.v2.b64 {%0, %1}, [%2];" : "=l"(value.x), "=l"(value.y) : "r"(address) : "memory");
    return value;
}

DEVICE void store_shared_u64(u32 address, u64 value) {
    asm volatile("st.shared.b64 [%0], %1;" : : "r"(address), "l"(value) : "memory");
}

DEVICE void store_shared_u64x2(u32 address, u64 x, u64 y) {
    asm volatile("st.shared.v2.b64 [%0], {%1, %2};" : : "r"(address), "l"(x), "l"(y) : "memory");
}

DEVICE void store_shared(u32 address, u32 word) {
    asm volatile("st.shared.b32 [%0], %1;" : : "r"(address), "r"(word) : "memory");
}

DEVICE void store_shared(u32 address, f32 x, f32 y) {
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" : : "r"(address), "f"(x), "f"(y) : "memory");
}

DEVICE void store_shared(u32 address, i32 x, i32 y, i32 z, i32 w) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(address), "r"(x), "r"(y), "r"(z), "r"(w)
                 : "memory");
}

// Four 8x8 matrices of 16-bit elements. Lane i gives the address of row i % 8 of matrix i / 8.
DEVICE void load_matrices(u32 (&words)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
}

DEVICE void store_matrices(u32 address, const u32 (&words)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
}

// The same, but a lane gives two neighbours of a column.
DEVICE void store_matrices_transposed(u32 address, const u32 (&words)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
}

DEVICE void copy_word_async(u32 address, u64 global_address) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" : : "r"(address), "l"(global_address) : "memory");
}

// The bytes after the first `count` become zeros. The whole word must still lie inside its tensor.
DEVICE void copy_bytes_of_word_async(u32 address, u64 global_address, u32 count) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
                 :
                 : "r"(address), "l"(global_address), "r"(count)
                 : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }

// Returns once all but this thread's last `PENDING` commits have landed.
template <u32 PENDING> DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}

DEVICE void wait_for_own_copies() { asm volatile("cp.async.wait_all;" : : : "memory"); }

// Stores 16 bytes in block `rank` through distributed shared memory, and counts them on that block's `barrier`.
DEVICE void send_to_block(u32 rank, u32 address, Barrier barrier, f32 x, f32 y, f32 z, f32 w) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
                 :
                 : "r"(in_block(address, rank)), "f"(x), "f"(y), "f"(z), "f"(w), "r"(in_block(barrier.address, rank))
                 : "memory");
}

// The same for 8 bytes.
DEVICE void send_to_block(u32 rank, u32 address, Barrier barrier, u64 value) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];"
                 :
                 : "r"(in_block(address, rank)), "l"(value), "r"(in_block(barrier.address, rank))
                 : "memory");
}
