// Matrix multiplication by one warp (`mma.sync`), and the loads that feed it. Every card from Ampere on has these.
#pragma once
#include "ptx/convert.cuh"
#include "ptx/shared.cuh"

#define WARP_MMA(shape, type)                                                      \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "   \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_first), "r"(b_second))

// Adds 16 rows by 8 columns, over 32 bytes of K, to four sums. FP32 inputs are read as TF32.
//
// Lane i holds word i % 4 of a run of 16 bytes, in row or column i / 4. `a` has the first run of
// that row and of the one 8 further down, then their second runs.
template <class T> DEVICE void warp_mma(f32* sums, const u32 (&a)[4], u32 b_first, u32 b_second) {
    if constexpr (is_same<T, bf16>) {
        WARP_MMA("m16n8k16", "bf16");
    } else if constexpr (is_same<T, f16>) {
        WARP_MMA("m16n8k16", "f16");
    } else if constexpr (is_same<T, f32>) {
        WARP_MMA("m16n8k8", "tf32");
    } else if constexpr (is_same<T, e4m3> && FERROGEMM_ARCH >= 890) {
        WARP_MMA("m16n8k32", "e4m3");
    } else {
        static_assert(is_same<T, e4m3>);
        // Any order of K will do that both operands share. The compiler converts each word once.
        UNROLL for (u32 shift = 0; shift <= 8; shift += 8) {
            auto to_f16 = [&](u32 word) { return odd_e4m3_to_f16(word << shift); };
            warp_mma<f16>(sums, {to_f16(a[0]), to_f16(a[1]), to_f16(a[2]), to_f16(a[3])}, to_f16(b_first),
                          to_f16(b_second));
        }
    }
}

// As `load_matrices`, but a lane gets two neighbours of a column.
DEVICE void load_matrices_transposed(u32 (&words)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
}

// Only the first 16 lanes' addresses count.
DEVICE void load_two_matrices(u32 (&words)[2], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "r"(address)
                 : "memory");
}

// Fills 16 aligned bytes with the first `live_bytes` of the source and then zeros, past L1. All 16 must lie
// inside the source's tensor.
DEVICE void copy_vector_async(u32 address, u64 global_address, u32 live_bytes = 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 :
                 : "r"(address), "l"(global_address), "r"(live_bytes)
                 : "memory");
}

// A whole vector, or else zeros. Even then the instruction names an address, which is `any_valid_address`.
DEVICE void copy_vector_or_zeros_async(bool is_live, u32 address, u64 global_address, u64 any_valid_address) {
    asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p; }"
                 :
                 : "r"(address), "l"(is_live ? global_address : any_valid_address), "r"(u32(is_live))
                 : "memory");
}

// Predicated, since a branch would keep the assembler from mixing copies with products.
DEVICE void copy_vector_async_if(bool condition, u32 address, u64 global_address, u32 live_bytes) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2; }"
                 :
                 : "r"(address), "l"(global_address), "r"(live_bytes), "r"(u32(condition))
                 : "memory");
}

DEVICE void copy_whole_vector_async_if(bool condition, u32 address, u64 global_address) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }"
                 :
                 : "r"(address), "l"(global_address), "r"(u32(condition))
                 : "memory");
}

DEVICE void copy_word_async_if(bool condition, u32 address, u64 global_address) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4; }"
                 :
                 : "r"(address), "l"(global_address), "r"(u32(condition))
                 : "memory");
}

// In place of an L2 policy.
struct UsualPolicy {};

// A whole vector, or zeros if it is dead. Its address must be valid either way.
DEVICE void copy_vector_unless_dead_async(bool is_dead, u32 address, u64 global_address, UsualPolicy) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }"
                 :
                 : "r"(address), "l"(global_address), "r"(u32(is_dead))
                 : "memory");
}

// The shared address must have come through `kept`, or the assembler may emit an illegal instruction.
DEVICE void copy_vector_unless_dead_async(bool is_dead, u32 address, u64 global_address, u64 policy) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %2, 0; cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, %3; }"
        :
        : "r"(address), "l"(global_address), "r"(u32(is_dead)), "l"(policy)
        : "memory");
}
