// Shared-memory barriers (mbarrier), and the cluster that they can reach across.
#pragma once
#include "common/types.cuh"

DEVICE u32 cluster_rank() {
    u32 rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

DEVICE u32 cluster_index() {
    u32 index;
    asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
    return index;
}

// The same shared address in another block of the cluster.
DEVICE u32 in_block(u32 address, u32 rank) {
    u32 mapped;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
    return mapped;
}

// As `__syncthreads`, for warps that come to it in different branches.
DEVICE void sync_block() {
    asm volatile("barrier.sync 0;" : : : "memory");
    __syncwarp();
}

// The same for the block's first `WARPS` warps alone.
template <u32 WARPS> DEVICE void sync_warps() { asm volatile("bar.sync 1, %0;" : : "n"(WARPS * WARP_SIZE) : "memory"); }

// A named barrier between roles, at which `THREADS` threads meet. Those that only arrive go on at once.
template <u32 NAME, u32 THREADS> struct Meeting {
    static DEVICE void sync() { asm volatile("bar.sync %0, %1;" : : "n"(NAME), "n"(THREADS) : "memory"); }

    static DEVICE void arrive(bool condition = true) {
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p bar.arrive %0, %1; }"
                     :
                     : "n"(NAME), "n"(THREADS), "r"(u32(condition))
                     : "memory");
    }
};

// These order only what `publish_barriers` or `release_shared_to_cluster` has released before them.
DEVICE void arrive_at_cluster() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" : : : "memory"); }
DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait.aligned;" : : : "memory"); }

DEVICE void cluster_sync() {
    arrive_at_cluster();
    wait_for_cluster();
}

// Orders the accesses that this thread has made or seen to its block's shared memory before a later signal to
// another block. A full release at cluster scope would also wait for global memory.
DEVICE void release_shared_to_cluster() {
    if constexpr (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208)
        asm volatile("fence.release.sync_restrict::shared::cta.cluster;" : : : "memory");
    else asm volatile("fence.acq_rel.cluster;" : : : "memory");
}

// Makes initialised barriers visible to TMA and to the rest of the cluster.
DEVICE void publish_barriers() {
    if constexpr (FERROGEMM_ARCH >= 900)
        asm volatile("fence.mbarrier_init.release.cluster;\n"
                     "fence.proxy.async.shared::cta;"
                     :
                     :
                     : "memory");
}

// True in one lane of a converged warp.
DEVICE bool elect_one() {
    u32 elected;
    if constexpr (FERROGEMM_ARCH < 900) elected = lane_index() == 0;
    else asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

// Before Hopper a warp cannot sleep on a barrier, and polls it.
#if FERROGEMM_ARCH >= 900
#define TEST_PHASE "mbarrier.try_wait.parity"
#else
#define TEST_PHASE "mbarrier.test_wait.parity"
#endif

// The loop stays inside one asm block so that the compiler still sees a converged warp.
// clang-format off
#ifdef FERROGEMM_BOUNDED_WAITS
#define WAIT_LOOP(scope)                                                       \
    "{ .reg .pred p; .reg .u64 limit, now;\n"                                  \
    TEST_PHASE scope ".shared::cta.b64 p, [%0], %1;\n"                         \
    "@p bra DONE;\n"                                                           \
    "mov.u64 limit, %%globaltimer; add.u64 limit, limit, 8000000000;\n"        \
    "RETRY: mov.u64 now, %%globaltimer; setp.gt.u64 p, now, limit; @p trap;\n" \
    TEST_PHASE scope ".shared::cta.b64 p, [%0], %1;\n"                         \
    "@!p bra RETRY;\n"                                                         \
    "DONE: }"
#else
#define WAIT_LOOP(scope)                                                       \
    "{ .reg .pred p;\n"                                                        \
    "RETRY: " TEST_PHASE scope ".shared::cta.b64 p, [%0], %1;\n"               \
    "@!p bra RETRY; }"
#endif
// clang-format on

struct Barrier {
    static constexpr u32 BYTES = 8;
    u32 address;

    DEVICE void init(u32 arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(address), "r"(arrivals) : "memory");
    }

    DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(address) : "memory"); }

    DEVICE void arrive_for(u32 count) const {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" : : "r"(address), "r"(count) : "memory");
    }

    DEVICE void expect(u32 bytes) const {
        asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" : : "r"(address), "r"(bytes) : "memory");
    }

    // Predicated, since a branch on the lane between two wgmmas can serialise them.
    DEVICE void arrive_if(bool condition) const {
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
                     :
                     : "r"(address), "r"(u32(condition))
                     : "memory");
    }

    // As `arrive` in this thread's own block. In another it orders no memory, and serves only to say that
    // wgmmas have ended.
    DEVICE void arrive_in_block(u32 rank) const {
        asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" : : "r"(in_block(address, rank)) : "memory");
    }

    // Has cluster scope, and passes on what a fence before it has released.
    DEVICE void signal_block(u32 rank) const {
        asm volatile("mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [%0];"
                     :
                     : "r"(in_block(address, rank))
                     : "memory");
    }

    DEVICE void arrive_expecting(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" : : "r"(address), "r"(bytes) : "memory");
    }

    // Arrives once this thread's earlier `copy_word_async` calls have landed.
    DEVICE void arrive_after_copies() const {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" : : "r"(address) : "memory");
    }

    DEVICE void wait(u32 parity) const { asm volatile(WAIT_LOOP("") : : "r"(address), "r"(parity) : "memory"); }

    // Whether a wait would pass at once. If so, this is as good as one.
    DEVICE bool has_passed(u32 parity) const {
        u32 passed;
        asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(passed)
                     : "r"(address), "r"(parity)
                     : "memory");
        return passed;
    }

    // For `signal_block`. It acquires only shared memory, and so leaves L1 alone.
    DEVICE void wait_for_signal(u32 parity) const {
        asm volatile(WAIT_LOOP(".relaxed.cluster") "\nfence.acquire.sync_restrict::shared::cluster.cluster;"
                     :
                     : "r"(address), "r"(parity)
                     : "memory");
    }

    // For data that other blocks' threads wrote.
    DEVICE void wait_for_cluster(u32 parity) const {
        asm volatile(WAIT_LOOP(".acquire.cluster") : : "r"(address), "r"(parity) : "memory");
    }
};
