// Loads and stores by the Tensor Memory Accelerator (TMA). Tensor maps have three axes unless stated.
#pragma once
#include "ptx/barrier.cuh"

// The corner of a box, innermost axis first.
struct Corner { i32 x, y, z; };

// Data that is used once should not push reused data out of L2. For other data this is the
// hardware's default policy. What `createpolicy` makes of "evict_normal" is another one, under
// which blocks that read the same lines get them much more slowly.
DEVICE u64 l2_policy(bool is_used_once) {
    constexpr u64 DEFAULT_POLICY = 1ull << 60;
    u64 evict_first;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(evict_first));
    return is_used_once ? evict_first : DEFAULT_POLICY;
}

DEVICE void prefetch_map(const TensorMap* map) { asm volatile("prefetch.tensormap [%0];" : : "l"(map) : "memory"); }

DEVICE void tma_prefetch(const TensorMap* map, Corner at, u64 policy) {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1, %2, %3}], %4;"
                 :
                 : "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "l"(policy)
                 : "memory");
}

DEVICE void tma_load(u32 address, const TensorMap* map, Corner at, Barrier full, u64 policy) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {%2, %3, %4}], [%5], %6;"
                 :
                 : "r"(address), "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(full.address), "l"(policy)
                 : "memory");
}

// For a map with a fourth axis, along which the box is at `outermost`.
DEVICE void tma_load_4d(u32 address, const TensorMap* map, Corner at, i32 outermost, Barrier full, u64 policy) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
        :
        : "r"(address), "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(outermost), "r"(full.address), "l"(policy)
        : "memory");
}

// Consecutive bytes, which need no map. Both addresses and the count are multiples of 16.
DEVICE void tma_load_bytes(u32 address, u64 source, u32 bytes, Barrier full, u64 policy) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
        :
        : "r"(address), "l"(source), "r"(bytes), "r"(full.address), "l"(policy)
        : "memory");
}

// Delivers the box, and its byte count, to the same addresses in both blocks of a pair.
DEVICE void tma_load_multicast(u32 address, const TensorMap* map, Corner at, Barrier full, u64 policy) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;"
        :
        : "r"(address), "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(full.address), "h"(u16(0b11)), "l"(policy)
        : "memory");
}

DEVICE void tma_store(const TensorMap* map, Corner at, u32 address) {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
                 :
                 : "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(address)
                 : "memory");
}

DEVICE void tma_reduce_add(const TensorMap* map, Corner at, u32 address) {
    asm volatile("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group [%0, {%1, %2, %3}], [%4];"
                 :
                 : "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(address)
                 : "memory");
}

DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" : : : "memory"); }

// Returns once all but this thread's last `PENDING` commits have read their shared memory.
template <u32 PENDING> DEVICE void wait_until_stores_have_read() {
    asm volatile("cp.async.bulk.wait_group.read %0;" : : "n"(PENDING) : "memory");
}

// Orders the ordinary reads and writes of shared memory that this thread has made, or seen through a barrier,
// before later ones by TMA and the tensor cores.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" : : : "memory"); }

// The same for global memory that this launch has written.
DEVICE void fence_global_async_proxy() { asm volatile("fence.proxy.async.global;" : : : "memory"); }
